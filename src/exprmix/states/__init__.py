"""Cell states: the pipeline from counts to profiles, weights, clusters and markers."""
