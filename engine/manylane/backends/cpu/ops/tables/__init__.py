"""Searching sorted tables: encoders, and counts of n-grams."""
