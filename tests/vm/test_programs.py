"""What the split between compiling and running promises."""

import dataclasses
import gc
import sys
import tracemalloc
from unittest import mock

import numpy as np
import pytest

import manylane as ml
from manylane.assembly.recipes import Tracer
from manylane.backends.cpu import CpuBackend
from tests.cpu.harness import program
from tests.networks.decoder import decoder, request
from tests.networks.helpers import bits, model, noise


def generate(network, tokens):
    feed = request([[1, 2, 3]])
    for _ in range(tokens):
        logits, *caches = network.run(feed).values()
        feed = request(logits[:, -1:].argmax(-1), caches)
    return logits


def test_a_new_shape_runs_no_code_of_the_compiler():
    called = set()
    with ml.Runtime(threads=1) as runtime:
        network = runtime.load_blocking(decoder())
        sys.setprofile(lambda frame, *_: called.add(frame.f_globals["__name__"]))
        try:
            generate(network, 5)
        finally:
            sys.setprofile(None)
    called.discard("manylane.profiling.spans")  # Each request asks whether there is a tracer.
    packages = {name.split(".")[1] for name in called if name.startswith("manylane.")}
    assert packages == {"runtime", "vm"}


def test_memory_does_not_follow_the_number_of_shapes():
    source = model("g (float[N] x) => (float[N] y) { a = Neg(x)  y = Softmax(a) }")
    with ml.Runtime(threads=1) as runtime:
        network = runtime.load_blocking(source)
        tracemalloc.start(1)
        for length in range(1, 1000):
            network.run(np.ones(length, np.float32))
        gc.collect()
        held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/vm/*")])
        tracemalloc.stop()
    assert 0 < sum(each.size for each in held.statistics("filename")) < 50_000


def test_the_cpu_backend_works_under_another_name():
    class Twin(CpuBackend):
        name = "twin"

    with ml.Runtime(threads=1) as runtime:
        twin = runtime.load_blocking(decoder(), backends=[Twin()])
        assert {layer.backend for layer in twin.layers} == {"twin"}
        assert bits([generate(twin, 4)]) == bits([generate(runtime.load_blocking(decoder()), 4)])


def test_an_open_segment_is_traced_for_each_rank_and_not_for_each_shape():
    source = model("g (float[] x) => (float[] y) { a = Neg(x)  y = Softmax(a) }")
    with (
        ml.Runtime(threads=1) as runtime,
        mock.patch.object(Tracer, "__call__", autospec=True, side_effect=Tracer.__call__) as trace,
    ):
        network = runtime.load_blocking(source)
        for shape in [(3,), (2, 5), (70,), (1, 1), (0,), (9, 300)]:
            assert network.run(noise(*shape))[0].shape == shape
    assert trace.call_count == 2


def test_an_executable_is_plain_data():
    def leaves(value):
        if dataclasses.is_dataclass(value):
            value = [getattr(value, field.name) for field in dataclasses.fields(value)]
        if isinstance(value, dict):
            value = [*value, *value.values()]
        return [x for y in value for x in leaves(y)] if isinstance(value, list | tuple) else [value]

    def build(g, x):
        return g.Softmax(g.MatMul(g.Sin(x), noise(40, 30)))

    first, second = (program(build, [noise(2, 40)], "cpu", open_axes=[0]) for _ in range(2))
    for ours, theirs in zip(leaves(first.executable), leaves(second.executable), strict=True):
        assert isinstance(ours, int | float | str | np.ndarray | np.dtype | None)
        np.testing.assert_array_equal(ours, theirs)  # so there is no address in it


def test_a_condition_must_be_one_value():
    source = model("""g (bool[N] c, float[2] x) => (float[2] y) {
        y = If(c) <
            then_branch = t () => (float[2] a) { a = Neg(x) },
            else_branch = e () => (float[2] b) { b = Abs(x) }
        >
    }""")
    with ml.Runtime(threads=1) as runtime, pytest.raises(ml.InputError, match="one value"):
        runtime.load_blocking(source).run({"c": np.ones(3, bool), "x": noise(2)})
