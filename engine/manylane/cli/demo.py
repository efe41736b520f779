"""`manylane demo`: semantic search for two tenants at once."""

from __future__ import annotations

import asyncio
import importlib.util
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

import manylane as ml
from manylane.cli import options, terminal
from manylane.cli.sink import Sink, open_sink
from manylane.graph import Array
from manylane.profiling.report import tables
from manylane.profiling.report.totals import Row, layer_rows
from manylane.profiling.text import Table, duration

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MODEL = f"hf://{REPOSITORY}/onnx/model.onnx"

Tokenize = Callable[[str], Mapping[str, Array]]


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
    tokenize = _tokenizer()
    with open_sink(log) as sink:
        result = asyncio.run(_serve_tenants(tokenize, threads, sink))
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


def _tokenizer() -> Tokenize:
    if not all(map(importlib.util.find_spec, ("huggingface_hub", "tokenizers"))):
        advice = "in a clone of Manylane, run pip install '.[hub]'"
        raise ml.UsageError(f"the demo needs the extra `hub`: {advice}")
    from tokenizers import Tokenizer

    from manylane.sources.files import read_file
    from manylane.sources.hub import download

    download(MODEL)  # Now, so that its progress bar has the terminal to itself.
    file, _ = download(f"hf://{REPOSITORY}/tokenizer.json")
    tokenizer = Tokenizer.from_str(read_file(file).decode()).compile()

    def tokenize(text: str) -> Mapping[str, Array]:
        ids = np.array([tokenizer.encode(text, padding=None).ids], np.int64)
        masks = {"attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return {"input_ids": ids, **masks}

    return tokenize


async def _serve_tenants(tokenize: Tokenize, threads: int | None, sink: Sink) -> Row:
    async with ml.Runtime(threads=threads, logger=sink) as runtime:
        with terminal.working_on("Loading MiniLM (the first load on a machine compiles kernels)"):
            networks = [
                await runtime.load(MODEL, name="minilm", tenant=tenant, profiling=True)
                for tenant in TENANTS
            ]
        searches = [Search(*pair, tokenize) for pair in zip(TENANTS, networks, strict=True)]
        await asyncio.gather(*(search.index() for search in searches))
        answers = await asyncio.gather(
            *(search.answer(query) for search in searches for query in search.library.queries)
        )
    layers = {
        tenant: layer_rows(network.profiler.summary(), None, 1)
        for tenant, network in zip(TENANTS, networks, strict=True)
    }
    return {"answers": answers, "layers": layers}


class Search:
    """One tenant's documents, searched by meaning."""

    def __init__(self, tenant: str, network: ml.Network, tokenize: Tokenize) -> None:
        self.library = TENANTS[tenant]
        self._tenant = tenant
        self._network = network
        self._tokenize = tokenize
        self._vectors = np.empty(0)

    async def index(self) -> None:
        pending = (self._embed(text, ml.Priority.LOW) for text in self.library.documents)
        self._vectors = np.stack(await asyncio.gather(*pending))

    async def answer(self, query: str) -> Row:
        start = time.perf_counter()
        scores = self._vectors @ await self._embed(query, ml.Priority.HIGH)
        return {
            "tenant": self._tenant,
            "query": query,
            "answer": self.library.documents[int(scores.argmax())],
            "similarity": float(scores.max()),
            "latency_us": (time.perf_counter() - start) * 1e6,
        }

    async def _embed(self, text: str, priority: ml.Priority) -> Array:
        outputs = await self._network.infer(self._tokenize(text), priority=priority)
        vector = outputs["last_hidden_state"][0].mean(axis=0)
        return vector / np.linalg.norm(vector)
