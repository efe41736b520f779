"""A short run of `bench/fuzz.py`, and the same models as `bench/scaling.py`, without a clock."""

import importlib
import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from random import Random
from unittest import mock

import numpy as np
import pytest
from onnx import helper

import manylane as ml
from tests.formats import node_suite
from tests.runtime.helpers import info, model
from tests.tflite.writer import Net, Op, Value, const, fed, options, write

BENCH = Path(__file__).parents[2] / "bench"


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    return importlib.import_module


def fuzz(*arguments, env=None):
    command = [sys.executable, BENCH / "fuzz.py", *arguments]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=900, env=env, check=False
    )


def onnx_model():
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["a"], pads=[1] * 4, strides=[1, 1]),
        helper.make_node("MaxPool", ["a"], ["b"], kernel_shape=[2, 2], strides=[2, 2]),
        helper.make_node("Pad", ["b", "pads"], ["c"], mode="reflect"),
        helper.make_node("Gather", ["c", "indices"], ["d"], axis=2),
        helper.make_node("Reshape", ["d", "shape"], ["e"]),
        helper.make_node("Softmax", ["e"], ["y"], axis=1),
    ]
    constants = {
        "w": np.ones((4, 3, 3, 3), np.float32),
        "pads": np.array([0, 0, 1, 1] * 2),
        "indices": np.array([3, 0]),
        "shape": np.array([1, -1]),
    }
    return model(nodes, [info("x", shape=(1, 3, 8, 8))], [info("y", shape=None)], **constants)


def tflite_model():
    x = fed(np.zeros((1, 8, 8, 3), np.int8), scale=0.5, zero=3)
    weights = const(np.ones((4, 3, 3, 3), np.int8), scale=[0.1] * 4)
    bias = const([1, 2, 3, 4], scale=[0.05] * 4)
    a, b, y = (Value(np.int8, shape, scale=2.0) for shape in ((1, 8, 8, 4), (1, 4, 4, 4), (1, 64)))
    pool = options("Pool2D", strideW=2, strideH=2, filterWidth=2, filterHeight=2)
    ops = [
        Op("CONV_2D", [x, weights, bias], [a], options("Conv2D", strideW=1, strideH=1)),
        Op("AVERAGE_POOL_2D", [a], [b], pool),
        Op("RESHAPE", [b, const([1, -1])], [y]),
    ]
    return write(Net(ops))


@pytest.mark.parametrize("make", [onnx_model, tflite_model])
def test_damaged_models_load_and_run_or_are_refused(make, tmp_path):
    (file := tmp_path / "model").write_bytes(make())
    result = fuzz("--count=300", file)
    assert result.returncode == 0, result.stdout + result.stderr
    tally = json.loads(result.stdout.partition("300 copies: ")[2].splitlines()[0])
    assert tally["ran"] > 30 and tally["refused at load"] > 30


@pytest.mark.filterwarnings("ignore")
def test_damaged_node_cases_run_or_are_refused(bench):
    rng, outcomes = Random(0), Counter()
    with ml.Runtime(threads=1) as runtime:
        for case in rng.sample(
            [c for c in node_suite.cases() if len(c.model.graph.node) == 1], 500
        ):
            if (original := bench("originals").NodeCase(case)).size < 10_000:
                data, feeds = original.damaged(rng)
                outcomes[
                    bench("fuzz").attempt(runtime, data, rng, feeds, backends=["reference"])
                ] += 1
    assert min(outcomes[each] for each in ("ran", "refused at load", "refused at run")) > 30


def test_the_fuzzer_does_not_take_a_stray_exception_for_a_refusal(bench):
    for error in (IndexError(), ml.InternalError("a bug"), ml.ManylaneError("no compiler")):
        runtime = mock.Mock(**{"load_blocking.side_effect": error})
        with pytest.raises(type(error)):
            bench("fuzz").attempt(runtime, b"", Random(0), {})


def test_the_fuzzer_fails_on_a_bug_in_the_engine(tmp_path):
    (file := tmp_path / "model").write_bytes(onnx_model())
    (tmp_path / "sitecustomize.py").write_text(
        "from manylane.optimizer import driver\ndriver.fold = lambda graph, _: graph.missing"
    )
    path = os.pathsep.join([str(tmp_path), *sys.path])
    result = fuzz("--count=20", file, env=os.environ | {"PYTHONPATH": path})
    assert result.returncode == 1
    assert re.search(r"failed optimizer/driver.py:\d+ AttributeError", result.stdout)


@pytest.mark.parametrize("kind", ["chain", "elementwise fan-out", "cpu and reference"])
def test_more_layers_than_python_can_recurse_over(bench, kind):
    with ml.Runtime(threads=1) as runtime:
        network = runtime.load_blocking(bench("scaling").model(kind, sys.getrecursionlimit() + 100))
        assert np.isfinite(network.run(np.ones((8, 8), np.float32))[0]).all()
