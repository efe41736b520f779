"""Attention, and the positions that go with it."""
