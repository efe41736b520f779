"""Embedding and reranking real texts of unequal length, which are paragraphs of Python's help.

    python -m bench.text --reranker FOLDER --peers OTHER/bin/python [PART ...]

The other environment has fastembed and sentence-transformers. The encoder is MiniLM. It exits
with 1 if a target is missed.
"""

import argparse
import asyncio
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import tokenizers
import uvloop
from huggingface_hub import snapshot_download

import manylane as ml
from bench import peers
from bench.serving import Connection, closed_loop, verdict
from manylane.text import Embedder, Reranker
from tests.serving.helpers import serving

ORIGINAL, EXPORTED = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
QUERY = "How do I catch an exception and raise another?"
ODD = [
    "",
    " ",
    "猫が好きです。",
    "Привет, как дела?",
    "مرحبا بالعالم 🙂",
    "Ünï\tcode\r\n",
    "word " * 9000,
]


def paragraphs(count, shortest=40):
    found = {" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")}
    chosen = sorted(text for text in found if len(text) >= shortest)
    random.Random(0).shuffle(chosen)
    return [chosen[at % len(chosen)] for at in range(count)]


def ask(process, name, *arguments, **options):
    print(json.dumps([name, arguments, options]), file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def timed(call, *arguments):
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


class Plain:
    """ONNX Runtime as a careful user would call it: sorted by length, and padded within a batch."""

    def __init__(self, folder, file, threads):
        self.run = peers.onnxruntime(folder / file, threads)
        self.tokenizer = tokenizers.Tokenizer.from_file(folder / "tokenizer.json").compile()

    def __call__(self, query, texts, size):
        encode = partial(self.tokenizer.encode, padding=None, truncation=tokenizers.Truncation(512))
        rows = [encode((query, text) if query else text) for text in texts]
        order, results = np.argsort([*map(len, rows)]), [None] * len(rows)
        for start in range(0, len(rows), size):
            batch = order[start : start + size]
            ids, mask, kinds = np.zeros((3, len(batch), len(rows[batch[-1]])), np.int64)
            for at, row in enumerate(rows[index] for index in batch):
                count = len(row)
                ids[at, :count], mask[at, :count], kinds[at, :count] = row.ids, 1, row.type_ids
            y = self.run({"input_ids": ids, "attention_mask": mask, "token_type_ids": kinds})[0]
            for index, each in zip(batch, y, strict=True):
                results[index] = each[0] if query else each[: len(rows[index])].mean(0)
        return np.array(results)


async def accuracy(runtime, arguments):
    texts, met = [*ODD, *paragraphs(40), " ".join(paragraphs(30))], []
    for mode in ("mean", "cls"):
        with tempfile.TemporaryDirectory() as folder:
            theirs = ask(arguments.other, "sentence_transformers", ORIGINAL, mode, texts, folder)
            shutil.copy(arguments.encoder / "onnx/model.onnx", folder)
            ours = await (await Embedder.load(runtime, folder)).embed(texts)
        least = (ours * theirs).sum(1).min()
        met.append(
            verdict(f"{mode}: the least cosine is {least:.7f} (target: 0.9999)", least >= 0.9999)
        )
    ours = await (await Reranker.load(runtime, arguments.reranker)).score(QUERY, texts)
    gap = np.abs(ours - Plain(arguments.reranker, "model.onnx", 1)(QUERY, texts, 1)).max()
    return verdict(f"scores differ by {gap:.1e} (target: 2e-3)", gap <= 2e-3) and all(met)


def race(name, engines, rounds):
    """Engines take turns, and each peer counts in the best of its settings."""
    for engine in engines.values():
        engine(True)
    table = []
    for _ in range(rounds):
        table.append([time.sleep(0.1) or engine(False) for engine in engines.values()])
    table, met = np.array(table), []
    seconds = dict(zip(engines, np.median(table, 0), strict=True))
    ratios = dict(zip(engines, np.median(table[:, :1] / table, 0), strict=True))
    print(name, "  ".join(f"{each} {value:.2f} s" for each, value in seconds.items()))
    for peer in ("onnxruntime", "fastembed"):
        ratio = max(value for each, value in ratios.items() if each.startswith(peer))
        met.append(verdict(f"{name} over {peer}: {ratio:.2f} (target: 0.75)", ratio <= 0.75))
    return all(met)


def engines_for(ours, folder, file, query, texts, arguments):
    plain, threads = Plain(folder, file, arguments.threads), arguments.threads
    fastembed = partial(ask, arguments.other, "fastembed", str(folder), threads, query)
    calls = {
        "manylane": partial(timed, ours),
        **{f"onnxruntime/{n}": partial(timed, partial(plain, query, size=n)) for n in (1, 8)},
        "fastembed/1": partial(fastembed, batch_size=1),
        **({"fastembed": fastembed} if query else {}),  # Its own batches of 256 take minutes.
    }
    return {name: lambda warms, f=f: f(texts[:8] if warms else texts) for name, f in calls.items()}


async def reranking(runtime, arguments):
    score = partial((await Reranker.load(runtime, arguments.reranker)).score_blocking, QUERY)
    engines = engines_for(
        score, arguments.reranker, "model.onnx", QUERY, paragraphs(32, 200), arguments
    )
    return race("32 passages", engines, 3 * arguments.rounds)


async def embedding(runtime, arguments):
    embed = (await Embedder.load(runtime, arguments.encoder)).embed_blocking
    engines = engines_for(
        embed, arguments.encoder, "onnx/model.onnx", None, paragraphs(1000), arguments
    )
    return race("1,000 texts", engines, arguments.rounds)


async def neighbour(runtime, arguments):
    async def latencies():
        times = []
        for _ in range(50):
            await asyncio.sleep(0.015)
            start = time.perf_counter()
            await embedder.embed([QUERY], tenant="search")
            times.append(1e3 * (time.perf_counter() - start))
        return times

    embedder, alone, beside = await Embedder.load(runtime, arguments.encoder), [], []
    texts = paragraphs(10_000)
    await embedder.embed([QUERY])
    for _ in range(3 * arguments.rounds):
        alone += await latencies()
        indexing = asyncio.create_task(embedder.embed(texts, tenant="indexer"))
        beside += await latencies()
        assert not indexing.done()
        indexing.cancel()
    figures = np.percentile([alone, beside], [50, 99], axis=1)
    print(f"a query alone and beside: p50 {figures[0].round(1)}, p99 {figures[1].round(1)} ms")
    ratio = figures[1, 1] / figures[1, 0]
    return verdict(f"p99 beside over alone: {ratio:.2f} (target: 2)", ratio <= 2)


async def http(runtime, arguments):
    def request_for(texts):
        body = json.dumps({"model": "minilm", "input": texts, "encoding_format": "base64"})
        return f"POST /v1/embeddings HTTP/1.1\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()

    async def post(link, request):
        assert await link.ask(request) == 200

    embedder, met = await Embedder.load(runtime, arguments.encoder), []
    with tempfile.TemporaryDirectory() as name:
        shutil.copytree(arguments.encoder, Path(name, "models", "minilm"))
        with serving(Path(name, "models"), Path(name), f"--threads={arguments.threads}") as server:
            for size in (1, 16):
                lists = np.array(paragraphs(8 * size)).reshape(8, size).tolist()
                library = [partial(embedder.embed, texts) for texts in lists]
                links = [await Connection.open(server.address) for _ in lists]
                served = [*map(partial(partial, post), links, map(request_for, lists))]
                await served[0]()
                ratio = statistics.median([
                    await closed_loop(served, 0.7) / await closed_loop(library, 0.7)
                    for _ in range(3 * arguments.rounds)
                ])  # fmt: skip
                line = f"8 clients with {size} texts each, over the library: {ratio:.2f}"
                met.append(verdict(f"{line} (target: 0.9)", ratio >= 0.9))
    return all(met)


PARTS = {part.__name__: part for part in (accuracy, reranking, embedding, neighbour, http)}


async def measure(arguments):
    met = []
    for name in arguments.parts or PARTS:
        async with ml.Runtime(threads=arguments.threads) as runtime:
            met.append(await PARTS[name](runtime, arguments))
    return all(met)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--reranker", type=Path, required=True)
    parser.add_argument("--peers", type=Path, required=True)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    arguments.encoder = Path(snapshot_download(EXPORTED, allow_patterns=["*.json", "*/model.onnx"]))
    command = [arguments.peers, Path(__file__).with_name("peers.py")]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as other:
        arguments.other = other
        met = uvloop.run(measure(arguments))
    sys.exit(not met)


if __name__ == "__main__":
    main()
