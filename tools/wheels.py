"""Builds the release wheels for Linux into `dist`, each with every kernel of its machine's levels.

    python -m tools.wheels [x86_64] [aarch64]

Run it from a checkout that is installed with `pip install -e ".[release]"`, on Linux of any kind.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import manylane
from manylane.backends.cpu.isa import LEVELS
from manylane.backends.cpu.toolchain import cache
from tools.compile import compile_levels

CHECKOUT = Path(__file__).resolve().parents[1]
MACHINES = [*dict.fromkeys(level.machine for level in LEVELS.values())]


def build(machine: str, entries: dict[str, bytes], output: Path) -> None:
    """The machine code names no version of the C library, so the oldest tag will do."""
    with tempfile.TemporaryDirectory() as work:
        _run("hatchling", "build", "--target", "wheel", "--directory", work)
        (pure,) = Path(work).glob("*.whl")
        _run("wheel", "tags", "--remove", "--platform-tag", f"manylinux2014_{machine}", pure)
        _run("wheel", "unpack", "--dest", f"{work}/unpacked", *Path(work).glob("*.whl"))
        (root,) = Path(work, "unpacked").iterdir()
        shipped = root / cache.SHIPPED.relative_to(Path(manylane.__file__).parents[1])
        shipped.mkdir()
        for name, body in entries.items():
            (shipped / name).write_bytes(cache.sealed(name, body))
        output.mkdir(exist_ok=True)
        _run("wheel", "pack", "--dest-dir", output, root)


def _run(module: str, *arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", module, *arguments], cwd=CHECKOUT, check=True)


def main() -> None:
    machines = sys.argv[1:] or MACHINES
    if unknown := {*machines} - {*MACHINES}:
        sys.exit(f"the machines are {' and '.join(MACHINES)}, and not {', '.join(unknown)}")
    if sys.platform != "linux":
        sys.exit("kernels for Linux must be compiled on Linux")
    if not Path(manylane.__file__).resolve().is_relative_to(CHECKOUT / "engine"):
        sys.exit('the manylane that is installed is not this checkout: pip install -e ".[release]"')
    for machine in machines:
        levels = [name for name, level in LEVELS.items() if level.machine == machine]
        build(machine, compile_levels(levels), CHECKOUT / "dist")


if __name__ == "__main__":
    main()
