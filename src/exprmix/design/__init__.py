"""The design of an experiment: samples, conditions, blocks and times."""
