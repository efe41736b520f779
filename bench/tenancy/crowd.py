"""Ten thousand small networks of a thousand tenants, with room for a third of their weights."""

import asyncio
import random
import time
from functools import partial

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import manylane as ml
from bench.tenancy.common import THREADS, check_answers, report, session, throughput

NETWORKS, TENANTS = 10_000, 1000
WIDTHS = 64, 128, 16
BURST = 200


def two_layers(seed):
    rng, (inputs, hidden, outputs) = np.random.default_rng(seed), WIDTHS
    shapes = {"w": (inputs, hidden), "b": (hidden,), "v": (hidden, outputs), "c": (outputs,)}
    graph = helper.make_graph(
        [
            helper.make_node("Gemm", ["x", "w", "b"], ["sum"]),
            helper.make_node("Relu", ["sum"], ["hidden"]),
            helper.make_node("Gemm", ["hidden", "v", "c"], ["y"]),
        ],
        "customer",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", inputs])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["rows", outputs])],
        [numpy_helper.from_array(rng.standard_normal(s, np.float32), n) for n, s in shapes.items()],
    )
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()


async def crowd(arguments):
    """Loading, asking and closing 10,000 networks that keep evicting each other."""
    sources, rng = [*map(two_layers, range(NETWORKS))], random.Random(0)
    inputs = {"x": np.ones((1, WIDTHS[0]), np.float32)}
    async with ml.Runtime(threads=THREADS) as runtime:
        await runtime.load(sources[0])
        budget = runtime.statistics().weight_bytes * NETWORKS // 3
    runtime, nets, ours, theirs = ml.Runtime(threads=THREADS, memory_budget=budget), [], 0, 0
    for first in range(0, NETWORKS, BURST):  # in turns, so that the machine's noise falls on both
        start = time.perf_counter()
        for index in range(first, first + BURST):
            nets.append(await runtime.load(sources[index], tenant=f"t{index % TENANTS}"))
        middle = time.perf_counter()
        peers = [session(source, 1) for source in sources[first : first + BURST]]
        ours, theirs = ours + middle - start, theirs + time.perf_counter() - middle
        check_answers(nets[-1], peer := peers[-1], inputs)
        del peers
    report("a load", ours / NETWORKS * 1e3, "ms")
    report("ONNX Runtime's", theirs / NETWORKS * 1e3, "ms")
    report("ratio", ours / theirs, at_most=3)

    calls = (
        lambda: rng.choice(nets).infer(inputs),
        partial(asyncio.to_thread, peer.run, None, inputs),
    )
    for in_flight in (1, 32):
        rounds = [
            [1e6 / await throughput(call, in_flight, arguments.seconds / 6) for call in calls]
            for _ in range(5)
        ]
        request, resident = np.median(rounds, axis=0)
        report(f"a request to a random one, {in_flight} in flight", request, "us")
        report("ONNX Runtime's to one resident model, asyncio.to_thread", resident, "us")
        report("ratio", request / resident, at_most=2)
    for index in rng.sample(range(NETWORKS), 100):
        check_answers(nets[index], session(sources[index], 1), inputs)
    start = time.perf_counter()
    await runtime.aclose()
    report("closing, over loading", (time.perf_counter() - start) / ours, at_most=0.25)
