"""Runs the kernel tests and some small models on emulated Arm cores of each level.

    python -m tools.emulate [LEVEL ...] [-- PYTEST'S ARGUMENTS]

It needs `qemu-aarch64` and `micromamba`, and keeps an Arm Python in the user's cache folder.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import platformdirs

from manylane.runtime.cpu_quota import default_threads
from tools import arm_python
from tools.compile import compile_levels

CORES = {"neon": "cortex-a72", "neon_dot": "neoverse-n1", "neon_i8mm": "max,pauth=off,sve=off"}
"""In QEMU's words. Those two features are slow to emulate."""
AT_EVERY_LEVEL = ["tests/emulated", "tests/vm", "tests/workers/test_pool.py"]
PRODUCTS = [f"tests/cpu/test_{each}.py" for each in ("blocks", "integer_products", "products")]
"""The other kernels use nothing that the higher levels add, and are tested at the lowest."""


def main() -> int:
    words = [*sys.argv[1:], "--"]
    levels, arguments = words[: words.index("--")] or [*CORES], words[words.index("--") + 1 : -1]
    if unknown := {*levels} - {*CORES}:
        sys.exit(f"the levels are {', '.join(CORES)}, and not {', '.join(unknown)}")
    folder = platformdirs.user_cache_path("manylane-arm")
    python = arm_python.make(folder)
    record = [sys.executable, "-m", "tests.emulated.recording", f"{folder / 'answers'}"]
    subprocess.run(record, cwd=arm_python.CHECKOUT, check=True)
    compile_levels(levels)

    def test(level: str) -> int:
        sources = [f"{arm_python.CHECKOUT / each}" for each in ("engine", "workers")]
        environment = {
            "MANYLANE_ANSWERS": f"{folder / 'answers'}",
            "MANYLANE_EMULATED_LEVEL": level,
            "MANYLANE_VECTOR_BITS": "128",
            "OPENBLAS_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join(sources),
            "QEMU_CPU": CORES[level],
        }
        pytest = [f"{python}", "-m", "pytest", "-q", "-o", "addopts=--import-mode=importlib"]
        tests = [*AT_EVERY_LEVEL, *(["tests/cpu"] if level == "neon" else PRODUCTS)]
        done = subprocess.run(
            [*pytest, "--hypothesis-profile=emulated", *(arguments or tests)],
            cwd=arm_python.CHECKOUT,
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        print(f"{level}:\n{done.stdout}", flush=True)
        return done.returncode

    with ThreadPoolExecutor(default_threads()) as threads:
        return int(any([*threads.map(test, levels)]))


if __name__ == "__main__":
    sys.exit(main())
