"""The inner loops of Arm's products, in LLVM's models of two cores. Nothing is timed.

    python -m bench.arm [--mca llvm-mca-22]

The model has every load hit the first cache. The target holds for each kind's widest tile, which
takes all layers of a multiple of 16 columns. It exits with 1 if that is missed.
"""

import argparse
import re
import subprocess
import sys

from bench.tenancy import common
from manylane.backends.cpu.isa import LEVELS
from manylane.backends.cpu.weights.formats import Format
from tests.listings import count, inner_loops, listing

TURNS = 200
CASES = [  # With how many of the instruction a cycle can start, by Arm's optimization guides.
    ("neoverse-n1", "neon_dot", Format.FLOAT32, "fmla", 2),
    ("neoverse-n1", "neon_dot", Format.SIGNED_BYTES, "sdot", 2),
    ("neoverse-v2", "neon_i8mm", Format.FLOAT32, "fmla", 4),
    ("neoverse-v2", "neon_i8mm", Format.PAIRED_BYTES, "smmla", 4),
    ("neoverse-v2", "neon_i8mm", Format.PAIRED_BFLOAT16, "bfmmla", 4),
]


def cycles(mca, core, code):
    command = [mca, "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={TURNS}"]
    report = subprocess.run(command, input=code, capture_output=True, text=True, check=True)
    return int(re.search(r"Total Cycles:\s+(\d+)", report.stdout)[1]) / TURNS


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--mca", default="llvm-mca", help="of LLVM 17 or newer")
    mca = parser.parse_args().mca
    for core, level, kind, instruction, peak in CASES:
        for tile in kind.tiles(LEVELS[level]):
            name, options = kind.kernel(tile)
            loops = inner_loops(listing(level, name, **options))
            loop = max(loops, key=lambda each: count(instruction, each))
            share = count(instruction, loop) / peak / cycles(mca, core, loop)
            target = {"at_least": 0.9} if tile.vectors == 4 else {}
            common.report(f"{core}, {instruction}, {tile.rows} by {tile.columns}", share, **target)
    sys.exit(1 if common.missed else 0)


if __name__ == "__main__":
    main()
