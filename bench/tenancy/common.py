"""What the scenarios share: inputs, clients, ONNX Runtime, and the printing of figures."""

import asyncio
import contextlib
import json
import mmap
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

THREADS = 2
TOKENS = 128
missed = []


def feed(net, tokens=TOKENS, seed=0):
    """Inputs for one row. Open dimensions after the first are `tokens` long."""
    rng, inputs = np.random.default_rng(seed), {}
    for info in net.inputs:
        shape = [
            dim if isinstance(dim, int) else tokens if axis else 1
            for axis, dim in enumerate(info.shape)
        ]
        values = rng.random(shape) if info.dtype.kind == "f" else np.ones(shape)
        inputs[info.name] = values.astype(info.dtype)
    return inputs


def session(path, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(path, options)


def check_answers(net, peer, inputs):
    """A time counts only for the right answer."""
    for ours, theirs in zip(net.run(inputs).values(), peer.run(None, inputs), strict=True):
        if isinstance(theirs, np.ndarray):
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3 * np.abs(theirs).max())


class Flood:
    """Keeps `in_flight` calls going for as long as its block lasts."""

    def __init__(self, call, in_flight):
        self.call, self.in_flight = call, in_flight
        self.completed, self.stopping = 0, False

    async def __aenter__(self):
        self.start = time.perf_counter()
        self.clients = [asyncio.create_task(self.client()) for _ in range(self.in_flight)]
        return self

    async def __aexit__(self, *error):
        self.stopping = True
        await asyncio.gather(*self.clients)
        self.rate = self.completed / (time.perf_counter() - self.start)

    async def client(self):
        while not self.stopping:
            await self.call()
            self.completed += 1


async def throughput(call, in_flight, seconds):
    async with Flood(call, in_flight) as flood:
        await asyncio.sleep(seconds)
    return flood.rate


@contextlib.asynccontextmanager
async def loop_lags():
    """Gives a list that fills with how late, in ms, the loop wakes from sleeps of 1 ms."""

    async def watch():
        while not done:
            start = time.perf_counter()
            await asyncio.sleep(0.001)
            lags.append((time.perf_counter() - start) * 1e3 - 1)

    lags, done = [], False
    watcher = asyncio.create_task(watch())
    await asyncio.sleep(0)
    try:
        yield lags
    finally:
        done = True
        await watcher


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6


def thread_ids():
    return {task.name for task in Path("/proc/self/task").iterdir()}


def in_new_process(function, *arguments, **environment):
    """Calls a function of this package in a process of its own, and gives its JSON-able result."""
    call = f"{function.__name__}(*json.loads(sys.argv[1]))"
    code = (
        f"import json, sys; from {function.__module__} import {function.__name__}; "
        f"print(json.dumps({call}))"
    )
    process = subprocess.run(
        [sys.executable, "-c", code, json.dumps(arguments, default=str)],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(process.stdout.splitlines()[-1])


def report(label, value, unit="", *, at_most=None, at_least=None):
    verdict = ""
    if at_most is not None or at_least is not None:
        bounds = {"at least": at_least, "at most": at_most}
        wanted = " and ".join(
            f"{key} {bound:g}" for key, bound in bounds.items() if bound is not None
        )
        met = (at_most is None or value <= at_most) and (at_least is None or value >= at_least)
        verdict = f"{'met' if met else 'MISSED'}: {wanted}"
        if not met:
            missed.append(label)
    print(f"  {label:<66}{value:>11,.2f} {unit:<5} {verdict}".rstrip(), flush=True)
