"""An encoder's latency while another tenant generates, at equal weights and priorities."""

import asyncio
import contextlib
import time
from functools import partial

import numpy as np

import manylane as ml
from bench.generation.ours import GREEDY
from bench.generation.work import Work
from bench.tenancy.common import feed, report
from manylane.text import Generator

CHATS = Work(prompt=32, tokens=256, streams=8)
QUERY_TOKENS = 16
GAP_SECONDS = 0.03, 0.05
"""Uneven, so as not to fall in step with the tokens. Queries seldom wait for each other."""
CLOCKS = "from the call", "from when the call was due"
"""The second adds the event loop's lateness, which is up to a millisecond even when it is idle."""


def neighbour(arguments):
    """Another tenant's --encoder queries, 25 a second, alone and beside eight streams."""
    for threads in arguments.threads:
        alone, beside, rates = zip(*asyncio.run(_rounds(arguments, threads)), strict=True)
        report(f"threads={threads}: tokens a second beside the queries", np.median(rates))
        for index, clock in enumerate(CLOCKS):
            print(f"  threads={threads}, {clock}")
            p99s = []
            for name, rounds in {"alone": alone, "beside the streams": beside}.items():
                each_round = np.percentile(np.array(rounds)[..., index], [50, 99], axis=1)
                p50, p99 = np.median(each_round, axis=1)
                report(f"  {name}: p50", p50, "ms")
                report(f"  {name}: p99", p99, "ms")
                p99s.append(p99)
            report("  p99 beside over p99 alone", p99s[1] / p99s[0], at_most=2)


async def _rounds(arguments, threads):
    rng, rounds = np.random.default_rng(0), []
    async with ml.Runtime(threads=threads) as runtime:
        generator = await Generator.load(runtime, arguments.folder, tenant="chat")
        encoder = await runtime.load(arguments.encoder, tenant="search")
        query = partial(encoder.infer, feed(encoder, QUERY_TOKENS), tenant="search")
        for _ in range(5):
            await query()
        for _ in range(arguments.rounds):
            arrivals = np.cumsum(rng.uniform(*GAP_SECONDS, arguments.queries))
            alone = await _latencies(query, arrivals)
            async with _chatting(generator, rng) as tokens:
                start, before = time.perf_counter(), sum(tokens)
                beside = await _latencies(query, arrivals)
                rate = (sum(tokens) - before) / (time.perf_counter() - start)
            rounds.append((alone, beside, rate))
    return rounds


async def _latencies(call, arrivals):
    """In ms, by each of `CLOCKS`. A slow answer delays no query."""

    async def timed(due):
        called = time.perf_counter()
        await call()
        end = time.perf_counter()
        return (end - called) * 1e3, (end - due) * 1e3

    tasks = []
    for due in time.perf_counter() + arrivals:
        await asyncio.sleep(due - time.perf_counter())
        tasks.append(asyncio.create_task(timed(due)))
    return await asyncio.gather(*tasks)


@contextlib.asynccontextmanager
async def _chatting(generator, rng):
    """Gives each stream's count of tokens, once all have begun. One that ends begins anew."""

    async def chat(number):
        while not done:
            prompt = CHATS.prompts(rng)[number].tolist()
            async for _ in generator.stream(prompt, max_tokens=CHATS.tokens, **GREEDY):
                tokens[number] += 1
                if done:
                    break

    tokens, done = [0] * CHATS.streams, False
    async with asyncio.TaskGroup() as group:
        for number in range(CHATS.streams):
            group.create_task(chat(number))
        while not all(tokens):
            await asyncio.sleep(0.01)
        yield tokens
        done = True
