"""What a loaded network keeps in memory, and how much of a run is spent in `cpu` kernels.

    python -m bench.footprint model.onnx other.tflite

"weights" is packed weights over the file's size, external data included. "resident" is the growth
of the process's private memory beyond those weights. "arena" is the worst plan's working memory
over the most bytes that are alive at once in it.
"""

import argparse
import gc
import itertools
import re
from pathlib import Path
from unittest import mock

import structlog

import manylane as ml
from bench import models
from manylane.executable import layout
from manylane.runtime.pages import trim_heap
from manylane.vm.plan import Planner


def private_bytes():
    gc.collect()
    trim_heap(1 << 30)
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def most_alive(blueprint, words):
    """The most bytes of the arena that one step needs, counting buffers that it passes over."""
    starts, lives = blueprint.steps[:, layout.STEP_PARAMETERS] // 8, {}
    for when, position, _, buffer in blueprint.pointers.tolist():
        if words[when] and blueprint.buffers[buffer, layout.STORAGE] == layout.ARENA:
            step = starts.searchsorted(position, "right")
            lives.setdefault(buffer, [step, step])[1] = step
    changes = []
    for buffer, (first, last) in lives.items():
        size = int(words[blueprint.buffers[buffer, layout.SIZE]])
        changes += (first, size), (last + 0.5, -size)
    return max(itertools.accumulate(size for _, size in sorted(changes)), default=0)


def measure(case):
    arenas, plan = [(0, 0)], Planner.plan

    def plan_and_note(planner, arguments):
        if made := plan(planner, arguments):
            arenas.append((made.arena_bytes, most_alive(planner.blueprint, made._words)))
        return made

    with ml.Runtime(threads=1) as warm:  # so that code and kernels do not count as the network's
        warm.load_blocking(case.file)
    capture = structlog.testing.LogCapture()
    logger = structlog.wrap_logger(None, [capture])
    with (
        ml.Runtime(threads=1, logger=logger) as runtime,
        mock.patch.object(Planner, "plan", plan_and_note),
    ):
        before = private_bytes()
        network = runtime.load_blocking(case.file)
        grown = private_bytes() - before
        network.profiler.enabled = True
        for _ in range(5):
            network.run(case.inputs(network))
    weights = next(e["weight_bytes"] for e in capture.entries if e["event"] == "network.loaded")
    layers = [e for e in capture.entries if e["event"] == "inference.profile"][-1]["layers"]
    native = sum(layer["time_us"] for layer in layers if layer["backend"] == "cpu")
    share = native / (sum(layer["time_us"] for layer in layers) or 1)
    stored = sum(file.stat().st_size for file in case.file.parent.glob(case.file.name + "*"))
    size, alive = max(arenas)
    print(
        f"{case.name:40} weights {weights / stored:.2f}x ({weights / 1e6:.2f} MB)  "
        f"resident {(grown - weights) / 1e6:+.1f} MB  arena {size / (alive or 1):.2f}x "
        f"({size / 1e6:.2f} MB)  cpu kernels {share:.1%}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    models.add_arguments(parser)
    for case in models.cases(parser.parse_args()):
        measure(case)


if __name__ == "__main__":
    main()
