"""A server for tensors and for text, from the extra `serve`. See `docs/serving.md`."""

from manylane.serving.app import create_app

__all__ = ["create_app"]
