"""From a model in any accepted form to a `Graph`. Protobuf and flatbuffers stop here."""

from manylane.formats.reading import read_model

__all__ = ["read_model"]
