"""Kernels are compiled for CPUs that the tests may not be running on."""

import json
import re

import pytest

from manylane.backends.cpu.isa import LEVELS
from manylane.backends.cpu.toolchain.kernel import command_for
from manylane.backends.cpu.weights.formats import Format
from manylane.backends.native import compilers


@pytest.fixture
def listing(tmp_path):
    """Compiles a kernel and gives its assembly."""

    def compile_(level, name, **options):
        module, environment = command_for(LEVELS[level])
        command = compilers.Command(module, (*environment, ("MANYLANE_LISTINGS", str(tmp_path))))
        compilers.submit(compilers.Job(command, json.dumps([name, options]), len)).result()
        return next(tmp_path.iterdir()).read_text()

    return compile_


def blocks(assembly):
    return re.split(r"^(?:\S+:|\t(?:j\w+|b|b\.\w+|[ct]bn?z)\t).*$", assembly, flags=re.M)


@pytest.mark.parametrize(
    ("level", "kind", "instruction"),
    [
        ("avx2_vnni", Format.BYTES, r"\{vex\}\s+vpdpbusd"),
        ("avx512_vnni", Format.BYTES, "vpdpbusd"),
        ("avx512_bf16", Format.BFLOAT16, "vdpbf16ps"),
        ("neon", Format.FLOAT32, "fmla"),
        ("neon", Format.WORDS, "smull2?|smlal2?"),
    ],
)
def test_products_compile(level, kind, instruction, listing):
    rows, vectors, _ = kind.best_tile(LEVELS[level], 4)
    assembly = listing(level, "sweep.sweep", weights_format=kind.name, rows=rows, vectors=vectors)
    # Each sum of a whole tile needs one, within one stretch of code without a label or a branch.
    counts = [len(re.findall(rf"^\t(?:{instruction})\t", part, re.M)) for part in blocks(assembly)]
    assert max(counts) >= rows * vectors


def test_the_tape_compiles_for_arm(listing):
    assert re.search(r"^\t(ldar|ldaxr)\t", listing("neon", "walk.advance"), re.M)
