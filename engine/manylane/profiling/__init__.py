"""Profilers, log events, and reports made from logs."""
