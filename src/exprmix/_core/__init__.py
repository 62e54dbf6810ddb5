"""Errors, logging, validation, threads, memory limits and compilation, for every other package."""
