"""Whether load time and memory grow in proportion to the number of layers.

    python bench/scaling.py [--layers 1000 10000]

Each ONNX model is loaded and run once in a new process, after a small one of its kind has brought
in the imports and the kernels. Times are CPU times, and memory is the growth of the peak.
"""

from __future__ import annotations

import argparse
import multiprocessing
import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

import manylane as ml

WIDTH = 8
WORST_RATIO = 2
"""How much more a layer of the largest model may cost to load than one of the smallest."""


def in_series(*ops: str) -> Callable[[int], list[NodeProto]]:
    def layer(at: int) -> NodeProto:
        op = ops[at % len(ops)]
        weights = [f"w{at}"] if op in ("Add", "MatMul") else []
        return helper.make_node(op, [f"t{at}", *weights], [f"t{at + 1}"])

    return lambda count: [layer(at) for at in range(count)]


def fan_out(op: str) -> Callable[[int], list[NodeProto]]:
    def layers(count: int) -> list[NodeProto]:
        branches = [helper.make_node(op, ["t0", f"w{at}"], [f"b{at}"]) for at in range(count - 1)]
        ends = [branch.output[0] for branch in branches]
        return [*branches, helper.make_node("Concat", ends, [f"t{count}"], axis=0)]

    return layers


KINDS = {
    "chain": in_series("MatMul", "Add", "Tanh", "Softmax"),
    "elementwise chain": in_series("Add", "Tanh"),
    "fan-out": fan_out("MatMul"),
    "elementwise fan-out": fan_out("Add"),
    "cpu and reference": in_series("MatMul", "Hardmax"),
}


def model(kind: str, count: int) -> bytes:
    nodes, rng = KINDS[kind](count), np.random.default_rng(0)
    weights = [
        numpy_helper.from_array(rng.random((WIDTH, WIDTH), np.float32), node.input[1])
        for node in nodes
        if node.op_type in ("Add", "MatMul")
    ]
    x = helper.make_tensor_value_info("t0", TensorProto.FLOAT, (WIDTH, WIDTH))
    y = helper.make_tensor_value_info(f"t{count}", TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, kind, [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]).SerializeToString()


def peak_megabytes() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1000


def measure(small: bytes, large: bytes) -> tuple[float, float, float]:
    """The seconds of the load, those of the first run, and megabytes."""
    x = np.ones((WIDTH, WIDTH), np.float32)
    with ml.Runtime(threads=1) as runtime:
        runtime.load_blocking(small).run(x)
        before, start = peak_megabytes(), time.process_time()
        network = runtime.load_blocking(large)
        loaded = time.process_time()
        network.run(x)
        return loaded - start, time.process_time() - loaded, peak_megabytes() - before


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--layers", type=int, nargs="+", default=[1000, 10_000])
    counts, worst = sorted(parser.parse_args().layers), 0.0
    print(f"{'':20}{'layers':>10}{'load, s':>10}{'1st run, s':>12}{'MB':>8}")
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for kind in KINDS:
            per_layer = []
            for count in counts:
                costs = pool.submit(measure, model(kind, 8), model(kind, count)).result()
                print("{:20}{:10,}{:10.2f}{:12.3f}{:8.1f}".format(kind, count, *costs), flush=True)
                per_layer.append(np.array(costs) / count)
            ratios = per_layer[-1] / per_layer[0]
            print("{:>30}{:9.2f}x{:11.2f}x{:7.2f}x".format("cost per layer", *ratios))
            # The first run is too short to judge: one full garbage collection can double it.
            worst = max(worst, ratios[0], ratios[2])
    return int(worst > WORST_RATIO)


if __name__ == "__main__":
    sys.exit(main())
