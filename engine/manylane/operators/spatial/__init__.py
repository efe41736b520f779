"""Operators on images, volumes and other grids."""
