"""The memory of the tables that Python's layers hold, which are objects and not weights."""

from __future__ import annotations

import sys
from collections.abc import Iterator

import numpy as np

from manylane.executable.records import Block, Call, Executable, Segment

_ENTRY_BYTES = 100
"""A reference, a slot in a dictionary and a position."""


def table_bytes(executable: Executable) -> int:
    """About the most that the attributes of its calls take, with what is made of them at load."""
    calls = [executable.encoder, *executable.wrappers.values(), *_calls(executable.body)]
    return sum(_bytes(*each) for call in calls if call for each in call.attributes.items())


def _calls(body: Segment | Block) -> Iterator[Call]:
    for stage in body.stages if isinstance(body, Block) else ():
        if isinstance(call := stage.instruction, Call):
            yield call
            for block in call.blocks.values():
                yield from _calls(block)


def _bytes(name: str, value: object) -> int:
    if isinstance(value, np.ndarray):
        if name != "keys" and not value.dtype.hasobject:
            return value.nbytes
        value = value.ravel().tolist()
    if not isinstance(value, list | tuple):
        return 0
    return _ENTRY_BYTES * len(value) + sum(map(sys.getsizeof, value))
