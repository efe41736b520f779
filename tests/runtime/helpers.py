"""Small models with answers that are known, and ways to hold a run where a test wants it."""

import asyncio
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from manylane.backends.reference import ReferenceBackend
from tests.workers.helpers import PATIENCE

FLOAT = TensorProto.FLOAT
WIDTH = 256
WEIGHT_BYTES = 4 * WIDTH * WIDTH


def info(name, element_type=FLOAT, shape=("rows", WIDTH)):
    return helper.make_tensor_value_info(name, element_type, shape)


def model(nodes, inputs, outputs, **constants):
    initializers = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "test", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]).SerializeToString()


def weights(seed):
    """Small whole numbers, so that products are exact in any order of summing."""
    return np.random.default_rng(seed).integers(-4, 5, (WIDTH, WIDTH)).astype(np.float32)


def rows(seed=0, count=1):
    return np.random.default_rng(seed).integers(-4, 5, (count, WIDTH)).astype(np.float32)


def linear(seed=0, output="y"):
    """y = x @ weights(seed)"""
    node = helper.make_node("MatMul", ["x", "w"], [output])
    return model([node], [info("x")], [info(output)], w=weights(seed))


def is_linear(outputs, x, seed=0):
    return np.array_equal(outputs[0], x @ weights(seed))


def softmaxes(count=3):
    """It has no weights, and its working memory grows with the rows."""
    names = ["x", *(f"t{index}" for index in range(count - 1)), "y"]
    nodes = [helper.make_node("Softmax", [names[i]], [names[i + 1]]) for i in range(count)]
    return model(nodes, [info("x")], [info("y")])


def identity(element_type, shape):
    node = helper.make_node("Identity", ["x"], ["y"])
    return model([node], [info("x", element_type, shape)], [info("y", element_type, shape)])


def sum_and_difference():
    nodes = [
        helper.make_node(op, ["a", "b"], [name]) for op, name in [("Add", "sum"), ("Sub", "gap")]
    ]
    a, b, total, gap = (info(name, shape=("n", 3)) for name in ("a", "b", "sum", "gap"))
    return model(nodes, [a, b], [total, gap])


def lookup():
    """y = weights(0)[ids]"""
    node = helper.make_node("Gather", ["table", "ids"], ["y"])
    ids = info("ids", TensorProto.INT64, ["rows"])
    return model([node], [ids], [info("y")], table=weights(0))


def counter():
    """Counts to `trips` in a Loop, which `ENDLESS` makes as good as endless."""
    go_on, again = (info(name, TensorProto.BOOL, []) for name in ("go_on", "again"))
    body = helper.make_graph(
        [
            helper.make_node("Identity", ["go_on"], ["again"]),
            helper.make_node("Add", ["before", "one"], ["after"]),
        ],
        "body",
        [info("trip", TensorProto.INT64, []), go_on, info("before", shape=[])],
        [again, info("after", shape=[])],
    )
    loop = helper.make_node("Loop", ["trips", "", "zero"], ["count"], body=body)
    trips, count = info("trips", TensorProto.INT64, []), info("count", shape=[])
    return model([loop], [trips], [count], zero=np.array(0, "f"), one=np.array(1, "f"))


ENDLESS = 1 << 60


class Gate:
    """A `debug_callback` that keeps runs on their threads until it is opened."""

    def __init__(self):
        self.entered = threading.Semaphore(0)
        self.opened = threading.Event()

    def __call__(self, layer, outputs):
        self.entered.release()
        assert self.opened.wait(PATIENCE)

    async def hold(self, request):
        """Starts a request, and returns its task once it is at the gate."""
        task = await start(request)
        assert self.entered.acquire(timeout=PATIENCE)
        return task


class SlowBackend(ReferenceBackend):
    """Holds a load at its gate."""

    def __init__(self):
        super().__init__()
        self.gate = Gate()

    def optimize(self, subgraph):
        self.gate(None, None)
        return super().optimize(subgraph)


async def start(request):
    task = asyncio.ensure_future(request)
    await asyncio.sleep(0)
    return task


async def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        await asyncio.sleep(0.001)


class Recorder:
    """A logger that keeps its events."""

    def __init__(self):
        self.events = []

    def info(self, event, **fields):
        self.events.append({"event": event, **fields})

    warning = info

    def named(self, name):
        return [event for event in self.events if event["event"] == name]


def run_program(code, first=""):
    """Runs code in a new process, with these helpers at hand, and gives what it printed."""
    preamble = f"{first}\nimport manylane as ml\nfrom tests.runtime.helpers import *\n"
    process = subprocess.run(
        [sys.executable, "-c", preamble + textwrap.dedent(code)],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()
