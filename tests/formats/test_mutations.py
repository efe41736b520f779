"""Damaged files give a graph or a ManylaneError, and never another exception."""

import random

from manylane import ManylaneError
from manylane.formats import read_model
from tests.formats import node_suite

EXTREMES = (0, 1, 2, 3, 7, 0x7F, 0x80, 0xFF)


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 4))):
        at = rng.randrange(len(data))
        data[at] = rng.choice(
            (rng.choice(EXTREMES), data[at] ^ 1 << rng.randrange(8), rng.choice(data))
        )
    return bytes(data)


def test_mutated_node_cases():
    rng, read, refused = random.Random(0), 0, 0
    files = [case.model.SerializeToString() for case in node_suite.cases()]
    for data in rng.choices([data for data in files if len(data) < 2000], k=4000):
        try:
            read_model(mutate(data, rng))
            read += 1
        except ManylaneError:
            refused += 1
    assert read > 200 and refused > 200, "the damage must reach past the parser"
