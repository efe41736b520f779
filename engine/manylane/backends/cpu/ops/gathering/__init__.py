"""Layers that read at indices."""
