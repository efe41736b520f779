"""Concurrency, handles, timeouts, cancellation, overload and batching."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest
from onnx import helper

import manylane as ml
from tests import zoo
from tests.runtime import helpers as h


async def test_runs_at_once_give_the_bits_that_they_give_alone(runtime):
    net = await runtime.load(h.softmaxes())
    inputs = [h.rows(seed, 1 + 40 * (seed % 9)) for seed in range(64)]
    alone = [net.run(x)[0] for x in inputs]
    with ThreadPoolExecutor(4) as threads:
        blocking = threads.map(net.run, inputs)
        together = await asyncio.gather(
            *(net.infer(x, tenant=f"t{index % 3}") for index, x in enumerate(inputs))
        )
        for expected, first, second in zip(alone, blocking, together, strict=True):
            assert expected.tobytes() == first[0].tobytes() == second[0].tobytes()


async def test_a_plain_gather_of_ten_thousand_works_and_is_counted(runtime):
    net = await runtime.load(h.softmaxes(1), tenant="a")
    x = h.rows()
    loading_us = runtime.statistics().tenants["a"].cpu_us
    results = await asyncio.gather(*(net.infer(x) for _ in range(10_000)))
    assert {outputs[0].tobytes() for outputs in results} == {net.run(x, tenant="b")[0].tobytes()}
    statistics = runtime.statistics()
    a, b, network = statistics.tenants["a"], statistics.tenants["b"], statistics.networks[0]
    assert (a.completed, b.completed, network.completed, a.pending) == (10_000, 1, 10_001, 0)
    assert a.cpu_us - loading_us == pytest.approx(sum(outputs.timing.cpu_us for outputs in results))
    assert 0 < a.latency_p50_us <= a.latency_p90_us <= a.latency_p99_us


async def test_past_max_pending_a_request_is_refused_and_other_tenants_are_not(runtime):
    net = await runtime.load(h.linear(), debug_callback=(gate := h.Gate()))
    runtime.set_tenant("default", max_pending=3)
    runtime.set_tenant("default", weight=2)
    tasks = [await gate.hold(net.infer(h.rows())) for _ in range(2)]
    tasks += [await h.start(net.infer(h.rows(), tenant=name)) for name in (None, "other")]
    with pytest.raises(ml.OverloadedError, match="max_pending of 3"):
        await net.infer(h.rows())
    with pytest.raises(ml.OverloadedError, match="max_pending of 3"):
        net.run(h.rows())
    tenant = runtime.statistics().tenants["default"]
    assert (tenant.pending, tenant.queued, tenant.refused, tenant.weight) == (3, 1, 2, 2)
    gate.opened.set()
    assert all(h.is_linear(outputs, h.rows()) for outputs in await asyncio.gather(*tasks))


async def test_a_handle_serves_one_run_of_one_network(runtime):
    net = await runtime.load(h.linear(), debug_callback=(gate := h.Gate()))
    other = await runtime.load(h.linear())
    handle = net.create_working_memory()
    task = await gate.hold(net.infer(h.rows(), handle=handle))
    for _ in range(2):
        with pytest.raises(ml.UsageError, match="in use"):
            await net.infer(h.rows(), handle=handle)
    with pytest.raises(ml.UsageError, match="not a working memory of"):
        other.run(h.rows(), handle=handle)
    gate.opened.set()
    await task
    await net.replace(h.linear(1))
    assert h.is_linear(net.run(h.rows(), handle=handle), h.rows(), 1)


async def test_without_async_enabled_runs_take_turns(runtime):
    net = await runtime.load(h.linear(), async_enabled=False, debug_callback=(gate := h.Gate()))
    with pytest.raises(ml.UsageError, match="async_enabled"):
        await net.infer(h.rows())
    with pytest.raises(ml.UsageError, match="async_enabled"):
        net.create_working_memory()
    with ThreadPoolExecutor(2) as threads:
        results = threads.map(net.run, [h.rows(1), h.rows(2)])
        gate.entered.acquire()
        with pytest.raises(ml.DeadlineError):
            net.run(h.rows(), timeout=0.02)
        assert not gate.entered.acquire(blocking=False)
        gate.opened.set()
        assert all(h.is_linear(each, h.rows(seed)) for seed, each in enumerate(results, 1))


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_an_endless_loop_shares_the_core_and_obeys_timeouts_and_cancellation(backend):
    async def main():
        async with ml.Runtime(threads=1) as runtime:
            net = await runtime.load(h.counter())
            with pytest.raises(ml.DeadlineError, match=r"0\.02 s") as caught:
                await net.infer(h.ENDLESS, timeout=0.02)
            assert isinstance(caught.value, TimeoutError)
            with pytest.raises(ml.DeadlineError):
                net.run(h.ENDLESS, timeout=0.02)
            async with anyio.create_task_group() as group:
                group.start_soon(net.infer, h.ENDLESS)
                await anyio.sleep(0.01)
                assert (await net.infer(3, tenant="other"))[0] == 3
                assert (await net.infer(4, priority=ml.Priority.HIGH))[0] == 4
                group.cancel_scope.cancel()
            (counts,) = runtime.statistics().networks
            assert (counts.timed_out, counts.cancelled, counts.pending) == (2, 1, 0)

    anyio.run(main, backend=backend)


async def test_a_cancelled_infer_returns_only_when_its_arrays_are_left_alone(runtime):
    net = await runtime.load(h.linear(), debug_callback=(gate := h.Gate()))
    handle, out = net.create_working_memory(), h.rows()
    task = await gate.hold(net.infer(h.rows(1), out=out, handle=handle))
    for _ in range(3):
        task.cancel()
        await asyncio.sleep(0.001)
    assert not task.done()
    gate.opened.set()
    with pytest.raises(asyncio.CancelledError):
        await task
    out[...] = 9
    assert h.is_linear(await net.infer(h.rows(), handle=handle), h.rows())
    assert (out == 9).all()


async def test_what_a_callback_raises_comes_out_at_the_await(runtime):
    def callback(layer, outputs):
        if failures:
            raise failures.pop()
        with pytest.raises(ml.UsageError, match="its own thread"):
            runtime.close()

    failures = [ZeroDivisionError()]
    net = await runtime.load(h.linear(), debug_callback=callback)
    with pytest.raises(ZeroDivisionError):
        await net.infer(h.rows())
    assert h.is_linear(await net.infer(h.rows()), h.rows())


@contextlib.asynccontextmanager
async def held_runtime(source, **keywords):
    """A network whose requests queue up until `release` is called, and the log of its runs."""
    log, gate = h.Recorder(), h.Gate()
    async with ml.Runtime(threads=1, logger=log) as runtime:
        blocker = await runtime.load(h.linear(), debug_callback=gate)
        net = await runtime.load(source, profiling=True, **keywords)
        held = await gate.hold(blocker.infer(h.rows()))
        yield net, gate.opened.set, log
        await held


def batch_sizes(log):
    return sorted(
        each["batch"] for each in log.named("inference.profile") if each["status"] == "ok"
    )


async def test_waiting_requests_of_one_tenant_priority_and_shape_are_merged():
    kinds = (
        [(2, {})] * 6 + [(3, {})] * 2 + [(2, {"tenant": "b"}), (2, {"priority": ml.Priority.LOW})]
    )
    async with held_runtime(h.linear(), max_batch=4) as (net, release, log):
        inputs = [h.rows(seed, count) for seed, (count, _) in enumerate(kinds)]
        tasks = [await h.start(net.infer(x, **k)) for x, (_, k) in zip(inputs, kinds, strict=True)]
        release()
        for x, outputs in zip(inputs, await asyncio.gather(*tasks), strict=True):
            assert h.is_linear(outputs, x) and outputs[0].base is None
    assert batch_sizes(log) == [1, 1, 2, 2, 2, 2, 4, 4, 4, 4]


async def test_a_bad_request_in_a_batch_fails_alone():
    async with held_runtime(h.lookup(), max_batch=8) as (net, release, _):
        tasks = [await h.start(net.infer([index])) for index in (1, 10_000, 3)]
        release()
        first, bad, third = await asyncio.gather(*tasks, return_exceptions=True)
    assert isinstance(bad, ml.InputError)
    assert np.array_equal(np.concatenate([first[0], third[0]]), h.weights(0)[[1, 3]])


@pytest.mark.parametrize("cancelled", [1, 3])
async def test_cancelling_part_of_a_running_batch_touches_no_other(cancelled):
    gate = h.Gate()
    async with held_runtime(h.linear(), max_batch=8, debug_callback=gate) as (net, release, log):
        tasks = [await h.start(net.infer(h.rows(seed))) for seed in range(3)]
        release()
        gate.entered.acquire()
        for task in tasks[:cancelled]:
            task.cancel()
        await asyncio.wait(tasks[:cancelled])
        gate.opened.set()
        for seed in range(cancelled, 3):
            assert h.is_linear(await tasks[seed], h.rows(seed))
    assert batch_sizes(log) == [3] * (3 - cancelled)


async def test_a_graph_that_mixes_rows_runs_each_request_alone(runtime):
    node = helper.make_node("Softmax", ["x"], ["y"], axis=0)
    net = await runtime.load(h.model([node], [h.info("x")], [h.info("y")]), max_batch=4)
    for outputs in await asyncio.gather(*(net.infer(h.rows(seed)) for seed in range(32))):
        assert (outputs[0] == 1).all()


async def test_a_real_models_bits_do_not_depend_on_threads_or_preemption(runtime):
    name = "mlperf_vww_mobilenetv1_f32.onnx"
    feeds = [zoo.feed(name, seed) for seed in range(4)]
    with ml.Runtime(threads=1) as single:
        alone = [single.load_blocking(zoo.path(name)).run(x)[0].tobytes() for x in feeds]
    net = await runtime.load(zoo.path(name))
    assert [net.run(x)[0].tobytes() for x in feeds] == alone
    flood = asyncio.gather(*(net.infer(x, priority=ml.Priority.LOW) for x in 16 * feeds))
    while not flood.done():
        assert (await net.infer(feeds[0], priority=ml.Priority.HIGH))[0].tobytes() == alone[0]
    assert [outputs[0].tobytes() for outputs in await flood] == 16 * alone
