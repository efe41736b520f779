"""Finding, reading and hashing a model's files, with no knowledge of what is in them."""

from manylane.sources.fetching import Fetched, Located, Source, fetch, locate
from manylane.sources.files import digest

__all__ = ["Fetched", "Located", "Source", "digest", "fetch", "locate"]
