"""Subgraphs, sequences and optionals."""
