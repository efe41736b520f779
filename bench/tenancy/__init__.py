"""Scenarios for many tenants and many networks. See `python -m bench.tenancy --help`."""
