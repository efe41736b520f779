"""Operators on numbers that are stored in few bits."""
