"""Real output of a runtime. `Recorder.named` holds each event to the schema."""

import asyncio
import json
import logging
import re
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest
import structlog

import manylane as ml
from manylane.backends import Failure, OptimizationViews
from manylane.backends.reference import ReferenceBackend
from tests.profiling.helpers import Recorder, X, checked, small_model, validator

DOCS = Path(__file__).parents[2] / "docs"


class Declining(ReferenceBackend):
    name = "declining"

    def optimize(self, subgraph):
        return OptimizationViews(failed=[Failure(subgraph.layers, "not today")])


class Gate:
    """A debug callback that holds the worker until it is opened."""

    def __init__(self):
        self.entered, self.opened = threading.Event(), threading.Event()

    def __call__(self, layer, outputs):
        self.entered.set()
        self.opened.wait(30)


async def test_the_life_of_a_network():
    log = Recorder()
    async with ml.Runtime(logger=log) as runtime:
        keywords = {"name": "n", "tenant": "owner", "profiling": True, "network_details": True}
        net = await runtime.load(small_model(), backends=[Declining(), "reference"], **keywords)
        layers = [(layer.id, layer.name, layer.op, layer.backend) for layer in net.layers]
        timing = (await net.infer(X, tenant="guest", priority=ml.Priority.HIGH)).timing
        await net.replace(small_model("y = Neg(x)"))
        await net.unload()
    (loaded,), (replaced,) = log.named("network.loaded"), log.named("network.replaced")
    assert (loaded["tenant"], loaded["layer_count"], replaced["layer_count"]) == ("owner", 3, 1)
    assert {"parse_us", "assign_backends_us", "packing_us"} <= set(loaded["phases"])
    assert min(loaded["machine"].values()) > 0
    assert log.named("backend.fallback")[0]["reason"] == "not today"
    (run,) = log.named("inference.profile")
    assert (run["tenant"], run["priority"], run["input_shapes"]) == ("guest", "HIGH", {"x": [1, 4]})
    assert (run["run_us"], run["queue_us"]) == pytest.approx((timing.run_us, timing.queue_us))
    assert 0 < sum(layer["time_us"] for layer in run["layers"]) <= run["run_us"]
    assert abs(run["submitted_us"] - run["time_us"]) < 60e6
    for event in (run, log.named("network.details")[0]):
        assert [(x["id"], x["name"], x["op"], x["backend"]) for x in event["layers"]] == layers
    assert len(log.named("network.unloaded")) == 1
    assert {event["network_id"] for event in log.events} == {net.id}


async def test_requests_that_do_not_succeed():
    log, gate = Recorder(), Gate()
    async with ml.Runtime(threads=1, logger=log) as runtime:
        runtime.set_tenant("default", max_pending=2)
        net = await runtime.load(small_model(), profiling=True, debug_callback=gate)
        with pytest.raises(ml.InputError):
            await net.infer(X[:, :3])
        holder = asyncio.create_task(net.infer(X, tenant="holder"))
        await asyncio.to_thread(gate.entered.wait, 30)
        with pytest.raises(ml.DeadlineError):
            await net.infer(X, timeout=0.001)
        waiting = [asyncio.create_task(net.infer(X)) for _ in range(2)]
        await asyncio.sleep(0)
        with pytest.raises(ml.OverloadedError):
            await net.infer(X)
        waiting[0].cancel()
        await asyncio.wait(waiting[:1])
        gate.opened.set()
        await asyncio.gather(holder, waiting[1])
    failed = [(x["status"], x["error_type"], x["level"]) for x in log.named("inference.failed")]
    assert failed == [("failed", "InputError", "warning"), ("timeout", "DeadlineError", "warning")]
    statuses = {event["run_id"]: event["status"] for event in log.named("inference.profile")}
    assert sorted(statuses.values()) == ["cancelled", "failed", "ok", "ok", "refused", "timeout"]
    for status in ("refused", "cancelled"):
        (event,) = log.named(f"inference.{status}")
        assert statuses[event["run_id"]] == status
    assert net.profiler.summary()[0].count == 2


def test_evictions():
    def heavy(value):
        model = small_model("y = MatMul(x, w)", "float[n, 65536] y")
        weights = np.full((4, 65536), value, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
        return model

    log = Recorder()
    with ml.Runtime(logger=log, memory_budget=1_800_000) as runtime:
        first, _ = (runtime.load_blocking(heavy(n), backends=["reference"]) for n in (1, 2))
        first.run(X)
    for name in ("network.evicted", "network.restored"):
        assert log.named(name)[0]["network_id"] == first.id
        assert log.named(name)[0]["weight_bytes"] >= 1 << 20


async def test_two_loads_keep_separate_profiles_with_their_callers_variables():
    async def request(net, rows):
        structlog.contextvars.bind_contextvars(rows=rows)
        await net.infer(np.ones((rows, 4), np.float32))

    log = Recorder()
    async with ml.Runtime(threads=2, logger=log) as runtime:
        nets = [await runtime.load(small_model(), profiling=mode) for mode in (True, "summary")]
        await asyncio.gather(*(request(nets[rows % 3 == 0], rows) for rows in range(1, 31)))
    assert [net.profiler.summary()[0].count for net in nets] == [20, 10]
    events = log.named("inference.profile")
    assert len({event["run_id"] for event in events}) == 30
    for event in events:
        assert event["input_shapes"] == {"x": [event["rows"], 4]}
        assert event["network_id"] == nets[event["rows"] % 3 == 0].id
        assert ("layers" in event) == (event["network_id"] == nets[0].id)


def test_switching_while_running():
    log = Recorder()
    with ml.Runtime(logger=log) as runtime:
        net = runtime.load_blocking(small_model())
        switches = {2: lambda: net.profiler.enable(every=3), 9: net.profiler.disable}
        for rows in range(1, 13):
            switches.get(rows, lambda: None)()
            net.run(np.ones((rows, 4), np.float32))
    assert [event["input_shapes"]["x"][0] for event in log.named("inference.profile")] == [2, 5, 8]
    assert "phases" not in log.named("network.loaded")[0]
    assert log.named("network.details") == []


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)


@pytest.fixture
def folder_with_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(small_model(), "model.onnx")
    logger = logging.getLogger("manylane")
    handlers = logger.handlers[:]
    yield tmp_path
    for handler in set(logger.handlers) - set(handlers):
        logger.removeHandler(handler)
        handler.close()
    logger.setLevel(logging.NOTSET)


@pytest.mark.parametrize("recipe", python_blocks("logs.md"), ids=["structlog", "logging"])
def test_the_documented_recipes(recipe, folder_with_model):
    with structlog.contextvars.bound_contextvars(request_id="r-7"):
        exec(recipe, {"inputs": X})
    lines = (folder_with_model / "manylane.jsonl").read_text().splitlines()
    events = [checked(json.loads(line)) for line in lines]
    names = [event["event"] for event in events]
    assert names[-3:] == ["network.loaded", "inference.profile", "network.unloaded"]
    assert events[1]["request_id"] == "r-7"


def test_the_documented_summary_and_callback(folder_with_model, capsys):
    with ml.Runtime() as runtime:
        for block in python_blocks("profiling.md"):
            exec(block, {"runtime": runtime, "inputs": X * 1e30})
    printed = capsys.readouterr().out
    assert "GFLOP/s" in printed
    assert "made y not finite" in printed


def test_the_manual_names_every_event():
    manual = (DOCS / "logs.md").read_text("utf-8")
    assert all(f"`{name}`" in manual for name in validator().schema["properties"]["event"]["enum"])
