"""Product kernels are compiled for CPUs that the tests may not be running on."""

import json
import re
import subprocess
from unittest import mock

import numpy as np
import pytest

from manylane.backends.cpu import backend, isa
from manylane.backends.cpu.isa import Target
from manylane.backends.cpu.toolchain.child import Compiler
from tests.cpu.harness import noise, program

AVX512 = "sse4.2 avx2 fma avx512f avx512bw avx512dq avx512vl avx512vnni avx512bf16"
FEATURES = ",".join(f"+{each}" for each in AVX512.split())
ZEN5 = Target("x86_64-unknown-linux-gnu", "znver5", FEATURES, 16, 32, True, True)
NEOVERSE = Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon", 4, 32, False, False)
WITH_ALL_TARGETS = """
from llvmlite import binding
from numba.core import codegen
from manylane.backends.cpu.toolchain import compiler

codegen.JITCPUCodegen.set_env = lambda *_: None  # it would generate code for this machine
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
compiler.main()
"""


@pytest.fixture
def listing(tmp_path):
    """Compiles a kernel and gives its assembly. The product's compiler knows one architecture."""
    start = subprocess.Popen

    def start_cross_compiler(command, env, **options):
        env = {key: value for key, value in env.items() if not key.startswith("NUMBA_CPU")}
        env["MANYLANE_LISTINGS"] = str(tmp_path)
        return start([command[0], "-c", WITH_ALL_TARGETS], env=env, **options)

    def compile_(cpu, name, options):
        with mock.patch.object(subprocess, "Popen", start_cross_compiler):
            assert b"\x7fELF" in Compiler(cpu).compile(json.dumps([name, options]))
        return next(tmp_path.iterdir()).read_text()

    return compile_


def blocks(assembly):
    return re.split(r"^(?:\S+:|\t(?:j\w+|b|b\.\w+|[ct]bn?z)\t).*$", assembly, flags=re.M)


def of_floats(g, x):
    return g.MatMul(x, noise(16, 4))


def of_bytes(g, x):
    scale = np.float32(0.1)
    weights = g.DequantizeLinear(noise(16, 4, dtype=np.int8), scale)
    return g.QuantizeLinear(g.MatMul(g.DequantizeLinear(x, scale), weights), scale)


@pytest.mark.parametrize(
    ("cpu", "build", "dtype", "precision", "instruction"),
    [
        (ZEN5, of_bytes, np.uint8, "float32", "vpdpbusd"),
        (ZEN5, of_floats, np.float32, "bfloat16", "vdpbf16ps"),
        (NEOVERSE, of_floats, np.float32, "float32", "fmla"),
        (NEOVERSE, of_bytes, np.uint8, "float32", "smull2?|smlal2?"),
    ],
)
def test_products_compile(cpu, build, dtype, precision, instruction, listing):
    kernels = []
    with (
        mock.patch.object(isa, "_target", return_value=cpu),
        mock.patch.object(backend, "load_kernels", kernels.extend),
        mock.patch("manylane.assembly.blocks._Assembler.trace"),
        mock.patch("tests.cpu.harness.Program"),
    ):
        program(build, [noise(4, 16, dtype=dtype)], "cpu", precision=precision)
    (product,) = [each for each in kernels if each.name.startswith("product.")]
    assembly = listing(cpu, product.name, product.options)
    # Each sum of a whole tile needs one, within one stretch of code without a label or a branch.
    counts = [len(re.findall(rf"^\t(?:{instruction})\t", part, re.M)) for part in blocks(assembly)]
    assert max(counts) >= product.options["rows"] * product.options["vectors"]


def test_the_tape_compiles_for_arm(listing):
    assert re.search(r"^\t(ldar|ldaxr)\t", listing(NEOVERSE, "walk.advance", {}), re.M)
