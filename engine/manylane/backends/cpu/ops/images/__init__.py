"""Pools and resizing."""
