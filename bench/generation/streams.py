"""Many streams with state, through cancellations, timeouts and evictions, checked to the bit."""

import asyncio
import itertools
import logging
import random
from collections import Counter

import numpy as np

import manylane as ml
from bench.tenancy.churn import HANG_SECONDS, bits
from bench.tenancy.common import report

FRAMES = 16
SAMPLES, RATE = 576, 16_000
IN_FLIGHT = (1 << 20, 2, 32, 6)
"""For one frame after another. A crowd is disturbed in the queue, and a few in their runs."""
RUN_SECONDS = 2e-4
"""About what a request takes. Disturbances come within so long for each one in flight."""


def streams(arguments):
    """Streams of --vad, with room for a third of their state, give the answers of each alone."""
    logging.getLogger("manylane").setLevel(logging.ERROR)  # every timeout is a warning
    rng, threads = np.random.default_rng(0), max(arguments.threads)
    feeds = [_audio(rng) for _ in range(arguments.streams)]
    counts = asyncio.run(disturb(arguments.vad, feeds, threads))
    report(f"answers, of {len(feeds):,} streams", counts["answers"])
    report("cancellations", counts["cancellations"], at_least=1)
    report("timeouts", counts["timeouts"], at_least=1)
    report("states found evicted between frames", counts["evictions"], at_least=1)
    report("answers that differ", counts["wrong answers"], at_most=0)
    report("last states that differ", counts["wrong states"], at_most=0)


async def disturb(model, feeds, threads):
    """Runs each stream's feeds alone, and then all streams at once. Gives counts of what befell."""
    async with ml.Runtime(threads=threads) as runtime:
        network = await runtime.load(model, state="auto")
        answers, states = zip(*(_alone(network, each) for each in feeds), strict=True)
        usage = runtime.statistics()
    state_bytes = sum(len(value) for state in states for value in state)
    budget = usage.weight_bytes + threads * usage.working_bytes + state_bytes // 3
    async with ml.Runtime(threads=threads, memory_budget=budget) as runtime:
        crowd = Crowd(runtime, await runtime.load(model, state="auto"), len(feeds))
        waves = zip(zip(*feeds, strict=True), zip(*answers, strict=True), strict=True)
        for (frames, expected), in_flight in zip(waves, itertools.cycle(IN_FLIGHT)):
            await crowd.wave(frames, expected, min(in_flight, len(feeds)))
        for handle, state in zip(crowd.handles, states, strict=True):
            crowd.counts["wrong states"] += bits(handle.get_state()) != state
    return crowd.counts


class Crowd:
    def __init__(self, runtime, network, count):
        self.runtime, self.network = runtime, network
        self.handles = [network.create_working_memory() for _ in range(count)]
        self.rng, self.counts = random.Random(0), Counter()

    async def wave(self, frames, expected, in_flight):
        """One frame of each stream, in any order. Each is sent until it is answered."""
        waiting = list(zip(self.handles, frames, expected, strict=True))
        self.rng.shuffle(waiting)

        async def client():
            while waiting:
                handle, frame, answer = waiting.pop()
                while (outputs := await self.send(handle, frame, in_flight * RUN_SECONDS)) is None:
                    pass
                self.counts["answers"] += 1
                self.counts["wrong answers"] += bits(outputs) != answer

        async with asyncio.timeout(HANG_SECONDS):
            await asyncio.gather(*(client() for _ in range(in_flight)))
        # Each state was in memory for its frame, so each that is not has been evicted since.
        each_bytes = sum(value.nbytes for value in self.handles[0].get_state().values())
        resident = self.runtime.statistics().state_bytes // each_bytes
        self.counts["evictions"] += len(self.handles) - resident

    async def send(self, handle, frame, within):
        roll, delay = self.rng.random(), self.rng.uniform(1e-6, within)
        timeout = delay if roll < 0.15 else None
        task = asyncio.create_task(self.network.infer(frame, handle=handle, timeout=timeout))
        if roll > 0.85:
            asyncio.get_running_loop().call_later(delay, task.cancel)
        elif roll > 0.7:  # sooner than any timer
            for _ in range(self.rng.randrange(1, 6)):
                await asyncio.sleep(0)
            task.cancel()
        await asyncio.wait([task])
        if task.cancelled():
            self.counts["cancellations"] += 1
        elif isinstance(task.exception(), ml.DeadlineError):
            self.counts["timeouts"] += 1
        else:
            return task.result()
        return None


def _alone(network, frames):
    with network.create_working_memory() as handle:
        answers = [bits(network.run(frame, handle=handle)) for frame in frames]
        return answers, bits(handle.get_state())


def _audio(rng):
    """A hum in noise, each with a pitch and a loudness of its own."""
    seconds = np.arange(FRAMES * SAMPLES).reshape(FRAMES, 1, SAMPLES) / RATE
    hum = rng.uniform(0, 0.5) * np.sin(2 * np.pi * rng.uniform(80, 400) * seconds)
    frames = rng.normal(hum, rng.uniform(0.01, 0.2)).astype(np.float32)
    return [{"input": frame, "sr": np.array(RATE)} for frame in frames]
