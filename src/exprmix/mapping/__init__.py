"""Projection, annotation and deconvolution with a reference."""
