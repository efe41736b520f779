"""Rotary positions as one kernel."""
