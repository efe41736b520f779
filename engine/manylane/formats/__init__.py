"""From a model in any accepted form to a `Graph`. Protobuf and flatbuffers stop here."""

from manylane.formats.reading import read_model, structure_of

__all__ = ["read_model", "structure_of"]
