"""Readers of binary and sparse matrix formats."""
