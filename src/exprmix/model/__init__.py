"""The negative binomial mixture: its priors, likelihood and solver."""
