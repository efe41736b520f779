"""Backends: the interface, the NumPy `reference` backend and the `cpu` backend."""
