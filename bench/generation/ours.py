"""Manylane as a user has it: `Generator.stream`, awaited from asyncio."""

import asyncio
import time

import manylane as ml
from bench.generation.work import QUESTION, rehearse_and_time
from bench.tenancy.common import resident_megabytes
from manylane.text import Generator

GREEDY = {"temperature": 0, "ignore_eos": True}


def times(folder, threads, works):
    with ml.Runtime(threads=threads) as runtime, asyncio.Runner() as runner:
        generator = runner.run(Generator.load(runtime, folder))

        def seconds(prompts, tokens):
            if tokens:
                return runner.run(_token_seconds(generator, prompts.tolist(), tokens))
            return runner.run(_prompt_seconds(generator, prompts[0].tolist()))

        return rehearse_and_time(seconds, works)


def memory(folder, threads, tokens, cache):
    async def generate():
        async with ml.Runtime(threads=threads, network_cache=cache) as runtime:
            generator = await Generator.load(runtime, folder)
            async for _ in generator.stream(QUESTION, max_tokens=tokens, **GREEDY):
                pass
            return resident_megabytes(), runtime.statistics().weight_bytes / 1e6

    return asyncio.run(generate())


async def _prompt_seconds(generator, prompt):
    start = time.perf_counter()
    async for _ in generator.stream(prompt, max_tokens=1, **GREEDY):
        arrival = time.perf_counter()
    return arrival - start


async def _token_seconds(generator, prompts, tokens):
    """The clock starts at the last stream's first token, and all go on until it stops."""
    begun, arrivals, wanted = set(), [], tokens * len(prompts)

    async def stream(number, prompt):
        async for _ in generator.stream(prompt, **GREEDY):
            begun.add(number)
            if len(begun) == len(prompts):
                arrivals.append(time.perf_counter())
            if len(arrivals) > wanted:
                break

    await asyncio.gather(*(stream(*each) for each in enumerate(prompts)))
    return (arrivals[wanted] - arrivals[0]) / wanted
