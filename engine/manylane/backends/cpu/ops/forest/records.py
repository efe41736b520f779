"""What the kernel of forests and its lowering agree on."""

from typing import NamedTuple

from manylane.backends.cpu.parameters import Floats, Ints, Pointer


class Trees(NamedTuple):
    roots: Ints
    branches: Pointer
    leaf_starts: Ints
    leaf_targets: Ints
    leaf_weights: Pointer
    aggregate: int
    total: int


class ForestStep(NamedTuple):
    x: Floats
    y: Floats
    totals: Pointer
    trees: Trees
    rows: int
    chunk: int
    features: int
    targets: int
    first: int
    end: int
