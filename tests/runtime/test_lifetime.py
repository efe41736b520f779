"""Loading, replacing, unloading and closing; Ctrl-C, fork and exit."""

import asyncio
import gc
import random
import signal
import sys
import threading
import time
from pathlib import Path

import anyio
import onnx.parser
import pytest

import manylane as ml
from tests.runtime import helpers as h
from tests.workers.helpers import eventually


def test_one_runtime_serves_any_loops_and_threads_and_leaves_no_thread():
    before = set(threading.enumerate())
    runtime = ml.Runtime(threads=2)
    runtime.set_tenant("a", weight=2)
    assert set(threading.enumerate()) == before
    net = asyncio.run(runtime.load(h.linear()))
    threads = set(threading.enumerate())
    for backend in ("asyncio", "trio", "asyncio"):
        assert h.is_linear(anyio.run(net.infer, h.rows(), backend=backend), h.rows())
    net.replace_blocking(h.linear(1))
    assert h.is_linear(net.run(h.rows()), h.rows(), 1)
    for _ in range(50):
        runtime.load_blocking(h.linear()).unload_blocking()
    assert len(set(threading.enumerate()) - threads) <= 1  # A loader may have been starting.
    runtime.close()
    runtime.close()
    assert set(threading.enumerate()) <= before
    for refused in (lambda: net.run(h.rows()), lambda: runtime.load_blocking(h.linear())):
        with pytest.raises(ml.UsageError, match="closed"):
            refused()


async def test_an_error_in_the_block_comes_out_as_itself():
    with pytest.raises(KeyError):
        async with ml.Runtime() as runtime:
            await runtime.load(h.linear())
            raise KeyError


async def test_replace_switches_before_the_old_version_has_drained(runtime):
    net = await runtime.load(h.linear(0), debug_callback=(gate := h.Gate()))
    old = await gate.hold(net.infer(h.rows()))
    replacing = await h.start(net.replace(h.linear(1, output="z")))
    await h.until(lambda: net.outputs[0].name == "z")
    new = await gate.hold(net.infer(h.rows()))
    assert not replacing.done()
    gate.opened.set()
    assert h.is_linear(await old, h.rows(), 0) and h.is_linear(await new, h.rows(), 1)
    await replacing
    with pytest.raises(ml.ModelError):
        await net.replace(b"not a model")
    assert h.is_linear(await net.infer(h.rows()), h.rows(), 1)
    assert runtime.statistics().weight_bytes < 2 * h.WEIGHT_BYTES


@pytest.mark.parametrize("how", ["unload", "close"])
async def test_unloading_and_closing_drain_what_was_accepted(runtime, how):
    net = await runtime.load(h.linear(), debug_callback=(gate := h.Gate()))
    tasks = [await h.start(net.infer(h.rows(seed))) for seed in range(6)]
    ending = await h.start(net.unload() if how == "unload" else runtime.aclose())
    with pytest.raises(ml.UsageError, match=r"unloaded|closed"):
        await net.infer(h.rows())
    assert not ending.done()
    gate.opened.set()
    await ending
    assert all([h.is_linear(await task, h.rows(seed)) for seed, task in enumerate(tasks)])
    assert runtime.networks == () and net.inputs[0].name == "x"
    await net.unload()


async def test_a_cancelled_block_cancels_its_requests_and_closes():
    async def use():
        async with runtime:
            net = await runtime.load(h.counter())
            requests.append(await h.start(net.infer(h.ENDLESS)))
            asyncio.current_task().cancel()
            await asyncio.sleep(h.PATIENCE)

    runtime, requests = ml.Runtime(threads=1), []
    await asyncio.wait([asyncio.create_task(use())])
    with pytest.raises(ml.UsageError, match="closed during the request"):
        await requests[0]


async def test_a_cancelled_load_stops_and_leaves_nothing_behind():
    log, backend = h.Recorder(), h.SlowBackend()
    async with ml.Runtime(logger=log) as runtime:
        loading = await backend.gate.hold(runtime.load(h.linear(), backends=[backend]))
        loading.cancel()
        await asyncio.wait([loading])
        backend.gate.opened.set()
    assert (log.events, runtime.statistics().weight_bytes) == ([], 0)


async def test_a_load_that_is_cancelled_once_it_has_ended_is_undone(runtime):
    loading = await h.start(runtime.load(h.linear()))
    eventually(lambda: runtime.networks)
    loading.cancel()
    await h.until(lambda: not (runtime.networks or runtime.statistics().weight_bytes))


async def test_closing_during_a_replacement_does_not_hang(runtime):
    backend = h.SlowBackend()
    backend.gate.opened.set()
    net = await runtime.load(h.linear(), backends=[backend])
    replacing = await h.start(net.replace(h.linear(1)))
    runtime.close()
    with pytest.raises(ml.UsageError, match="closed"):
        await replacing
    assert runtime.statistics().weight_bytes == 0


async def test_random_cancellations_timeouts_replacements_unloads_and_evictions():
    rng, sources = random.Random(0), [h.linear(seed) for seed in range(4)]
    x = h.rows(0, 8)
    answers = [(x @ h.weights(seed)).tobytes() for seed in range(4)]

    async def request(slot):
        keywords = {"tenant": rng.choice("abc"), "priority": rng.choice(list(ml.Priority))}
        timeout = rng.choice([None, None, rng.random() / 200])
        outputs = await networks[slot].infer(x, timeout=timeout, **keywords)
        assert outputs[0].tobytes() in answers[2 * slot : 2 * slot + 2]

    async def change(slot):
        source = sources[2 * slot + rng.randrange(2)]
        if rng.random() < 0.5:
            await networks[slot].replace(source)
        else:
            old, networks[slot] = networks[slot], await runtime.load(source, max_batch=1 + 3 * slot)
            await old.unload()

    async def client():
        for _ in range(150):
            task = await h.start((change if rng.random() < 0.02 else request)(rng.randrange(2)))
            if rng.random() < 0.3:
                await asyncio.sleep(rng.random() / 1000)
                task.cancel()
            try:
                await task
            except ml.UsageError as error:
                assert "unloaded" in str(error)
            except (asyncio.CancelledError, ml.DeadlineError):
                pass

    async with ml.Runtime(threads=2, memory_budget=h.WEIGHT_BYTES * 7 // 4) as runtime:
        networks = [await runtime.load(sources[0]), await runtime.load(sources[2], max_batch=4)]
        _, hung = await asyncio.wait(
            clients := [await h.start(client()) for _ in range(12)], timeout=60
        )
        assert not hung
        await asyncio.gather(*clients)
    end = runtime.statistics()
    assert (end.weight_bytes, end.working_bytes, end.spilled_bytes) == (0, 0, 0)
    assert all(tenant.pending == 0 for tenant in end.tenants.values())
    assert all(end.tenants[name].completed and end.tenants[name].cancelled for name in "abc")


def run_until_ctrl_c(net, inputs, seconds, error=KeyboardInterrupt):
    def interrupt(*_):
        fired.append(True)
        raise error

    def run_until_fired():
        while not fired:
            net.run(inputs)

    fired = []
    previous = signal.signal(signal.SIGALRM, interrupt)
    gc.disable()  # Python ignores what is raised in the collector's callbacks, as Hypothesis has.
    try:
        with pytest.raises(error):
            signal.setitimer(signal.ITIMER_REAL, seconds)
            run_until_fired()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
        gc.enable()


@pytest.mark.parametrize("async_enabled", [True, False])
def test_ctrl_c_at_any_moment_ends_a_blocking_run_and_leaks_nothing(async_enabled):
    rng, x = random.Random(0), h.rows()
    runtime = ml.Runtime(threads=1)
    endless = runtime.load_blocking(h.counter())
    run_until_ctrl_c(endless, h.ENDLESS, 0.02)
    net = runtime.load_blocking(h.softmaxes(), async_enabled=async_enabled)
    expected = net.run(x)[0].tobytes()
    for error in 500 * [KeyboardInterrupt, ml.UsageError]:  # A handler may raise anything.
        run_until_ctrl_c(net, x, (1 + rng.random()) / 10_000, error)
        assert net.run(x, timeout=h.PATIENCE)[0].tobytes() == expected
        statistics = runtime.statistics()
        assert statistics.networks[1].pending == statistics.tenants["default"].pending == 0
        assert not runtime._core.memory.total.leases
    runtime.close()


def test_fork_and_a_forgotten_close():
    printed = h.run_program("""
        import os, sys, threading
        assert threading.active_count() == 1 and "numba" not in sys.modules

        class Printer:
            info = warning = staticmethod(lambda event, **fields: print(event, flush=True))

        started, unstarted = ml.Runtime(logger=Printer()), ml.Runtime()
        net = started.load_blocking(counter(), backends=["reference"])
        if (child := os.fork()) == 0:
            for call in (lambda: net.run(1), lambda: started.load_blocking(counter())):
                try:
                    call()
                except ml.UsageError as error:
                    assert "forked" in str(error)
                else:
                    sys.exit(1)
            started.close()
            sys.exit(int(unstarted.load_blocking(counter(), backends=["reference"]).run(2)[0] - 2))
        assert os.waitpid(child, 0)[1] == 0
        loop = asyncio.new_event_loop()
        task = loop.create_task(net.infer(ENDLESS))
        loop.run_until_complete(asyncio.sleep(0.01))
    """)
    assert printed.split()[-2:] == ["inference.cancelled", "network.unloaded"]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
async def test_an_idle_runtimes_threads_never_wake(runtime):
    def activity():
        own = [thread for thread in threading.enumerate() if thread.name.startswith("manylane")]
        assert len(own) > runtime.threads
        return [Path(f"/proc/self/task/{each.native_id}/schedstat").read_text() for each in own]

    def is_still():
        before = activity()
        time.sleep(0.15)
        return activity() == before

    net = await runtime.load(h.softmaxes())
    await net.infer(h.rows(0, 4000))
    await h.until(is_still)


async def test_a_load_sees_the_latest_definition_of_a_custom_operator(runtime):
    source = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "test.runtime": 1]>
        scaled (float[1] x) => (float[1] y) { y = test.runtime.Scale(x) }
    """).SerializeToString()
    ml.custom_operator("test.runtime.Scale")(lambda x: 2 * x)
    first = await runtime.load(source)
    ml.custom_operator("test.runtime.Scale")(lambda x: 3 * x)
    assert [net.run([1])[0].item() for net in (first, await runtime.load(source))] == [2, 3]


async def test_a_runtime_takes_none_of_the_applications_worker_threads():
    theirs = await anyio.to_thread.run_sync(threading.current_thread)
    name, before = theirs.name, {*threading.enumerate()}
    async with ml.Runtime(threads=1) as runtime:
        await runtime.load(h.linear())
        assert theirs.name == name
    assert {*threading.enumerate()} <= before
