"""Text in, and vectors, scores or text out, from the extra `text`. See `docs/text.md`."""

from manylane.text.embedder import Embedder
from manylane.text.generator import Generator
from manylane.text.reranker import Reranker
from manylane.text.transcript import Token

__all__ = ["Embedder", "Generator", "Reranker", "Token"]
