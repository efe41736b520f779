"""The express lane gives what the ordinary way gives, and steps aside for anything unusual."""

import asyncio

import anyio
import numpy as np
import pytest

import manylane as ml
from manylane.runtime import express, network
from tests.runtime import helpers as h
from tests.workers.helpers import eventually


@pytest.fixture
def taken(monkeypatch):
    """The outputs that the lane gave. Its time limits are lifted, since a test's clock is noisy."""

    def attempt(*arguments):
        if (outputs := original(*arguments)) is not None:
            results.append(outputs)
        return outputs

    original, results = express.ExpressLane.attempt, []
    monkeypatch.setattr(express.ExpressLane, "attempt", attempt)
    monkeypatch.setattr(express, "RESPITE_NS", 0)
    for module, name in [
        (express, "OVERSTAY_NS"),
        (network, "BLOCKING_NS"),
        (network, "ON_LOOP_NS"),
    ]:
        monkeypatch.setattr(module, name, 10**10)
    return results


def warm(runtime, source, inputs):
    net = runtime.load_blocking(source)
    net.run(inputs), net.run(inputs)
    return net


def test_it_answers_and_counts_like_the_ordinary_way(taken):
    with ml.Runtime(threads=1) as runtime:
        net = warm(runtime, h.lookup(), [1])
        before = runtime.statistics().tenants["default"]
        results = [
            net.run([2]),
            *(anyio.run(net.infer, [2], backend=b) for b in ("asyncio", "trio")),
        ]
        after = runtime.statistics().tenants["default"]
    assert len(taken) == after.completed - before.completed == 3
    assert all(np.array_equal(outputs[0], h.weights(0)[[2]]) for outputs in results)
    assert after.cpu_us - before.cpu_us == pytest.approx(sum(o.timing.cpu_us for o in results))


def test_anything_unusual_goes_the_ordinary_way(taken):
    with ml.Runtime(threads=1) as runtime:
        net = warm(runtime, h.lookup(), [1])
        for inputs in ([10_000], [0.5]):
            with pytest.raises(ml.InputError):
                net.run(inputs)
        with pytest.raises(ml.DeadlineError):
            net.run([1], timeout=0)
        assert net.run([1, 2])[0].shape == (2, h.WIDTH)
        net.profiler.enable()
        net.run([1, 2])
        net.profiler.disable()
        for tenant in "ababa":
            net.run([1, 2], tenant=tenant)
        net.unload_blocking()
        with pytest.raises(ml.UsageError, match="unloaded"):
            net.run([1, 2], tenant="a")
        assert runtime.statistics().tenants["default"].failed == 2
    assert not taken


def test_it_never_runs_on_evicted_weights(taken):
    with ml.Runtime(threads=1, memory_budget=h.WEIGHT_BYTES * 3 // 2) as runtime:
        net = warm(runtime, h.lookup(), [1])
        other = runtime.load_blocking(h.linear(1))
        other.run(h.rows())
        eventually(runtime._core.pool._scheduler.is_idle)
        assert np.array_equal(net.run([3])[0], h.weights(0)[[3]])
    assert not taken


async def test_a_burst_is_bounded_by_the_loops_round_and_by_max_pending(taken):
    with ml.Runtime(threads=1) as runtime:
        net = warm(runtime, h.lookup(), [1])
        runtime.set_tenant("default", max_pending=5)
        results = await asyncio.gather(*(net.infer([1]) for _ in range(9)), return_exceptions=True)
        assert [type(each) for each in results] == 5 * [ml.Outputs] + 4 * [ml.OverloadedError]
        runtime.set_tenant("default", max_pending=1000)
        await asyncio.gather(*(net.infer([1]) for _ in range(200)))
    assert len(taken) == 5 + express.MOST_ON_LOOP
