"""A strict tenant tries each way to pass its budget, each in a process of its own."""

import asyncio
import logging
import re
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx.parser
from onnx import numpy_helper

import manylane as ml
from bench.tenancy.common import THREADS, in_new_process, report

BUDGET = 100 << 20
MEGABYTE = 1 << 18  # of float32


async def strict(_):
    """The most that the process's memory grows, over the budget, and what became of the tries."""
    for way in WAYS:
        growth, endings = in_new_process(attempt, way)
        outcome = ", ".join(f"{count} {ending}" for ending, count in endings.items())
        report(f"{way}: {outcome}", growth / BUDGET, at_most=1.2)


def attempt(way):
    async def main():
        async with ml.Runtime(threads=THREADS) as runtime:
            # Imports, kernels and threads are the process's, so a small try goes first.
            await asyncio.gather(*await WAYS[way](runtime, "practice", 1))
            runtime.set_tenant("strict", memory_budget=BUDGET, strict=True)
            tries = await WAYS[way](runtime, "strict", 64)
            Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
            before = _status("VmRSS")
            endings = await asyncio.gather(*map(_ending, tries))
            return _status("VmHWM") - before, Counter(endings)

    logging.getLogger("manylane").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        return asyncio.run(main())


async def _ending(awaitable):
    try:
        await awaitable
    except ml.OverloadedError:
        return "refused"
    return "done"


def _status(name):
    return 1024 * int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def _model(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {text}')
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model.SerializeToString()


def _file(content):
    with tempfile.NamedTemporaryFile(suffix=".onnx", delete=False) as file:
        file.write(content)
    return file.name


def _sizes(scale):
    """In megabytes: many that fit alone, and some that do not."""
    return [scale // 4 + 1] * 8 + [scale // 2 + 1] * 4 + [scale, scale * 3, scale * 12]


async def outputs(runtime, tenant, scale):
    text = "(float[1] x, int64[1] n) => (float[N] y) { y = Expand(x, n) }"
    net = await runtime.load(_model(text), tenant=tenant)
    return [net.infer({"x": [1], "n": [size * MEGABYTE]}) for size in _sizes(scale)]


async def numpy_layers(runtime, tenant, scale):
    text = """(float[1] x, int64[1] n) => (float[1] y) {
        a = Expand(x, n)  b = Sin(a)  c = Add(a, b)  y = ReduceSum(c) }"""
    net = await runtime.load(_model(text), tenant=tenant, backends=["reference"])
    return [net.infer({"x": [1], "n": [size * MEGABYTE]}) for size in _sizes(scale)]


async def handles(runtime, tenant, scale):
    text = """(float[1] x, int64[1] n) => (float[1] y) {
        a = Expand(x, n)  b = Softmax(a)  y = ReduceMax(b) }"""
    net = await runtime.load(_model(text), tenant=tenant)
    kept = [(net.create_working_memory(), size) for size in 3 * _sizes(scale)]
    return [net.infer({"x": [1], "n": [size * MEGABYTE]}, handle=each) for each, size in kept]


async def growing_loop(runtime, tenant, scale):
    text = """(float[N] x, int64 turns) => (float[T, N] y) {
        y = Loop(turns, "") <body = b (int64 i, bool go) => (bool more, float[N] row) {
            more = Identity(go)  row = Neg(x) }> }"""
    net, x = await runtime.load(_model(text), tenant=tenant), np.ones(MEGABYTE, np.float32)
    return [net.infer({"x": x, "turns": size}) for size in _sizes(scale)]


async def input_copies(runtime, tenant, scale):
    net = await runtime.load(
        _model("(float[N] x) => (float[1] y) { y = ReduceSum(x) }"), tenant=tenant
    )
    return [net.infer(np.broadcast_to(np.float32(1), size * MEGABYTE)) for size in _sizes(scale)]


async def big_loads(runtime, tenant, scale):
    text = "(float[N, 512] x) => (float[N, M] y) { y = MatMul(x, w) }"
    rng, sizes = np.random.default_rng(0), [scale // 8 + 1] * 16 + [scale // 2 + 1, scale * 3]
    files = [_file(_model(text, w=rng.random((512, 512 * size), np.float32))) for size in sizes]
    return [runtime.load(file, tenant=tenant) for file in files]


async def folded_constants(runtime, tenant, scale):
    layers = " ".join(f"r{i} = Range(zero, end{i}, one)  s{i} = Mul(r{i}, x)" for i in range(4))
    text = f"(float[1] x) => (float[A] s0, float[B] s1, float[C] s2, float[D] s3) {{ {layers} }}"
    ends = {f"end{i}": np.array((scale * 3 // 4 + 1) * MEGABYTE - i, np.float32) for i in range(4)}
    numbers = {"zero": np.array(0, np.float32), "one": np.array(1, np.float32)}
    return [runtime.load(_model(text, **ends, **numbers), tenant=tenant)]


async def many_layers(runtime, tenant, scale):
    def chain(count):
        layers = [f"t{i + 1} = {('Softmax', 'Tanh')[i % 2]}(t{i})" for i in range(count)]
        return _model(f"(float[N] t0) => (float[N] t{count}) {{ {' '.join(layers)} }}")

    return [runtime.load(chain(count * scale), tenant=tenant) for count in (20, 30, 40, 400)]


async def many_networks(runtime, tenant, scale):
    text = "(float[N] x) => (float[N] y) { y = Add(x, w) }"
    sources = [_model(text, w=np.float32([index])) for index in range(100 * scale)]
    return [_in_turn(runtime, sources, tenant)]


async def _in_turn(runtime, sources, tenant):
    for source in sources:
        await runtime.load(source, tenant=tenant)


WAYS = {
    each.__name__.replace("_", " "): each
    for each in (
        *(outputs, numpy_layers, handles, growing_loop, input_copies),
        *(big_loads, folded_constants, many_layers, many_networks),
    )
}
