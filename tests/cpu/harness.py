"""Runs small graphs on the `cpu` backend between guard pages, and compares with `reference`."""

import ctypes
import mmap
import sys
from unittest import mock

import numpy as np

from manylane.assembly import assemble
from manylane.backends.registry import create_backends
from manylane.executable import layout
from manylane.graph import Graph, Tensor
from manylane.graph.dims import symbol, unknown
from manylane.operators import make_layer
from manylane.optimizer import optimize
from manylane.vm import Crew, Program, keep_aligned, run_once
from manylane.vm.plan import Planner
from manylane.vm.segment import LinkedSegment

PAGE = mmap.PAGESIZE
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class Sketch:
    """`g.Add(x, array)` adds a layer; arrays are constants."""

    def __init__(self):
        self.layers = []

    def __getattr__(self, op):
        def add(*inputs, outputs=1, **attributes):
            tensors = [
                x if x is None or isinstance(x, Tensor) else Tensor.constant(np.asarray(x))
                for x in inputs
            ]
            name = f"{op}{len(self.layers)}"
            self.layers.append(make_layer(op, tensors, attributes, outputs=outputs, name=name))
            return self.layers[-1].output if outputs == 1 else self.layers[-1].outputs

        return add


def program(
    build, inputs, backend, keep=keep_aligned, open_axes=(), precision="float32", known_axes=None
):
    """With `known_axes`, the optimizer knows the shapes, and assembly only so many last axes."""
    tensors = [
        Tensor(
            f"x{i}",
            x.dtype,
            tuple(symbol(f"x{i}", a) if a in open_axes else n for a, n in enumerate(x.shape)),
        )
        for i, x in enumerate(inputs)
    ]
    sketch = Sketch()
    outputs = build(sketch, *tensors)
    graph = Graph(tensors, [outputs] if isinstance(outputs, Tensor) else [*outputs], sketch.layers)
    backends = create_backends([backend], precision)
    optimize(graph, backends)
    for tensor in [*tensors, *[x for layer in graph.layers for x in layer.outputs]]:
        if known_axes is not None and tensor.shape:
            count = max(tensor.rank - known_axes, 0)
            tensor.shape = (*[unknown() for _ in range(count)], *tensor.shape[count:])
    return Program(*assemble(graph, backends, keep))


def check(build, *inputs, tolerance=1e-5, steps=0, ops=None, known_axes=0, **options):
    """`build(sketch, *tensors)` gives the outputs. Every layer must run on `cpu`.

    Floats agree to `tolerance` of the largest finite output, and integers within `steps`.
    `ops` lists the operators that must be left after fusion.
    """
    expected = run_once(program(build, inputs, "reference", **options), list(inputs))
    compiled = program(build, inputs, "cpu", lambda a: guarded(a, align=64), **options)
    if ops is not None:
        assert [layer.op for layer in compiled.layers] == ops
    runs = [run_guarded(compiled, inputs, at_end) for at_end in (False, True)]
    # Again with the dimensions left open, so that machine code does all the arranging.
    opened = program(build, inputs, "cpu", known_axes=known_axes, **options)
    assert opened.executable.body.keyed or len(opened.executable.body.blueprints) == 1
    runs.insert(0, run_guarded(opened, inputs, True))
    for actual in runs:
        for got, want in zip(actual, expected, strict=True):
            assert (got.shape, got.dtype) == (want.shape, want.dtype)
            if want.dtype.kind == "f":
                largest = np.abs(want[np.isfinite(want)]).max(initial=0)
                np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * float(largest))
            elif steps:
                np.testing.assert_allclose(got.astype(int), want.astype(int), rtol=0, atol=steps)
            else:
                np.testing.assert_array_equal(got, want)
    return actual


def guarded(array, at_end=True, align=1):
    """A copy that ends (or starts) at a page that cannot be touched."""
    memory = _Pages([array.nbytes], at_end, align)
    copy = np.ndarray(array.shape, array.dtype, memory.map, memory.offsets[0])
    copy[...] = array
    return copy


def run_guarded(compiled, inputs, at_end):
    """Every input, output and intermediate tensor has its own guard pages, and starts as junk."""
    arenas, plan = [], Planner.plan

    def plan_apart(planner, arguments):
        """Moves each buffer of the arena to pages of its own, by rewriting the tape's pointers."""
        if made := plan(planner, arguments):
            blueprint, words = planner.blueprint, made._words
            sizes = words[blueprint.buffers[:, layout.SIZE]]
            in_arena = blueprint.buffers[:, layout.STORAGE] == layout.ARENA
            arenas.append(_Pages((sizes * in_arena).tolist(), at_end))
            tape = words[planner.tape_offset // 8 :]
            for when, position, offset, buffer in blueprint.pointers:
                if words[when] and in_arena[buffer]:
                    tape[position] = arenas[-1].address + arenas[-1].offsets[buffer] + words[offset]
        return made

    def empty(shape, dtype):
        junk = np.full(int(np.prod(shape)) * dtype.itemsize, 0x7F, np.uint8)
        return guarded(junk.view(dtype).reshape(shape), at_end)

    never_planned = property(lambda _: (None, None), lambda *_: None)
    lane = Crew(1).lanes[0]
    lane.memory[4 << 20 : 5 << 20] = b"\xff" * (1 << 20)
    with (
        mock.patch.object(Planner, "plan", plan_apart),
        mock.patch.object(LinkedSegment, "last", never_planned, create=True),
        mock.patch("manylane.vm.run.np", mock.Mock(wraps=np, empty=empty, ndarray=np.ndarray)),
    ):
        run = compiled.start([guarded(x, at_end) for x in inputs])
        assert run.advance(lane, mock.Mock(require=lambda _: 0), sys.maxsize)
    return run.outputs


class _Pages:
    def __init__(self, sizes, at_end, align=1):
        spans = [-(-size // PAGE) * PAGE for size in sizes]
        self.map = mmap.mmap(-1, PAGE + sum(span + PAGE for span in spans))
        self.map.write(b"\x7f" * len(self.map))
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.map))
        self.offsets, start = [], PAGE
        assert _mprotect(self.address, PAGE, 0) == 0
        for size, span in zip(sizes, spans, strict=True):
            self.offsets.append(start + (span - size) // align * align if at_end else start)
            assert _mprotect(self.address + start + span, PAGE, 0) == 0
            start += span + PAGE


def noise(*shape, seed=0, dtype=np.float32):
    rng = np.random.default_rng([seed, *shape])
    if np.dtype(dtype).kind in "iu":
        limits = np.iinfo(dtype)
        return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    return np.asarray(rng.standard_normal(shape), dtype)
