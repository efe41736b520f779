"""Lookup and CountGrams, whose tables become weights."""

from __future__ import annotations

import math

import numpy as np

from manylane.backends.cpu.ops.tables import records
from manylane.backends.cpu.ops.tables.records import GramsStep, LookupStep, Trie
from manylane.backends.cpu.workload import CpuWorkload, Settings
from manylane.backends.native.operands import Operand
from manylane.backends.native.tape import Tape, split
from manylane.derivations import derivation
from manylane.graph import Array, Layer
from manylane.tracing import ceil_div, maximum, minimum

_KINDS = {"int32": records.INT32, "int64": records.INT64, "float32": records.FLOAT32}
_HALVING_NS = 2
_SPAN = 2048


class Encode(CpuWorkload):
    ops = ("Lookup",)

    @classmethod
    def accepts(cls, layer: Layer) -> bool:
        given, keys = layer.operand(0).dtype, layer.attributes["keys"]
        are_alike = given == keys.dtype or given.kind == keys.dtype.kind == "i"
        fits = layer.output.dtype.itemsize in (4, 8)
        return given.name in _KINDS and are_alike and fits and keys.size > 0

    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer, settings)
        self.kernel, self.strict = self.use("bisection.look_up"), bool(layer.attributes["strict"])
        tables = _sorted(layer.attributes["keys"], layer.attributes["values"])
        self.keys, self.values = map(self.keep, tables)
        self.attributes = {}

    def arrange(self, tape: Tape, x: Operand) -> Operand:
        y, size = self.output(tape, x), self.keys.count
        items, chunk = split(x.count, 3 + _HALVING_NS * math.log2(size))
        kinds = _KINDS[x.dtype.name], y.dtype.itemsize
        step = LookupStep(x, y, self.keys, self.values, size, *kinds, self.strict, x.count, chunk)
        tape.emit(self.kernel, items, step, fault="element {value} is not one of the categories")
        return y


@derivation
def _sorted(keys: Array, values: Array) -> tuple[Array, Array]:
    """Ascending keys as int64, and their values. The last of equal keys stays."""
    if keys.dtype.kind == "f":
        keys = np.select([np.isnan(keys), keys == 0], [records.NAN_KEY, 0], keys.view(np.int32))
    unique, from_the_end = np.unique(keys[::-1].astype(np.int64), return_index=True)
    return unique, np.append(values[-2::-1][from_the_end], values[-1:])


class CountGrams(CpuWorkload):
    ops = ("CountGrams",)

    @classmethod
    def accepts(cls, layer: Layer) -> bool:
        return True

    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer, settings)
        given = layer.attributes
        self.kernel, self.strides = self.use("bisection.count_grams"), given["strides"]
        edges, columns, shares = (self.keep(given[x]) for x in ("edges", "columns", "shares"))
        sizes = edges.count, given["tokens"], given["longest"], given["adds"]
        self.trie = Trie(edges, columns, shares, *sizes)
        self.attributes = {"width": given["width"]}

    def arrange(self, tape: Tape, x: Operand) -> Operand:
        y = self.output(tape, x)
        rows, length, width = math.prod(x.shape[:-1]), x.shape[-1], y.shape[-1]
        token_ns = self.trie.longest * _HALVING_NS * math.log2(1 + self.trie.size)
        items, chunk = split(rows, 0.1 * width + minimum(length, _SPAN) * token_ns)
        spans = maximum(ceil_div(length, _SPAN), 1)
        step = GramsStep(x, y, self.trie, rows, chunk, length, width, _SPAN, spans)
        tape.emit(self.kernel, items, step, laps=spans * minimum(maximum(length, 1), self.strides))
        return y
