"""Operators that compute with numbers, whatever they stand for."""
