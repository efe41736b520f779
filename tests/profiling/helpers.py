"""Loggers, made-up runs and small models for the tests of profiling and of the command."""

import functools
import json
import threading
from contextlib import contextmanager
from importlib import resources
from pathlib import Path

import jsonschema
import numpy as np
import onnx.parser

from manylane.graph import LayerInfo
from manylane.profiling.events import EventLog
from manylane.profiling.profiler import Profiler
from manylane.profiling.records import NetworkLabel, RunRecord

SAMPLE_LOG = Path(__file__).with_name("schema1.jsonl")
LAYERS = (LayerInfo(0, "dense", "MatMul", "cpu"), LayerInfo(1, "squash", "Tanh", "reference"))
NETWORK = NetworkLabel("net", "owner")
HOSTILE = '</script><img src=x onerror=alert(1)>[red]"\\N&amp;\x1b]0;title\x07\x9b2J\u202e\n'
X = np.array([[1, 2, 3, 4]], np.float32)


def small_model(body="h = Mul(x, x)  g = Add(h, x)  y = Neg(g)", outputs="float[n, 4] y"):
    header = '<ir_version: 9, opset_import: ["": 20, "other": 1]>'
    model = onnx.parser.parse_model(f"{header} small (float[n, 4] x) => ({outputs}) {{ {body} }}")
    for node in model.graph.node:
        node.name = f"make_{node.output[0]}"
    return model


class Recorder:
    """A logger that holds every event to the schema, as it would read after a trip through JSON."""

    def __init__(self):
        self.events = []

    def info(self, event, **fields):
        self.events.append({"event": event, "level": "info", **fields})

    def warning(self, event, **fields):
        self.events.append({"event": event, "level": "warning", **fields})

    def named(self, name):
        return [checked(event) for event in self.events if event["event"] == name]


@functools.cache
def validator():
    schema = json.loads((resources.files("manylane.profiling") / "events.schema.json").read_text())
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


def checked(event):
    assert json.loads(json.dumps(event, allow_nan=False)) == event
    validator().validate(event)
    return event


def enabled_profiler(**keywords):
    profiler = Profiler()
    profiler.enable(**keywords)
    return profiler


def made_up_run(layer_us=(300, 100), **changes):
    """Queued for 50 µs and planned for 10, then run in two slices with a pause of 40 between."""
    fields = {
        "status": "ok",
        "tenant": "guest",
        "priority": "HIGH",
        "submitted_ns": 0,
        "input_shapes": {"x": (1, 4)},
        "queue_ns": 50_000,
        "planning_ns": 10_000,
        "run_ns": 1000 * sum(layer_us),
        "preempted_ns": 40_000,
        "cpu_ns": 10_000 + 1000 * sum(layer_us),
        "slices": [(0, 50_000, 160_000), (1, 200_000, 100_000 + 1000 * sum(layer_us))],
        "layers": LAYERS,
        "layer_ns": 1000 * np.array(layer_us),
        "layer_costs": np.array([[15_000_000, 30_000], [1000, 800_000]]),
    }
    return RunRecord(**fields | changes)


@contextmanager
def delivering(logger, **keywords):
    events = EventLog(logger, **keywords)
    thread = threading.Thread(target=events.deliver_blocking)
    thread.start()
    try:
        yield events
    finally:
        events.close()
        thread.join()


def log_of(runs, network=NETWORK):
    """The lines that a machine of 100 GFLOP/s and 10 GB/s would log for those runs."""
    recorder, profiler = Recorder(), enabled_profiler()
    with delivering(recorder) as events:
        events.machine_limits = (100, 10)
        for run in runs:
            error = None if run.status == "ok" else ValueError(run.tenant)
            events.inference_ended(network, run, profiler, error)
    return [json.dumps(event) + "\n" for event in recorder.events]
