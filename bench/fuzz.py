"""Loads and runs damaged copies of models. Each must give a result or be refused.

    python bench/fuzz.py --count 20000 models/*.onnx models/*.tflite
    python bench/fuzz.py --count 20000 --node-cases . --backends reference

A crash, a hang, an `InternalError`, an exception that is not Manylane's, and a result that depends
on an earlier run are failures. They are grouped by the line that raised, with the seeds that repeat
them. Smaller models are picked more often.
"""

from __future__ import annotations

import argparse
import faulthandler
import itertools
import json
import logging
import math
import resource
import signal
import subprocess
import sys
import time
import traceback
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np
from mutations import converted, mutator, resized
from originals import Feeds, File, NodeCase, node_cases

import manylane as ml
from manylane.operators import OPERATORS

ADDRESS_SPACE_BYTES = 3 << 30
MEMORY_BUDGET = 256 << 20
RUN_SECONDS = 0.5
HANG_CPU_SECONDS = 20
"""Kernels are compiled in another process, so they do not count."""
HANG_WALL_SECONDS = 300
LARGEST_INPUT = 1 << 22
REPEATED_BELOW_US = 20_000
FAILURES = ("failed", "hung", "crashed")
RANDOM = {name for name, definition in OPERATORS.items() if not definition.pure}


class Result(NamedTuple):
    original: str
    outcome: str
    seconds: float = 0.0
    place: str = ""
    message: str = ""


def input_shape(info: Any, rng: Random) -> list[int]:
    declared = [None] * rng.randrange(5) if info.shape is None else info.shape
    lengths = (0, 1, 3, 33, *[32, 64] * 3, *[576] * 8 * (len(declared) == 2))
    shape = [
        dim if isinstance(dim, int) else rng.choice(lengths if axis else (0, 2, *[1] * 10))
        for axis, dim in enumerate(declared)
    ]
    # An input too large to make is given the wrong shape, which has to be refused.
    return shape if math.prod(filter(None, shape)) <= LARGEST_INPUT else [1] * len(shape)


def noise(info: Any, shape: list[int], rng: Random) -> Any:
    values = np.random.default_rng(rng.getrandbits(32)).integers(0, 128, shape, np.uint8)
    return values.astype(str).astype(object) if info.dtype.hasobject else values.astype(info.dtype)


def fitted(info: Any, value: Any) -> Any:
    """An original's own input, made to fit what its damaged copy declares."""
    if info.kind != "tensor" or not isinstance(value, np.ndarray):
        return value
    shape = value.shape if info.shape is None else info.shape
    pairs = zip(shape, (*value.shape, *[1] * len(shape)), strict=False)
    shape = [dim if isinstance(dim, int) else own for dim, own in pairs]
    fits = math.prod(filter(None, shape)) <= LARGEST_INPUT
    return converted(resized(value, shape) if fits else value, info.dtype)


def fingerprint(outputs: Any) -> list[bytes]:
    arrays = [value for value in outputs.values() if isinstance(value, np.ndarray)]
    return [array.tobytes() for array in arrays if not array.dtype.hasobject]


def exercise(network: ml.Network, rng: Random, feeds: Feeds) -> None:
    shapes = [(info, input_shape(info, rng)) for info in network.inputs]
    first, second = ({i.name: noise(i, shape, rng) for i, shape in shapes} for _ in range(2))
    first |= {i.name: fitted(i, feeds[i.name]) for i in network.inputs if i.name in feeds}
    outputs = network.run(first, timeout=RUN_SECONDS)
    repeatable = RANDOM.isdisjoint(layer.op for layer in network.layers)
    if repeatable and outputs.timing.cpu_us < REPEATED_BELOW_US:
        network.run(second, timeout=RUN_SECONDS)
        again = network.run(first, timeout=RUN_SECONDS)
        assert fingerprint(again) == fingerprint(outputs), "the result depends on an earlier run"


def attempt(runtime: ml.Runtime, model: bytes, rng: Random, feeds: Feeds, **options: Any) -> str:
    """What became of the model. Raises on a failure."""
    outcome = "refused at load"
    try:
        network = runtime.load_blocking(model, **options)
        outcome = "refused at run"
        try:
            exercise(network, rng, feeds)
        finally:
            network.unload_blocking()
    except ml.ManylaneError as error:
        # The base class means that the kernel compiler cannot be used at all.
        if type(error) in (ml.InternalError, ml.ManylaneError):
            raise
        return "timed out" if isinstance(error, ml.DeadlineError) else outcome
    return "ran"


def culprit(error: BaseException) -> str:
    """The engine's innermost line that the first exception of a chain came through."""
    while error.__cause__ and error.__cause__.__traceback__:
        error = error.__cause__
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.filename.startswith(ml.__path__[0])]
    frame = (own or frames)[-1]
    return f"{Path(*Path(frame.filename).parts[-2:])}:{frame.lineno} {type(error).__name__}"


def work(options: argparse.Namespace, seeds: range) -> None:
    """Prints each seed's model, and then a line of JSON. It is killed if one takes too long."""
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE_BYTES, ADDRESS_SPACE_BYTES))
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    logging.disable()
    warnings.simplefilter("ignore")
    originals: list[File | NodeCase] = [File(path) for path in options.files]
    originals += node_cases(options.node_cases) if options.node_cases else []
    # Each original gets about the same time.
    shares = list(itertools.accumulate(1 / each.cost for each in originals))
    print(len(originals), flush=True)
    with ml.Runtime(threads=1, memory_budget=MEMORY_BUDGET) as runtime:
        for seed in seeds if originals else ():
            (original,) = Random(seed).choices(originals, cum_weights=shares)
            print(original.name, flush=True)
            model, feeds = original.damaged(rng := Random(f"{original.name} {seed}"))
            if options.save:
                (options.save / f"{seed}-{original.name}").write_bytes(model)
            signal.setitimer(signal.ITIMER_PROF, HANG_CPU_SECONDS)
            faulthandler.dump_traceback_later(HANG_WALL_SECONDS, exit=True)
            start, place, message = time.process_time(), "", ""
            try:
                outcome = attempt(runtime, model, rng, feeds, backends=options.backends.split(","))
            except Exception as error:
                outcome, place, message = "failed", culprit(error), str(error)[:300]
                if len(seeds) == 1:
                    traceback.print_exc()
            signal.setitimer(signal.ITIMER_PROF, 0)
            print(json.dumps([outcome, time.process_time() - start, place, message]), flush=True)


def supervise(arguments: Sequence[str], seeds: range) -> Iterator[Result]:
    """What became of each seed, from as many workers in turn as that takes."""
    while seeds:
        span = ["--worker", f"--first={seeds.start}", f"--count={len(seeds)}"]
        command = [sys.executable, __file__, *arguments, *span]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as worker:
            lines, name = map(str.strip, worker.stdout or ()), ""
            if not int(next(lines, "0")):
                sys.exit("there is no model to damage")
            for name in lines:
                if line := next(lines, ""):
                    seeds = seeds[1:]
                    yield Result(name, *json.loads(line))
        if seeds:
            seeds = seeds[1:]
            yield Result(name, "hung" if worker.returncode == -signal.SIGPROF else "crashed")
        elif worker.returncode:
            sys.exit(f"the worker ended with status {worker.returncode} after its last model")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("files", nargs="*", type=Path, help="ONNX and TFLite models")
    parser.add_argument("--node-cases", metavar="REGEX", help="also ONNX's cases of these names")
    parser.add_argument("--backends", default="cpu,reference", help="reference compiles nothing")
    parser.add_argument("--count", type=int, default=1000, help="how many copies to try")
    parser.add_argument("--first", type=int, default=0, help="the first copy's seed")
    parser.add_argument("--save", type=Path, help="a folder to write the copies to")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.count)
    if options.worker:
        work(options, seeds)
        return 0
    for file in options.files:
        try:
            mutator(file.read_bytes())
        except Exception as error:
            parser.error(f"{file} cannot be used: {error}")
    tally, slowest = Counter[str](), (0.0, "")
    failures: defaultdict[str, list[str]] = defaultdict(list)
    for seed, result in zip(seeds, supervise(sys.argv[1:], seeds), strict=True):
        which = f"seed {seed}, {result.original}"
        tally[result.outcome] += 1
        slowest = max(slowest, (result.seconds, which))
        if result.outcome in FAILURES:
            failures[f"{result.outcome} {result.place}"].append(f"{which} {result.message}")
        if tally.total() % 1000 == 0 or seed == seeds[-1]:
            print(f"{tally.total():,} copies: {json.dumps(tally, sort_keys=True)}", flush=True)
    print(f"slowest: {slowest[0]:.2f} s, {slowest[1]}")
    for group, members in sorted(failures.items()):
        print(f"{group}, {len(members)} times", *members[:3], sep="\n    ")
    if failures:
        print("To repeat one with its traceback, add: --first SEED --count 1")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
