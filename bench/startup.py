"""From starting a process to its first answer, beside ONNX Runtime, at two threads, on Linux.

    python -m bench.startup resnet50.onnx [--before OTHER_CHECKOUT]

The model must have one float input of fixed shape, but for its first dimension. Times are medians
of processes that take turns. `--before` adds another checkout's start with an empty kernel cache.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.tenancy import common

PREAMBLE = """
import sys, time, numpy as np
def answered(run, shape):
    run(np.ones([each if isinstance(each, int) else 1 for each in shape], np.float32))
    print(time.time(), flush=True)
    sys.stdin.read()
"""
MANYLANE = """
import json, manylane
with manylane.Runtime(threads=2, **json.loads(sys.argv[2])) as runtime:
    net = runtime.load_blocking(sys.argv[1])
    answered(net.run, net.inputs[0].shape)
"""
ONNX_RUNTIME = """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 2
session = onnxruntime.InferenceSession(sys.argv[1], options)
[port] = session.get_inputs()
answered(lambda x: session.run(None, {port.name: x}), port.shape)
"""


class Process:
    """It has given its first answer, and lives until its block ends."""

    def __init__(self, code, model, keywords=None, python=sys.executable, **environment):
        command = [python, "-P", "-c", PREAMBLE + code, model, json.dumps(keywords or {})]
        start, pipe = time.time(), subprocess.PIPE
        self.child = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, env=os.environ | environment
        )
        self.seconds = float(self.child.stdout.readline()) - start

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.child.communicate()

    def megabytes(self, file, field, section=""):
        text = Path(f"/proc/{self.child.pid}/{file}").read_text()
        pattern = rf"(?ms){re.escape(section)}.*?^{field}:\s+(\d+)"
        return sum(map(int, re.findall(pattern, text))) * 1024 / 1e6


def one_start(*arguments, **environment):
    with Process(*arguments, **environment) as process:
        return process.seconds, process.megabytes("status", "VmHWM")


def warm(model, cache, rounds):
    cached = {"network_cache": cache}
    cases = {
        "Manylane, both caches warm": (MANYLANE, model, cached),
        "Manylane, no network cache": (MANYLANE, model),
        "ONNX Runtime": (ONNX_RUNTIME, model),
    }
    starts = [[one_start(*case) for case in cases.values()] for _ in range(1 + rounds)][1:]
    medians = [
        [*map(statistics.median, zip(*each, strict=True))] for each in zip(*starts, strict=True)
    ]
    for name, (seconds, megabytes) in zip(cases, medians, strict=True):
        common.report(name, seconds, "s")
        common.report("  peak memory", megabytes, "MB")
    common.report("time, warm, over ONNX Runtime's", medians[0][0] / medians[2][0], at_most=0.8)
    common.report("peak memory over ONNX Runtime's", medians[0][1] / medians[2][1], at_most=1)


def shared(model, cache):
    processes = [Process(MANYLANE, model, {"network_cache": cache}) for _ in range(4)]
    held = sum(each.megabytes("smaps", "Pss", cache) for each in processes)
    stored = sum(entry.stat().st_size for entry in Path(cache).iterdir()) / 1e6
    for each in processes:
        each.__exit__()
    common.report("copies of the weights that four processes hold", held / stored, at_most=1.01)


def cold(model, before):
    def seconds(**environment):
        with tempfile.TemporaryDirectory() as kernels:
            return one_start(MANYLANE, model, MANYLANE_CACHE=kernels, **environment)[0]

    common.report("both caches empty", now := seconds(), "s")
    if before:
        common.report(
            "  the other checkout",
            then := seconds(PYTHONPATH=f"{before}/engine:{before}/workers"),
            "s",
        )
        common.report("  ratio", now / then, at_most=0.6)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--before", metavar="OTHER_CHECKOUT")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        warm(arguments.model, cache, arguments.rounds)
        shared(arguments.model, cache)
    cold(arguments.model, arguments.before)
    sys.exit(1 if common.missed else 0)


if __name__ == "__main__":
    main()
