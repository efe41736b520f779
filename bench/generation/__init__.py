"""Scenarios for language models and streams. See `python -m bench.generation --help`."""
