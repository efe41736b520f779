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
from manylane.execution import arena, plan
from manylane.runtime.pages import trim_heap


def private_bytes():
    gc.collect()
    trim_heap(1 << 30)
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def most_alive(buffers):
    changes = sorted(
        [(b.first, b.size) for b in buffers] + [(b.last + 0.5, -b.size) for b in buffers]
    )
    return max(itertools.accumulate(size for _, size in changes), default=0)


def measure(case):
    arenas = [(0, 0)]

    def lay_out(buffers):
        offsets, size = arena.lay_out(buffers)
        arenas.append((size, most_alive(buffers)))
        return offsets, size

    with ml.Runtime(threads=1) as warm:  # so that code and kernels do not count as the network's
        warm.load_blocking(case.file)
    capture = structlog.testing.LogCapture()
    logger = structlog.wrap_logger(None, [capture])
    with (
        ml.Runtime(threads=1, logger=logger) as runtime,
        mock.patch.object(plan, "lay_out", lay_out),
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
