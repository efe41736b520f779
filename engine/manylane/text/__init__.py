"""Text in and text out, from the extra `text`. See `docs/text.md`."""

from manylane.text.generator import Generator
from manylane.text.transcript import Token

__all__ = ["Generator", "Token"]
