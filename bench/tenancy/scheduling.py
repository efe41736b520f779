"""Shares, cancellation, throughput and the event loop's lag."""

import asyncio
import itertools
import os
import random
import statistics
import time
from functools import partial

import numpy as np

import manylane as ml
from bench.tenancy.common import (
    THREADS,
    Flood,
    check_answers,
    feed,
    in_new_process,
    loop_lags,
    report,
    session,
    throughput,
)


async def shares(arguments):
    """The CPU time of tenants weighted 3 and 1, over models and numbers of requests in flight."""
    async with ml.Runtime(threads=THREADS) as runtime:
        runtime.set_tenant("rich", weight=3)
        runtime.set_tenant("poor", weight=1)
        nets = {role: await runtime.load(getattr(arguments, role)) for role in ("heavy", "small")}

        def flood(tenant, role, in_flight):
            return Flood(partial(nets[role].infer, feed(nets[role]), tenant=tenant), in_flight)

        def cpu_us():
            return np.array([runtime.statistics().tenants[t].cpu_us for t in ("rich", "poor")])

        for rich, poor in [
            (("heavy", 4), ("heavy", 4)),
            (("heavy", 1), ("heavy", 16)),
            (("heavy", 1), ("heavy", 1)),
            (("heavy", 2), ("small", 64)),
            (("small", 16), ("heavy", 16)),
            (("small", 16), ("small", 64)),
        ]:
            async with flood("rich", *rich), flood("poor", *poor):
                await asyncio.sleep(0.2)
                before = cpu_us()
                await asyncio.sleep(arguments.seconds / 2)
                used = cpu_us() - before
            label = "{} x {} against {} x {}".format(*rich, *poor)
            report(label, used[0] / used[1], ": 1", at_least=2.7, at_most=3.3)


async def cancellation(arguments):
    """From cancelling a run of --heavy until its await ends, by when its worker is free."""
    rng, delays = random.Random(0), []
    async with ml.Runtime(threads=THREADS) as runtime:
        net = await runtime.load(arguments.heavy)
        inputs = feed(net)
        duration = min(net.run(inputs).timing.run_us for _ in range(3)) / 1e6
        for _ in range(200):
            task = asyncio.create_task(net.infer(inputs))
            await asyncio.sleep(duration * rng.uniform(0.1, 0.7))
            start = time.perf_counter()
            if task.cancel():
                await asyncio.wait([task])
                delays.append((time.perf_counter() - start) * 1e3)
    report(f"p50 of {len(delays)}", np.median(delays), "ms")
    report("p99", np.percentile(delays, 99), "ms", at_most=2)
    report("longest", max(delays), "ms")


async def requests(arguments):
    """Requests a second of --tiny, four tenants, 32 in flight; the cost of one blocking run."""
    async with ml.Runtime(threads=THREADS) as runtime:
        net, peer = await runtime.load(arguments.tiny), session(arguments.tiny, 1)
        inputs, tenants = feed(net), itertools.cycle("abcd")
        check_answers(net, peer, inputs)

        async def rate_and_lag(call):
            async with Flood(call, 32) as flood:
                await asyncio.sleep(0.05)
                async with loop_lags() as lags:
                    await asyncio.sleep(arguments.seconds / 4)
            return flood.rate, np.percentile(lags, 99)

        calls = (
            lambda: net.infer(inputs, tenant=next(tenants)),
            lambda: asyncio.to_thread(peer.run, None, inputs),
        )
        rounds = [[await rate_and_lag(call) for call in calls] for _ in range(5)]
        (ours, our_lag), (theirs, their_lag) = np.median(rounds, axis=0)
        report("Manylane", ours, "/s")
        report("  the loop's p99 lag", our_lag, "ms", at_most=1)
        report("ONNX Runtime, asyncio.to_thread", theirs, "/s")
        report("  the loop's p99 lag", their_lag, "ms")
        report("ratio", ours / theirs, at_least=3)
        report("Manylane, run", _median_ms(partial(net.run, inputs), 0.3) * 1e3, "us")
        report("ONNX Runtime, run", _median_ms(partial(peer.run, None, inputs), 0.3) * 1e3, "us")


async def lag(arguments):
    """How late the event loop wakes during inference, and while --heavy loads."""
    async with ml.Runtime(threads=THREADS) as runtime:
        nets = {role: await runtime.load(getattr(arguments, role)) for role in ("tiny", "small")}
        (await runtime.load(arguments.heavy)).unload_blocking()  # Its kernels are cached now.
        async with loop_lags() as lags:
            nets["heavy"] = await runtime.load(arguments.heavy)
        report("longest while loading", max(lags), "ms", at_most=20)
        async with loop_lags() as lags:
            await asyncio.sleep(0.5)
        report("p99 when idle", np.percentile(lags, 99), "ms")
        for role, net in nets.items():
            async with Flood(partial(net.infer, feed(net)), 32):
                await asyncio.sleep(0.1)
                async with loop_lags() as lags:
                    await asyncio.sleep(arguments.seconds / 2)
            report(
                f"p99 with 32 {role} requests in flight", np.percentile(lags, 99), "ms", at_most=2
            )


async def scaling(arguments):
    """Two workers against one, and four threads that are pinned to one core against one."""
    for path in filter(None, (arguments.heavy, arguments.encoder)):
        async with ml.Runtime(threads=1) as single, ml.Runtime(threads=2) as double:
            nets = [await runtime.load(path) for runtime in (single, double)]
            calls, ratios = [partial(net.infer, feed(net)) for net in nets], []
            for _ in range(5):  # in turns, so that the machine's noise falls on both
                slow, fast = [await throughput(call, 8, arguments.seconds / 6) for call in calls]
                ratios.append(fast / slow)
        ratio = statistics.median(ratios)
        report(f"{path.name}: throughput of two workers over one", ratio, at_least=1.7)
        one, four = (in_new_process(pinned_ms, path, threads) for threads in (1, 4))
        report(f"{path.name}: time of four pinned threads over one", four / one, at_most=1.3)


def pinned_ms(path, threads):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with ml.Runtime(threads=threads) as runtime:
        net = runtime.load_blocking(path)
        return _median_ms(partial(net.run, feed(net)), 1)


def _median_ms(call, seconds):
    call()
    times, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3
