import contextvars
import logging
import threading
import weakref

import jsonschema
import pytest
import structlog

from manylane.profiling.events import EventLog
from tests.profiling.helpers import (
    NETWORK,
    Recorder,
    delivering,
    enabled_profiler,
    made_up_run,
    validator,
)


def profile(events, run=None, **settings):
    events.inference_ended(NETWORK, run or made_up_run(), enabled_profiler(**settings))


def test_a_profile_event():
    recorder = Recorder()
    with delivering(recorder) as events:
        profile(events)
        profile(events, layers=False)
    full, brief = recorder.named("inference.profile")
    times = [full[f"{part}_us"] for part in ("queue", "planning", "run", "preempted", "cpu")]
    assert times == [50, 10, 400, 40, 410]
    assert (full["tenant"], full["input_shapes"]) == ("guest", {"x": [1, 4]})
    assert full["slices"][1] == {"worker": 1, "offset_us": 200, "time_us": 300}
    assert [(x["name"], x["time_us"], x["bytes"]) for x in full["layers"]] == [
        ("dense", 300, 30_000),
        ("squash", 100, 800_000),
    ]
    assert brief["slowest_layer"] == full["slowest_layer"] == full["layers"][0]
    assert "layers" not in brief
    assert brief["run_id"] != full["run_id"]
    for key in ("run_id", "slices", "network_id", "schema"):
        with pytest.raises(jsonschema.ValidationError):
            validator().validate({k: v for k, v in full.items() if k != key})


def test_a_stuck_sink_blocks_nobody_and_losses_are_reported():
    entered, release = threading.Event(), threading.Event()

    class Stuck(Recorder):
        def info(self, event, **fields):
            entered.set()
            release.wait(30)
            super().info(event, **fields)

    recorder = Stuck()
    with delivering(recorder, capacity=10) as events:
        profile(events)
        assert entered.wait(30)
        for _ in range(99):
            profile(events)
        events.network_unloaded(NETWORK, weight_bytes=5)
        assert recorder.events == []
        release.set()
    assert len(recorder.named("inference.profile")) == 10
    assert len(recorder.named("network.unloaded")) == 1
    assert sum(event["dropped"] for event in recorder.named("log.dropped")) == 90


@pytest.mark.parametrize("error", [OSError("disk full"), SystemExit("disk full")])
def test_a_raising_sink_loses_only_its_own_events(error):
    class Raising(Recorder):
        def info(self, event, **fields):
            if event == "network.evicted":
                raise error
            super().info(event, **fields)

    recorder = Raising()
    with delivering(recorder) as events:
        events.network_evicted(NETWORK, weight_bytes=5)
        profile(events)
    (dropped,) = recorder.named("log.dropped")
    assert (dropped["total"], dropped["error"]) == (1, f"{type(error).__name__}: disk full")
    assert len(recorder.named("inference.profile")) == 1


def test_a_waiting_event_does_not_keep_its_error_alive():
    class WatchedError(Exception):
        pass

    events, error = EventLog(Recorder()), WatchedError()
    events.inference_ended(NETWORK, made_up_run(status="failed"), error=error)
    watched = weakref.ref(error)
    del error
    assert watched() is None


def test_context_variables_with_awkward_names_under_logging(caplog):
    with structlog.contextvars.bound_contextvars(name="n", event="e", tenant="t", request="r"):
        run = made_up_run(context=contextvars.copy_context())
    with caplog.at_level(logging.INFO, "manylane"), delivering(None) as events:
        profile(events, run)
    (record,) = caplog.records
    assert record.getMessage() == "inference.profile"
    assert (record.name, record.name_, record.tenant, record.request) == (
        "manylane",
        "n",
        "guest",
        "r",
    )
