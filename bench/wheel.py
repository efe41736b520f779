"""A release wheel, in a new environment with empty caches.

    python -m bench.wheel WHEEL resnet50.onnx [MODEL ...]

The first model is timed from the start of its process to its answer, beside ONNX Runtime. The
others are run with the compiler out of reach. It exits with 1 if a target is missed.
"""

import argparse
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import manylane as ml
from bench import models
from bench.startup import MANYLANE, ONNX_RUNTIME, one_start
from bench.tenancy import common

ROUNDS = 9
WITHOUT_COMPILER = """
import pickle, sys, manylane
from manylane.backends.native import compilers
del compilers.submit
with manylane.Runtime() as runtime:
    runtime.load_blocking(sys.argv[1], profiling=True).run(pickle.load(sys.stdin.buffer))
"""


def feed(case):
    if case.feed:
        return case.feed
    with ml.Runtime() as runtime:
        return case.inputs(runtime.load_blocking(case.file))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("wheel")
    parser.add_argument("timed", metavar="MODEL")
    models.add_arguments(parser)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True)
        python, kernels = f"{folder}/bin/python", Path(folder, "kernels")
        apart = {"MANYLANE_CACHE": str(kernels), "PYTHONPATH": ""}
        install = [python, "-m", "pip", "install", "-q", arguments.wheel, "onnxruntime"]
        subprocess.run(install, env=os.environ | apart, check=True)
        codes = [
            subprocess.run(
                [python, "-P", "-c", WITHOUT_COMPILER, case.file],
                input=pickle.dumps(feed(case)),
                env=os.environ | apart,
            ).returncode
            for case in models.cases(arguments)
        ]
        common.report(f"failures among {len(codes)} models", sum(map(bool, codes)), at_most=0)
        engines = MANYLANE, ONNX_RUNTIME
        starts = [
            [one_start(code, arguments.timed, python=python, **apart)[0] for code in engines]
            for _ in range(ROUNDS)
        ]
        common.report("kernels compiled", len([*kernels.glob("*")]), at_most=0)
    ours, theirs = map(statistics.median, zip(*starts, strict=True))
    common.report("first answer", ours, "s")
    common.report("  ONNX Runtime's", theirs, "s")
    common.report("  ratio", ours / theirs, at_most=2.5)
    sys.exit(1 if common.missed else 0)


if __name__ == "__main__":
    main()
