"""`manylane demo`: semantic search for two tenants at once."""

from __future__ import annotations

import asyncio
import importlib.util
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

import manylane as ml
from manylane.cli import options, terminal
from manylane.cli.sink import Sink, open_sink
from manylane.profiling.report import tables
from manylane.profiling.report.totals import Row, layer_rows
from manylane.profiling.text import Table, duration
from manylane.sources.hub import download

if TYPE_CHECKING:
    from manylane.text import Embedder

MODEL = "hf://Xenova/all-MiniLM-L6-v2"


class Library(NamedTuple):
    documents: Sequence[str]
    queries: Sequence[str]


TENANTS = {
    "helpdesk": Library(
        documents=(
            "Reset your password from the sign-in page.",
            "Refunds reach your card within five days.",
            "Track a parcel with its shipping number.",
            "Turn on dark mode in the display settings.",
            "Invite colleagues from the team page.",
            "Export your data as a spreadsheet.",
        ),
        queries=("I can't log in", "When do I get my money back?", "Where is my delivery?"),
    ),
    "kitchen": Library(
        documents=(
            "Knead the dough and let it rise overnight.",
            "A spoon of yogurt cools a fiery curry.",
            "Hone knives on a whetstone every month.",
            "Steep green tea for just two minutes.",
            "Rinse rice until the water runs clear.",
            "Store basil in a glass, like flowers.",
        ),
        queries=("How do I bake bread?", "My dinner is too spicy", "The blade has gone dull"),
    ),
}


def demo(
    threads: options.Threads = None, log: options.Log = None, as_json: options.Json = False
) -> None:
    """Download MiniLM and search with it, for two tenants at once."""
    _download()
    with open_sink(log) as sink:
        result = asyncio.run(_serve_tenants(threads, sink))
    if as_json:
        terminal.show_json(result)
        return
    rows = [
        (row["tenant"], row["query"], row["answer"], duration(row["latency_us"]))
        for row in result["answers"]
    ]
    note = "All queries were sent at once, and each latency includes its wait."
    columns = ("Tenant", "Query", "Best match", ">Latency")
    terminal.show_table(Table("Answers", columns, rows, note))
    for tenant, layers in result["layers"].items():
        terminal.show_table(tables.layers(f"Slowest layers for {tenant}", layers, 3))
    if log is None:
        terminal.show()
        terminal.show("For a timeline and charts:")
        terminal.show("  manylane demo --log demo.jsonl")
        terminal.show("  manylane report demo.jsonl --html demo.html")


def _download() -> None:
    """Now, so that its progress bar has the terminal to itself."""
    if not all(map(importlib.util.find_spec, ("huggingface_hub", "tokenizers"))):
        advice = "in a clone of Manylane, run pip install '.[hub]'"
        raise ml.UsageError(f"the demo needs the extra `hub`: {advice}")
    download(f"{MODEL}/onnx/model.onnx")


async def _serve_tenants(threads: int | None, sink: Sink) -> Row:
    from manylane.text import Embedder

    async with ml.Runtime(threads=threads, logger=sink) as runtime:
        with terminal.working_on("Loading MiniLM (the first load on a machine compiles kernels)"):
            embedders = {
                name: await Embedder.load(
                    runtime, MODEL, name="minilm", tenant=name, profiling=True
                )
                for name in TENANTS
            }
        searches = [Search(*pair) for pair in embedders.items()]
        await asyncio.gather(*(search.index() for search in searches))
        answers = await asyncio.gather(
            *(search.answer(query) for search in searches for query in search.library.queries)
        )
    layers = {
        tenant: layer_rows(embedder.network.profiler.summary(), None, 1)
        for tenant, embedder in embedders.items()
    }
    return {"answers": answers, "layers": layers}


class Search:
    """One tenant's documents, searched by meaning."""

    def __init__(self, tenant: str, embedder: Embedder) -> None:
        self.library = TENANTS[tenant]
        self._tenant = tenant
        self._embedder = embedder
        self._vectors = np.empty(0)

    async def index(self) -> None:
        documents = self.library.documents
        self._vectors = await self._embedder.embed(documents, priority=ml.Priority.LOW)

    async def answer(self, query: str) -> Row:
        start = time.perf_counter()
        (vector,) = await self._embedder.embed([query], priority=ml.Priority.HIGH)
        scores = self._vectors @ vector
        return {
            "tenant": self._tenant,
            "query": query,
            "answer": self.library.documents[int(scores.argmax())],
            "similarity": float(scores.max()),
            "latency_us": (time.perf_counter() - start) * 1e6,
        }
