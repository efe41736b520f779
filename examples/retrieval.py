"""A small retrieval service: two tenants, each of which indexes at low priority while it is asked.

    pip install ".[text]"    # in a clone
    python examples/retrieval.py [--encoder FOLDER] [--reranker FOLDER]
    manylane report retrieval.jsonl

The documents are paragraphs of Python's own help. It downloads MiniLM, unless given an encoder.
"""

import argparse
import asyncio
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import structlog

import manylane as ml
from manylane.text import Embedder, Reranker

LIBRARIES = {
    "statements": (
        ("try", "with", "import", "for"),
        ("How do I catch an error?", "Leaving a loop early"),
    ),
    "strings": (("string-methods", "formatstrings"), ("Make it upper case", "Padding a number")),
}
CANDIDATES = 8


class Index:
    """One tenant's documents. Those that have been added can be found while more are."""

    def __init__(self, tenant: str, embedder: Embedder, reranker: Reranker | None) -> None:
        self._tenant, self._embedder, self._reranker = tenant, embedder, reranker
        self._documents, self._vectors = list[str](), list[np.ndarray]()

    async def add(self, documents: list[str]) -> None:
        vectors = await self._embedder.embed(
            documents, tenant=self._tenant, priority=ml.Priority.LOW
        )
        self._documents += documents
        self._vectors.append(vectors)

    async def search(self, query: str) -> str:
        urgent = {"tenant": self._tenant, "priority": ml.Priority.HIGH, "timeout": 30}
        (vector,) = await self._embedder.embed([query], **urgent)
        nearest = np.argsort(-np.concatenate(self._vectors) @ vector)[:CANDIDATES]
        found = [self._documents[at] for at in nearest]
        if self._reranker is None:
            return found[0]
        return found[(await self._reranker.score(query, found, **urgent)).argmax()]


def paragraphs(names: tuple[str, ...]) -> list[str]:
    found = [" ".join(part.split()) for name in names for part in topics[name].split("\n\n")]
    return [text for text in found if len(text) > 60]


async def serve(tenant: str, index: Index) -> None:
    names, queries = LIBRARIES[tenant]
    documents = paragraphs(names)
    await index.add(documents[::2])
    indexing = asyncio.create_task(index.add(documents[1::2]))
    for query in queries:
        start, answer = time.perf_counter(), await index.search(query)
        print(f"{tenant}, {1e3 * (time.perf_counter() - start):.0f} ms: {query}\n  {answer[:90]}")
    await indexing


async def main(encoder: str, cross_encoder: str | None) -> None:
    with Path("retrieval.jsonl").open("w", encoding="utf-8") as file:
        log = structlog.wrap_logger(
            structlog.WriteLogger(file), [structlog.processors.JSONRenderer()]
        )
        async with ml.Runtime(logger=log) as runtime:
            embedder, reranker = await Embedder.load(runtime, encoder, profiling=True), None
            if cross_encoder:
                reranker = await Reranker.load(runtime, cross_encoder, profiling=True)
            await asyncio.gather(*(serve(x, Index(x, embedder, reranker)) for x in LIBRARIES))
    print("To see who delayed whom: manylane report retrieval.jsonl")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--encoder", default="hf://Xenova/all-MiniLM-L6-v2")
    parser.add_argument("--reranker", help="a cross-encoder, to choose among the nearest")
    arguments = parser.parse_args()
    asyncio.run(main(arguments.encoder, arguments.reranker))
