"""Size factors, generalized linear models, moderated tests and q-values, on plain arrays."""
