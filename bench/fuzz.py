"""Loads and runs damaged copies of models. Each must give a result or be refused.

    python bench/fuzz.py --count 20000 models/*.onnx models/*.tflite

A crash, a hang, an `InternalError`, an exception that is not Manylane's, and a result that depends
on an earlier run are failures. Each is printed with the arguments that repeat it. Smaller files are
picked more often.
"""

from __future__ import annotations

import argparse
import faulthandler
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
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
from mutations import mutator

import manylane as ml

ADDRESS_SPACE_BYTES = 3 << 30
MEMORY_BUDGET = 256 << 20
RUN_SECONDS = 0.5
HANG_CPU_SECONDS = 20
"""Kernels are compiled in another process, so they do not count."""
HANG_WALL_SECONDS = 300
LARGEST_INPUT = 1 << 22
REPEATED_BELOW_US = 20_000


def pick(files: Sequence[Path], seed: int) -> Path:
    """Each file gets about the same time, given that a load costs 50 kB more than its size."""
    return Random(seed).choices(files, [1 / (file.stat().st_size + 50_000) for file in files])[0]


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


def fingerprint(outputs: Any) -> list[bytes]:
    arrays = [value for value in outputs.values() if isinstance(value, np.ndarray)]
    return [array.tobytes() for array in arrays if not array.dtype.hasobject]


def exercise(network: ml.Network, rng: Random) -> None:
    shapes = [(info, input_shape(info, rng)) for info in network.inputs]
    first, second = ({i.name: noise(i, shape, rng) for i, shape in shapes} for _ in range(2))
    outputs = network.run(first, timeout=RUN_SECONDS)
    if outputs.timing.cpu_us < REPEATED_BELOW_US:
        network.run(second, timeout=RUN_SECONDS)
        again = network.run(first, timeout=RUN_SECONDS)
        assert fingerprint(again) == fingerprint(outputs), "the result depends on an earlier run"


def attempt(runtime: ml.Runtime, model: bytes, rng: Random) -> str:
    """What became of the model. Raises on a failure."""
    outcome = "refused at load"
    try:
        network = runtime.load_blocking(model)
        outcome = "refused at run"
        try:
            exercise(network, rng)
        finally:
            network.unload_blocking()
    except ml.ManylaneError as error:
        # The base class means that the kernel compiler cannot be used at all.
        if type(error) in (ml.InternalError, ml.ManylaneError):
            raise
        return "timed out" if isinstance(error, ml.DeadlineError) else outcome
    return "ran"


def work(files: Sequence[Path], seeds: range, save: Path | None) -> None:
    """Prints a line of JSON for each seed. It is killed if one takes too long."""
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE_BYTES, ADDRESS_SPACE_BYTES))
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    logging.disable()
    warnings.simplefilter("ignore")
    mutators = {file: mutator(file.read_bytes()) for file in {pick(files, n) for n in seeds}}
    with ml.Runtime(threads=1, memory_budget=MEMORY_BUDGET) as runtime:
        for seed in seeds:
            signal.setitimer(signal.ITIMER_PROF, HANG_CPU_SECONDS)
            faulthandler.dump_traceback_later(HANG_WALL_SECONDS, exit=True)
            file, start = pick(files, seed), time.process_time()
            model = mutators[file].mutate(rng := Random(f"{file.name} {seed}"))
            if save:
                (save / f"{seed}-{file.name}").write_bytes(model)
            try:
                outcome = attempt(runtime, model, rng)
            except Exception:
                traceback.print_exc()
                outcome = "failed"
            print(json.dumps([outcome, time.process_time() - start]), flush=True)


def supervise(arguments: Sequence[str], seeds: range) -> Iterator[tuple[str, float]]:
    """Each seed's outcome and CPU seconds, from as many workers in turn as that takes."""
    while seeds:
        span = ["--worker", f"--first={seeds.start}", f"--count={len(seeds)}"]
        command = [sys.executable, __file__, *arguments, *span]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as worker:
            for line in worker.stdout or ():
                seeds = seeds[1:]
                yield tuple(json.loads(line))
        if seeds:
            seeds = seeds[1:]
            yield "hung" if worker.returncode == -signal.SIGPROF else "crashed", 0.0
        elif worker.returncode:
            sys.exit(f"the worker ended with status {worker.returncode} after its last model")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("files", nargs="+", type=Path, help="ONNX and TFLite models")
    parser.add_argument("--count", type=int, default=1000, help="how many copies to try")
    parser.add_argument("--first", type=int, default=0, help="the first copy's seed")
    parser.add_argument("--save", type=Path, help="a folder to write the copies to")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.count)
    if options.worker:
        work(options.files, seeds, options.save)
        return 0
    for file in options.files:
        try:
            mutator(file.read_bytes())
        except Exception as error:
            parser.error(f"{file} cannot be used: {error}")
    tally, slowest = Counter[str](), (0.0, "")
    for seed, (outcome, seconds) in zip(seeds, supervise(sys.argv[1:], seeds), strict=True):
        repeat = f"{pick(options.files, seed)} --first {seed} --count 1"
        tally[outcome] += 1
        slowest = max(slowest, (seconds, repeat))
        if outcome in ("failed", "hung", "crashed"):
            print(f"{outcome}: {repeat}", flush=True)
        if tally.total() % 1000 == 0 or seed == seeds[-1]:
            print(f"{tally.total():,} copies: {json.dumps(tally, sort_keys=True)}", flush=True)
    print(f"slowest: {slowest[0]:.2f} s, {slowest[1]}")
    return int(any(tally[outcome] for outcome in ("failed", "hung", "crashed")))


if __name__ == "__main__":
    sys.exit(main())
