"""Elementwise layers, fused into chains."""
