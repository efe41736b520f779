"""From a model in any accepted form to a `Graph`. Protobuf and flatbuffers stop here."""

from manylane.formats.reading import read_model
from manylane.formats.sources import Fetched, Source, fetch, fingerprint

__all__ = ["Fetched", "Source", "fetch", "fingerprint", "read_model"]
