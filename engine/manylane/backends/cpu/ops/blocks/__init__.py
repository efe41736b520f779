"""Weights of a few bits, with a scale for each block of them: products and tables."""
