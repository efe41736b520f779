"""The time and memory of loads and cold starts."""

import asyncio
import tempfile
import time

import manylane as ml
from bench.tenancy.common import (
    THREADS,
    feed,
    in_new_process,
    loop_lags,
    report,
    resident_megabytes,
    thread_ids,
)


async def loads(arguments):
    """1,000 loads of --small, each run once; idleness; the memory of --heavy after unloading."""
    figures = in_new_process(many_loads, arguments.small, arguments.heavy)
    report("1,000 loads and runs", figures["seconds"], "s", at_most=15)
    report("memory added", figures["megabytes"], "MB", at_most=150)
    report("threads added", figures["threads"], at_most=0)
    report("CPU time in an idle second", figures["idle_ms"], "ms", at_most=1)
    report("memory of the large model, loaded and run", figures["heavy_megabytes"], "MB")
    report("share of it that unloading gives back", figures["returned"], "%", at_least=90)


def many_loads(small, heavy):
    with ml.Runtime(threads=THREADS) as runtime:
        first = runtime.load_blocking(small)  # Imports and kernels are paid once per process.
        first.run(inputs := feed(first))
        first.unload_blocking()
        start, memory, threads = time.perf_counter(), resident_megabytes(), thread_ids()
        for _ in range(1000):
            runtime.load_blocking(small).run(inputs)
        figures = {
            "seconds": time.perf_counter() - start,
            "megabytes": resident_megabytes() - memory,
            "threads": len(thread_ids() - threads),
        }
        time.sleep(0.3)
        cpu = time.process_time()
        time.sleep(1)
        figures["idle_ms"] = (time.process_time() - cpu) * 1e3
        before = resident_megabytes()
        net = runtime.load_blocking(heavy)
        net.run(feed(net))
        loaded = resident_megabytes()
        net.unload_blocking()
        returned = 100 * (loaded - resident_megabytes()) / (loaded - before)
        return figures | {"heavy_megabytes": loaded - before, "returned": returned}


async def start(arguments):
    """A new process's first result, and --heavy's load with a warm and an empty kernel cache."""
    for path in (arguments.small, arguments.heavy):
        in_new_process(first_result, path)  # Fills the cache.
    begun = time.time()
    ended = in_new_process(first_result, arguments.small)["result_at"]
    report("from starting Python to a small model's result", ended - begun, "s", at_most=2)
    warm = in_new_process(first_result, arguments.heavy)
    report(
        "large model: a process's first load, imports included", warm["seconds"], "s", at_most=1.5
    )
    report("  longest stall of the event loop", warm["stall_ms"], "ms", at_most=20)
    with tempfile.TemporaryDirectory() as folder:
        cold = in_new_process(first_result, arguments.heavy, MANYLANE_CACHE=folder)
    report("the same with an empty kernel cache", cold["seconds"], "s", at_most=30)
    report("  longest stall of the event loop", cold["stall_ms"], "ms")


def first_result(path):
    async def main():
        async with ml.Runtime(threads=THREADS) as runtime:
            async with loop_lags() as lags:
                begun = time.perf_counter()
                net = await runtime.load(path)
                seconds = time.perf_counter() - begun
            await net.infer(feed(net))
            return {"seconds": seconds, "stall_ms": max(lags), "result_at": time.time()}

    return asyncio.run(main())
