"""Reductions, searches, rankings and running sums."""
