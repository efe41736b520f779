"""The work of `manylane run`: load the models, time them together, save and compare outputs."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import manylane as ml
from manylane.cli import comparison, tensors, terminal
from manylane.cli.sink import Sink
from manylane.graph import Array
from manylane.profiling.report.histogram import Histogram
from manylane.profiling.report.totals import Row, layer_rows
from manylane.profiling.text import printable


@dataclass(frozen=True)
class Settings:
    inputs: Mapping[str, Array]
    shapes: Mapping[str, tuple[int, ...]]
    seed: int
    iterations: int
    concurrency: int
    threads: int | None
    network_cache: Path | None
    backends: Sequence[str]
    precision: str
    signature: str | None
    profile: bool
    network_details: bool
    output: Path | None
    saved_outputs: Path | None
    other_backends: Sequence[str] | None
    tolerance: float


async def run_models(models: Sequence[str], settings: Settings, sink: Sink) -> list[Row]:
    for path in (settings.output, settings.saved_outputs):
        if path is not None and _is_file_name(path) and len(models) > 1:
            raise ml.UsageError(f"{path} holds one model's outputs; give a folder for several")
    if settings.output is not None and settings.output.suffix.lower() == ".npy":
        raise ml.UsageError("outputs are saved by name, so --output is an .npz file or a folder")
    trials = [Trial(model, name, settings) for name, model in _by_name(models).items()]
    threads, cache = settings.threads, settings.network_cache
    async with ml.Runtime(threads=threads, logger=sink, network_cache=cache) as runtime:
        for trial in trials:
            with terminal.working_on(f"Loading {trial.name}"):
                await trial.load(runtime)
        infos = [info for trial in trials for info in trial.network.inputs]
        tensors.refuse_unknown_names(list(settings.inputs), infos, "--input")
        tensors.refuse_unknown_names(list(settings.shapes), infos, "--shape")
        for trial in trials:
            await trial.run_first()
        with terminal.progress() as bars:
            tasks = [bars.add_task(printable(t.name), total=settings.iterations) for t in trials]
            ticks = [partial(bars.advance, task) for task in tasks]
            await asyncio.gather(*map(Trial.measure, trials, ticks))
        for trial in trials:
            with terminal.working_on(f"Checking {trial.name}"):
                await trial.compare(runtime)
            trial.save()
    return [trial.result(sink) for trial in trials]  # Only now has every event been delivered.


class Trial:
    """One model. Its methods are called in the order in which they are written."""

    network: ml.Network

    def __init__(self, model: str, name: str, settings: Settings) -> None:
        self.name = name
        self._model = model
        self._settings = settings
        self._keywords: dict[str, Any] = {
            "tenant": name,
            "backends": settings.backends,
            "precision": settings.precision,
            "signature": settings.signature,
        }
        self._inputs: dict[str, Array] = {}
        self._outputs: dict[str, Array] = {}
        self._latency = Histogram()
        self._cpu_us = self._run_us = 0.0
        self._figures: Row = {}
        self._comparisons: list[Row] = []

    async def load(self, runtime: ml.Runtime) -> None:
        start = time.perf_counter()
        self.network = await runtime.load(
            self._model,
            name=self.name,
            profiling=self._settings.profile,
            network_details=self._settings.network_details,
            **self._keywords,
        )
        self._figures["load_us"] = (time.perf_counter() - start) * 1e6

    async def run_first(self) -> None:
        """The first run plans for the shapes and faults memory in, so it is timed apart."""
        settings = self._settings
        self._inputs = tensors.complete_inputs(
            self.network.inputs, settings.inputs, settings.shapes, settings.seed
        )
        self.network.profiler.disable()
        start = time.perf_counter()
        try:
            outputs = await self.network.infer(self._inputs)
        except ml.InputError as error:
            shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in self._inputs.items())
            advice = f"{self.name} was given {shapes}; --input and --shape change that"
            raise ml.InputError(f"{error}\n{advice}") from error
        self._figures["first_run_us"] = (time.perf_counter() - start) * 1e6
        self._outputs = tensors.plain_arrays(outputs)
        self.network.profiler.enabled = settings.profile

    async def measure(self, tick: Callable[[], None]) -> None:
        turns = iter(range(self._settings.iterations))

        async def client() -> None:
            for _ in turns:
                sent = time.perf_counter()
                timing = (await self.network.infer(self._inputs)).timing
                self._latency.add((time.perf_counter() - sent) * 1e6)
                self._cpu_us += timing.cpu_us
                self._run_us += timing.run_us
                tick()

        start = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(self._settings.concurrency)))
        self._figures["runs_per_second"] = self._latency.count / (time.perf_counter() - start)

    async def compare(self, runtime: ml.Runtime) -> None:
        settings = self._settings
        if settings.saved_outputs is not None:
            file = self._file(settings.saved_outputs)
            expected = tensors.read_arrays(file)
            if tensors.UNNAMED in expected:
                if len(self._outputs) != 1:
                    raise ml.UsageError(f"{self.name} has several outputs, and {file} names none")
                expected = dict.fromkeys(self._outputs, expected[tensors.UNNAMED])
            self._add_comparison(str(file), expected, {})
        if settings.other_backends is not None:
            theirs = self._keywords | {"backends": settings.other_backends, "precision": "float32"}
            expected, layers = await comparison.compare_backends(
                runtime, self._model, self._inputs, self._keywords, theirs, settings.tolerance
            )
            self._add_comparison(",".join(settings.other_backends), expected, layers)

    def save(self) -> None:
        if self._settings.output is not None:
            file = self._file(self._settings.output)
            file.parent.mkdir(parents=True, exist_ok=True)
            tensors.write_arrays(file, self._outputs)

    def result(self, sink: Sink) -> Row:
        given = self._settings.inputs
        result = {
            "model": self._model,
            "name": self.name,
            "inputs": [
                _describe(name, array) | {"generated": not {name, tensors.UNNAMED} & set(given)}
                for name, array in tensors.plain_arrays(self._inputs).items()
            ],
            "outputs": [_describe(name, array) for name, array in self._outputs.items()],
            "runs": self._latency.count,
            "latency": self._latency.figures(),
            **self._figures,
            "comparisons": self._comparisons,
        }
        if self._settings.profile:
            cores = max(1.0, self._cpu_us / (self._run_us or 1))
            result["layers"] = layer_rows(self.network.profiler.summary(), sink.machine, cores)
        if self._settings.network_details:
            result["details"] = sink.details[self.name]
        return result

    def _add_comparison(self, against: str, expected: Mapping[str, Array], more: Row) -> None:
        verdict = comparison.compare_outputs(self._outputs, expected, self._settings.tolerance)
        self._comparisons.append({"against": against} | verdict | more)

    def _file(self, path: Path) -> Path:
        return path if _is_file_name(path) else path / f"{self.name}.npz"


def _is_file_name(path: Path) -> bool:
    return path.suffix.lower() in (".npz", ".npy")


def _by_name(models: Sequence[str]) -> dict[str, str]:
    """Names come from the files, and are numbered where they would clash."""
    named: dict[str, str] = {}
    for model in models:
        name = stem = Path(model).stem or "model"
        number = 1
        while name in named:
            number += 1
            name = f"{stem}-{number}"
        named[name] = model
    return named


def _describe(name: str, array: Array) -> Row:
    numbers = array.ravel() if array.dtype.kind in "biuf" else np.empty(0)
    finite = numbers[np.isfinite(numbers)]
    return {
        "name": name,
        "dtype": "string" if array.dtype.kind == "U" else array.dtype.name,
        "shape": list(array.shape),
        "min": float(finite.min()) if finite.size else None,
        "max": float(finite.max()) if finite.size else None,
        "not_finite": numbers.size - finite.size,
    }
