"""k-means, simulated annealing and graph clustering, on plain arrays."""
