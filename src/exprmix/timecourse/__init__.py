"""Tests of change over time, and the selection of gene clusters."""
