"""Neighbouring layers, run together on a few rows of an image at a time."""
