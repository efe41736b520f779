import json
import time
from pathlib import Path

import numpy as np
import pytest

import manylane as ml
from tests.profiling.helpers import HOSTILE, SAMPLE_LOG, Recorder, X, log_of, made_up_run
from tests.runtime import helpers as models


def write_log(name, layer_us, seconds=60, spread=0.05, seed=0, **changes):
    factors = np.random.default_rng(seed).lognormal(0, spread, (100, 2))
    runs = [
        made_up_run(
            [*map(int, row * layer_us)], submitted_ns=int(at * seconds * 1e7), slices=(), **changes
        )
        for at, row in enumerate(factors)
    ]
    Path(name).write_text("".join(log_of(runs)))


def changes(manylane, *options):
    result = manylane("report after --compare before --json --fail-on-regression", *options)
    (network,) = result.json["comparison"]["networks"]
    return result.code, network["change"], {x["name"]: x["change"] for x in network["layers"]}


@pytest.mark.parametrize(
    ("after", "options", "expected"),
    [
        ((300, 100), {}, (0, "same", {})),
        ((300, 130), {}, (3, "same", {"squash": "slower"})),
        ((420, 140), {}, (3, "slower", {"dense": "slower", "squash": "slower"})),
        ((150, 130), {}, (0, "faster", {"dense": "faster", "squash": "slower"})),
        ((420, 140), {"spread": 0.5}, (0, "same", {})),
        ((420, 140), {"seconds": 1}, (0, "same", {})),
    ],
)
def test_a_change_must_pass_the_noise(manylane, after, options, expected):
    write_log("before", (300, 100), **options)
    write_log("after", after, seed=1, **options)
    assert changes(manylane) == expected


def test_the_tolerance_can_be_given(manylane):
    write_log("before", (300, 100), seconds=1)
    write_log("after", (420, 140), seconds=1)
    assert [changes(manylane, "--tolerance", percent)[0] for percent in (20, 50)] == [3, 0]


def test_a_check_that_compares_nothing_fails(manylane):
    write_log("before", (300, 100))
    write_log("after", (900, 300), input_shapes={"x": (3, 4)})
    result = manylane("report after --compare before --fail-on-regression")
    assert result.code == 1 and "lacked runs of like shapes" in result.out
    assert manylane("report", SAMPLE_LOG, "--compare", SAMPLE_LOG).code == 0
    assert manylane("report after --fail-on-regression").code == 2


def test_a_layer_that_was_slowed_is_named(manylane):
    delay, logs = [0], {name: Recorder() for name in ("before", "same", "after")}
    ml.custom_operator("compare.Nap")(lambda x: time.sleep(delay[0]) or x)
    builder = ml.GraphBuilder()
    x = builder.add("Tanh", builder.input("x", np.float32, X.shape))
    graph = builder.build({"y": builder.add("compare.Nap", x, name=HOSTILE)})
    runtimes = [ml.Runtime(threads=1, logger=log) for log in logs.values()]
    networks = [runtime.load_blocking(graph, profiling=True) for runtime in runtimes]
    for _ in range(20):
        for network, delay[0] in zip(networks, (0.001, 0.001, 0.02), strict=True):
            network.run(X)
    for runtime, (name, log) in zip(runtimes, logs.items(), strict=True):
        runtime.close()
        Path(name).write_text("\n".join(map(json.dumps, log.events)))
    assert changes(manylane) == (3, "slower", {HOSTILE: "slower"})
    shown = manylane("report after --compare before --html page.html").out
    page = Path("page.html").read_text("utf-8")
    assert "1 for the worse" in shown and "\x1b" not in shown
    assert '<tr class="slower">' in page and "<img" not in page
    assert "no change" in manylane("report same --compare before").out


async def test_the_report_says_who_delayed_whom(manylane):
    gate = models.Gate()
    async with ml.Runtime(threads=1, logger=(log := Recorder())) as runtime:
        slow = await runtime.load(models.linear(), tenant="hog", debug_callback=gate)
        quick = await runtime.load(models.linear(), tenant="patient", profiling=True)
        held = await gate.hold(slow.infer(models.rows()))
        waiting = await models.start(quick.infer(models.rows()))
        time.sleep(0.05)
        gate.opened.set()
        await held, await waiting
    (event,) = log.named("inference.profile")
    (delay,) = event["delayed_by"]
    assert (
        delay["tenant"] == "hog" and 50_000 <= delay["time_us"] <= event["slices"][0]["offset_us"]
    )
    Path("log").write_text("\n".join(map(json.dumps, log.events)))
    (row,) = manylane("report log --json").json["delays"]
    assert (row["tenant"], row["by"], row["total_us"]) == ("patient", "hog", delay["time_us"])
    assert "Who delayed whom" in manylane("report log").out
