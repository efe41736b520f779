"""Model files named on a command line, inputs for them, and a check of their answers."""

from __future__ import annotations

import argparse
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import manylane as ml
from bench.peers import Feed

FLOAT_TOLERANCE = 1e-3
"""Of the largest output."""
QUANTIZED_TOLERANCE = 0.25
"""Of the outputs' root mean square. Layers are held to one step in the tests; over a whole
network such steps add up, between any two engines."""


@dataclass
class Case:
    name: str
    file: Path
    feed: Feed | None = None
    length: int | None = None
    is_chaotic: bool = False
    """Whether rounding grows so much in it that no two engines agree."""

    def inputs(self, network: ml.Network) -> Feed:
        """The zoo's inputs, or noise. Open dimensions are 1 for the first axis, or `length`."""
        feed = self.feed or {info.name: _noise(info, self.length or 128) for info in network.inputs}
        if self.feed and self.length:
            feed = {name: np.resize(value, (1, self.length)) for name, value in feed.items()}
        return feed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models", nargs="*", help="files, or parts of names in the zoo; MODEL:N sets a length"
    )
    parser.add_argument("--zoo", type=Path, help="a folder with zoo.py; by default, all its models")
    parser.add_argument(
        "--wider", action="store_true", help="the zoo's list of other architectures"
    )


def cases(arguments: argparse.Namespace) -> Iterator[Case]:
    zoo: Any = None
    if arguments.zoo:
        spec = importlib.util.spec_from_file_location("zoo", arguments.zoo / "zoo.py")
        spec.loader.exec_module(zoo := importlib.util.module_from_spec(spec))
    for model in arguments.models or [""]:
        head, _, tail = model.rpartition(":")
        model, length = (head, int(tail)) if head and tail.isdigit() else (model, None)
        label = f":{length}" if length else ""
        if Path(model).is_file():
            yield Case(Path(model).name + label, Path(model), None, length)
            continue
        listed = (zoo.WIDER if arguments.wider else zoo.MODELS) if zoo else {}
        names = [name for name in listed if model in name]
        if not names:
            raise SystemExit(f"{model!r} is neither a file nor in a zoo")
        for name in names:
            is_chaotic = "timing_only" in listed[name]
            yield Case(name + label, zoo.path(name), zoo.feed(name), length, is_chaotic)


def check(case: Case, network: ml.Network, feed: Feed, expected: list[Any]) -> float:
    """How far the network's answers are from a peer's. Ends the benchmark if that is too far."""
    if case.is_chaotic:
        return float("nan")
    answers = [*network.run(feed).values()], expected
    ours, theirs = (np.concatenate([_numbers(value) for value in each]) for each in answers)
    if _is_rough(network):
        error, tolerance = (
            np.linalg.norm(ours - theirs) / np.linalg.norm(theirs),
            QUANTIZED_TOLERANCE,
        )
    else:
        error, tolerance = np.abs(ours - theirs).max() / np.abs(theirs).max(), FLOAT_TOLERANCE
    if not error <= tolerance:
        raise SystemExit(f"{case.name}: the answers differ by {error:.2g}")
    return float(error)


def _is_rough(network: ml.Network) -> bool:
    return (
        network.properties.precision != "float32"
        or any(info.quantization for info in (*network.inputs, *network.outputs))
        or any("Quantize" in layer.op or "Integer" in layer.op for layer in network.layers)
    )


def _numbers(value: Any) -> np.ndarray:
    if isinstance(value, list):
        value = [[*each.values()] if isinstance(each, dict) else each for each in value]
    return np.asarray(value, np.float64).ravel()


def _noise(info: ml.TensorInfo, length: int) -> np.ndarray:
    sizes = enumerate(info.shape or ())
    shape = [size if isinstance(size, int) else length if axis else 1 for axis, size in sizes]
    random = np.random.default_rng(0)
    if info.dtype.kind == "f":
        return random.random(shape).astype(info.dtype)
    if info.dtype.itemsize == 1 and info.dtype.kind in "iu":
        return random.integers(0, 256, shape).astype(info.dtype)
    return np.ones(shape, info.dtype)  # valid as an id, a mask and an index alike
