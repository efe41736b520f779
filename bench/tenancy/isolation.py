"""A small model's latency while a large one floods the cores."""

import asyncio
import contextlib
import os
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import manylane as ml
from bench.tenancy.common import THREADS, Flood, check_answers, feed, report, session, throughput

REQUESTS_PER_SECOND = 200
IN_FLIGHT = 8
ROUNDS = 5
TUNED = "ONNX Runtime, an executor per model, the heavy one niced"


async def isolation(arguments):
    """200 small requests a second beside a flood of --heavy, here and in ONNX Runtime."""
    seconds, latencies, kept = arguments.seconds, defaultdict(list), defaultdict(list)
    async with ml.Runtime(threads=THREADS) as runtime:
        heavy, small = await runtime.load(arguments.heavy), await runtime.load(arguments.small)
        big_input, small_input = feed(heavy), feed(small)
        flood, request = partial(heavy.infer, big_input), partial(small.infer, small_input)
        by_tenant = flood, partial(request, tenant="light")
        by_priority = (
            partial(flood, priority=ml.Priority.LOW),
            partial(request, priority=ml.Priority.HIGH),
        )

        # Each run has one thread, since two runs at once already fill the cores.
        heavy_peer, small_peer = session(arguments.heavy, 1), session(arguments.small, 1)
        check_answers(heavy, heavy_peer, big_input)
        check_answers(small, small_peer, small_input)
        run_heavy = partial(heavy_peer.run, None, big_input)
        run_small = partial(small_peer.run, None, small_input)
        execute = asyncio.get_running_loop().run_in_executor
        niced = ThreadPoolExecutor(THREADS, initializer=_lower_own_priority)
        own = ThreadPoolExecutor(1)
        cases = {
            "Manylane, two tenants": by_tenant,
            "Manylane, HIGH against LOW": by_priority,
            TUNED: (partial(execute, niced, run_heavy), partial(execute, own, run_small)),
            "ONNX Runtime, asyncio.to_thread": (
                partial(asyncio.to_thread, session(arguments.heavy, THREADS).run, None, big_input),
                partial(
                    asyncio.to_thread, session(arguments.small, THREADS).run, None, small_input
                ),
            ),
        }
        with niced, own:
            report("Manylane, no flood: p50", np.median(await _paced(request, 1)), "ms")
            for _ in range(ROUNDS):  # in turns, so that the machine's noise falls on all
                for name, (heavy_call, small_call) in cases.items():
                    alone = await throughput(heavy_call, IN_FLIGHT, seconds / 2)
                    values, rate = await _contend(heavy_call, small_call, seconds)
                    latencies[name].append(values)
                    kept[name].append(100 * rate / alone)
            for name, rounds in latencies.items():
                ours = name.startswith("Manylane")
                _report(
                    name, rounds, at_most=_median_of(latencies[TUNED], 99) / 2 if ours else None
                )
                label, least = "  throughput that the flood keeps", 90 if ours else None
                report(label, np.median(kept[name]), "%", at_least=least)
            with _busy_python_thread():
                for name in ("Manylane, two tenants", TUNED):
                    rounds = [(await _contend(*cases[name], seconds / 3))[0] for _ in range(ROUNDS)]
                    _report(f"{name}; beside a busy Python thread", rounds)
    if arguments.plot:
        _plot(latencies, arguments.plot)


def _lower_own_priority():
    os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)


async def _contend(heavy_call, small_call, seconds):
    async with Flood(heavy_call, IN_FLIGHT) as flood:
        latencies = await _paced(small_call, seconds)
    return latencies, flood.rate


async def _paced(call, seconds):
    """Latencies in ms, from each call until its await returns. A slow answer delays no request."""

    async def timed():
        start = time.perf_counter()
        await call()
        return (time.perf_counter() - start) * 1e3

    start, tasks = time.perf_counter(), []
    for number in range(1, round(seconds * REQUESTS_PER_SECOND) + 1):
        await asyncio.sleep(start + number / REQUESTS_PER_SECOND - time.perf_counter())
        tasks.append(asyncio.create_task(timed()))
    return await asyncio.gather(*tasks)


@contextlib.contextmanager
def _busy_python_thread():
    def spin():
        while not done:
            pass

    done = False
    thread = threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        done = True
        thread.join()


def _median_of(rounds, percentile):
    return np.median(np.percentile(rounds, percentile, axis=1))


def _report(name, rounds, at_most=None):
    print(f"  {name}")
    report("  p50", _median_of(rounds, 50), "ms")
    report("  p99", _median_of(rounds, 99), "ms", at_most=at_most)


def _plot(latencies, file):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.4), layout="constrained")
    axes = figure.subplots()
    for name, rounds in latencies.items():
        label, values = f"{name}: p99 {_median_of(rounds, 99):,.2f} ms", np.ravel(rounds)
        axes.plot(sorted(values), np.linspace(0, 100, len(values)), label=label, linewidth=2)
    axes.set(
        title="A small model's latency while a large one floods both cores",
        xscale="log",
        xlabel="latency (ms)",
        ylabel="requests answered (%)",
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", frameon=False)
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=110)
    print(f"  wrote {file}")
