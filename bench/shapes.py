"""What new shapes cost: an encoder at unseen lengths, and a decoder whose cache grows.

    python -m bench.shapes --encoder minilm.onnx --decoder smollm2/model.onnx --small mnist.onnx

The decoder is an export by optimum, and its key-value cache is passed by hand, so that each token
has new shapes. `--small` is another tenant's model, whose latency is taken beside that decoder.
"""

from __future__ import annotations

import argparse
import asyncio
import itertools
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import manylane as ml
from bench import models, peers
from bench.peers import Engine, Feed

LENGTHS = (4, 5, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256)
PROMPT = 16
TURN = 8
"""Tokens that one engine generates before the other has its turn."""


def seconds(engine: Engine, feed: Feed) -> float:
    start = time.perf_counter()
    engine(feed)
    return time.perf_counter() - start


def new_lengths(file: Path, rounds: int) -> None:
    """Each round is a new runtime, which meets each length for the first time and then again."""
    times: dict[int, list[tuple[float, float]]] = {length: [] for length in LENGTHS}
    for _ in range(rounds):
        with ml.Runtime(threads=1) as runtime:
            network = runtime.load_blocking(file)
            for length in (LENGTHS[-1] + 1, 3, *LENGTHS):
                feed = models.Case(file.name, file, length=length).inputs(network)
                first, again = (seconds(network.run, feed) for _ in range(2))
                times.get(length, []).append((first, again))
    for length, pairs in times.items():
        new, seen = (1e3 * statistics.median(each) for each in zip(*pairs, strict=True))
        ratio = statistics.median(first / again for first, again in pairs)
        print(f"{length:4} tokens: new {new:.3f} ms, seen {seen:.3f} ms, ratio {ratio:.3f}")


def first_feed(network: ml.Network) -> dict[str, Any]:
    pasts = {
        info.name: np.zeros((1, info.shape[1], 0, info.shape[3]), info.dtype)
        for info in network.inputs
        if info.name.startswith("past")
    }
    return with_tokens(np.arange(100, 100 + PROMPT)[None], pasts)


def with_tokens(ids: np.ndarray, pasts: dict[str, Any]) -> dict[str, Any]:
    start = next(iter(pasts.values())).shape[2]
    positions = np.arange(start, start + ids.shape[1])[None]
    mask = np.ones((1, start + ids.shape[1]), np.int64)
    return {"input_ids": ids, "attention_mask": mask, "position_ids": positions, **pasts}


def next_feed(feed: Feed, outputs: list[Any]) -> dict[str, Any]:
    logits, *presents = outputs
    names = [name for name in feed if name.startswith("past")]
    return with_tokens(logits[:, -1:].argmax(-1), dict(zip(names, presents, strict=True)))


def generate(engine: Engine, feed: Feed) -> Iterator[tuple[int, float]]:
    """Each greedy token after the prompt's, and the seconds that it took."""
    feed = next_feed(feed, engine(feed))
    while True:
        start = time.perf_counter()
        feed = next_feed(feed, engine(feed))
        yield feed["input_ids"].item(), time.perf_counter() - start


def growing_cache(file: Path, tokens: int) -> None:
    with ml.Runtime(threads=1) as runtime:
        network = runtime.load_blocking(file)
        engines = [lambda feed: [*network.run(feed).values()], peers.onnxruntime(file, 1)]
        streams = [generate(engine, first_feed(network)) for engine in engines]
        made: list[list[tuple[int, float]]] = [[], []]
        for _ in range(tokens // TURN):
            for stream, results in zip(streams, made, strict=True):
                results += itertools.islice(stream, TURN)
    (ids, ours), (expected, theirs) = (zip(*each, strict=True) for each in made)
    if ids != expected:
        raise SystemExit(f"the tokens differ: {ids} and {expected}")
    mean, peer = 1e3 * statistics.mean(ours), 1e3 * statistics.mean(theirs)
    print(f"{len(ids)} equal tokens: {mean:.1f} ms, ONNX Runtime {peer:.1f}, {mean / peer:.2f}")


async def neighbour(decoder_file: Path, small_file: Path, threads: int, rounds: int) -> None:
    async with ml.Runtime(threads=threads) as runtime:
        decoder = await runtime.load(decoder_file, tenant="chat")
        small = await runtime.load(small_file, tenant="small")
        query = models.Case(small_file.name, small_file).inputs(small)
        feed = first_feed(decoder)
        start = next_feed(feed, [*(await decoder.infer(feed)).values()])

        async def chat(grows: bool) -> None:
            feed = start
            for _ in range(48):
                following = next_feed(feed, [*(await decoder.infer(feed)).values()])
                feed = following if grows else feed

        latencies: dict[bool, list[float]] = {True: [], False: []}
        for _, grows in itertools.product(range(rounds), latencies):
            task = asyncio.create_task(chat(grows))
            while not task.done():
                began = time.perf_counter()
                await small.infer(query)
                latencies[grows].append(time.perf_counter() - began)
                await asyncio.sleep(0.002)
            await task
    new, fixed = (1e3 * np.percentile(each, 99) for each in latencies.values())
    print(
        f"threads={threads}: a small tenant's p99 is {new:.2f} ms beside new shapes, "
        f"{fixed:.2f} beside a fixed one, {new / fixed:.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    for name in ("encoder", "decoder", "small"):
        parser.add_argument(f"--{name}", type=Path)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--tokens", type=int, default=128)
    arguments = parser.parse_args()
    if arguments.encoder:
        new_lengths(arguments.encoder, arguments.rounds)
    if arguments.decoder:
        growing_cache(arguments.decoder, arguments.tokens)
    for threads in (1, 2) if arguments.decoder and arguments.small else ():
        asyncio.run(neighbour(arguments.decoder, arguments.small, threads, arguments.rounds))


if __name__ == "__main__":
    main()
