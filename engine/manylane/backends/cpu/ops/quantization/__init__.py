"""Quantizers that find their own scale."""
