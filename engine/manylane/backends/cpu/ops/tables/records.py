"""What the kernels that search tables and their lowering agree on."""

from typing import NamedTuple

from manylane.backends.cpu.parameters import Floats, Ints, Pointer

INT32, INT64, FLOAT32 = range(3)
NAN_KEY = 0x7FC00000
"""A float's key is its bits as an int32, with one for all NaNs and one for both zeros."""


class LookupStep(NamedTuple):
    x: Pointer
    y: Pointer
    keys: Ints
    values: Pointer
    size: int
    kind: int
    itemsize: int
    strict: int
    total: int
    chunk: int


class Trie(NamedTuple):
    edges: Ints
    columns: Ints
    shares: Floats
    size: int
    tokens: int
    longest: int
    adds: int


class GramsStep(NamedTuple):
    x: Pointer
    y: Floats
    trie: Trie
    rows: int
    chunk: int
    length: int
    width: int
    span: int
    spans: int
