"""Kernels are compiled for CPUs that the tests may not be running on."""

import re
from unittest import mock

import pytest

from manylane.backends.cpu import isa
from manylane.backends.cpu.isa import LEVELS
from manylane.backends.cpu.toolchain import cache
from manylane.backends.cpu.toolchain.kernel import find_kernel
from manylane.backends.cpu.weights.formats import Format
from tests.listings import count, inner_loops, listing, stack_of, stretches

ADDED = {
    "neon_dot": r"[su]dot|cas\w*|ldadd\w*|swp\w*",
    "neon_i8mm": r"\w+mmla|(?:us|su|bf)dot|bfcvt\w*",
}


def arm_listing(level, name, **options):
    assembly, levels = listing(level, name, **options), [*LEVELS]
    for higher in levels[levels.index(level) + 1 :]:
        assert not count(ADDED[higher], assembly)
    return assembly


@pytest.mark.parametrize(
    ("level", "kind", "instruction"),
    [
        ("avx2_vnni", Format.BYTES, r"\{vex\}\s+vpdpbusd"),
        ("avx512_vnni", Format.BYTES, "vpdpbusd"),
        ("avx512_bf16", Format.BFLOAT16, "vdpbf16ps"),
    ],
)
def test_products_on_x86(level, kind, instruction):
    tile = kind.best_tile(LEVELS[level], 4)
    name, options = kind.kernel(tile)
    counts = [count(instruction, each) for each in stretches(listing(level, name, **options))]
    assert max(counts) >= tile.rows * tile.vectors


BY_LANE = r".*\[\d\]"
ARM_PRODUCTS = [  # With how many of the instruction a turn of the loop has for each sum.
    ("neon", Format.FLOAT32, f"fmla\t{BY_LANE}", 4, slice(None)),
    ("neon", Format.SIGNED_BYTES, "smull\t.*", 2, slice(None)),
    ("neon_dot", Format.FLOAT32, f"fmla\t{BY_LANE}", 4, slice(1)),
    ("neon_dot", Format.SIGNED_BYTES, f"sdot\t{BY_LANE}", 4, slice(None)),
    ("neon_i8mm", Format.FLOAT32, f"fmla\t{BY_LANE}", 4, slice(1)),
    ("neon_i8mm", Format.PAIRED_BYTES, "smmla\t.*", 4, slice(None)),
    ("neon_i8mm", Format.PAIRED_BFLOAT16, "bfmmla\t.*", 4, slice(2)),
]


@pytest.mark.parametrize(
    ("level", "kind", "tile", "instruction", "each"),
    [
        pytest.param(level, kind, tile, *rest, id=f"{level} {kind.name} {tile.rows}x{tile.vectors}")
        for level, kind, *rest, chosen in ARM_PRODUCTS
        for tile in [*kind.tiles(LEVELS[level])][chosen]
    ],
)
def test_products_on_arm(level, kind, tile, instruction, each):
    name, options = kind.kernel(tile)
    loops = inner_loops(assembly := arm_listing(level, name, **options))
    counts = {loop: len(re.findall(f"^\t{instruction}$", loop, re.M)) for loop in loops}
    assert max(counts.values()) == each * tile.rows * tile.vectors
    assert not [loop for loop in loops if counts[loop] and re.search(stack_of(assembly), loop)]
    if (tile.rows, tile.vectors) == (6, 4) and not kind.is_paired:
        assert len({*re.findall(r"\bv(\d+)\.", max(loops, key=counts.get))}) == 32


WINDOW = {"taps": 3, "stride": 1, "dilation": 1, "narrow": False, "group": 1}


@pytest.mark.parametrize(
    ("level", "name", "options", "instruction", "least"),
    [
        ("neon", "attention.attention", {}, "fmla", 56),
        ("neon", "depthwise.depthwise", {**WINDOW, "integers": False}, "fmla", 12),
        ("neon", "depthwise.depthwise", {**WINDOW, "integers": True}, "smlal", 12),
        ("neon", "lookup.lookup", {}, "tbl|tbx", 4),
        ("neon", "blockwise.multiply", {"bits": 4, "rounded": True}, "smlal2?", 48),
        ("neon_dot", "blockwise.multiply", {"bits": 4, "rounded": True}, "sdot", 48),
        ("neon_i8mm", "blockwise.multiply", {"bits": 4, "rounded": True}, "sdot", 48),
    ],
)
def test_other_kernels_on_arm(level, name, options, instruction, least):
    parts = stretches(assembly := arm_listing(level, name, **options))
    busy = [each for each in parts if count(instruction, each) >= least]
    assert busy
    assert not [each for each in busy if re.search(rf"\t[qd]\d+, .*{stack_of(assembly)}", each)]


@pytest.mark.parametrize(
    ("level", "instructions"),
    [("neon", "ldar stlr ldaxr stlxr isb"), ("neon_dot", "ldar stlr casal ldaddal isb")],
)
def test_the_tape_is_ordered_on_arm(level, instructions):
    assembly = arm_listing(level, "walk.advance")
    assert [each for each in instructions.split() if not count(each, assembly)] == []


@pytest.mark.parametrize(
    ("first", "second", "level"),
    [
        (0xFF, 0, "neon"),  # Cortex-A72
        (0x10119FFF, 0, "neon_dot"),  # Neoverse N1
        (0x10119EFF, 0x6000, "neon"),  # No atomics: it lacks something of both the others.
        (0xDFFFFFFF, 0x2000, "neon_dot"),
        (0xDFFFFFFF, 0x1F201, "neon_i8mm"),  # Neoverse V1
    ],
)
def test_the_auxiliary_vector_gives_the_level(first, second, level):
    library = mock.Mock(getauxval=mock.Mock(side_effect={16: first, 26: second}.get))
    with (
        mock.patch("os.uname", return_value=mock.Mock(machine="aarch64")),
        mock.patch("ctypes.CDLL", return_value=library),
        mock.patch("sys.platform", "linux"),
    ):
        assert isa._target.__wrapped__("") == LEVELS[level]


@pytest.mark.parametrize(
    ("level", "basic"), [("avx2_vnni", "avx2"), ("avx512_bf16", "avx512"), ("neon_i8mm", "neon")]
)
def test_levels_share_the_kernels_that_they_cannot_differ_in(level, basic):
    def is_shared(name):
        return len({find_kernel(LEVELS[each], name).entry_name for each in (level, basic)}) == 1

    assert is_shared("copy.copy")
    assert not any(map(is_shared, ("sweep.sweep", "blockwise.multiply", "walk.advance")))


def test_a_width_that_is_emulated_shares_with_no_level():
    emulated = LEVELS["avx2"]._replace(lanes=16, registers=32)
    assert cache.level_for(emulated, "copy") == emulated


def test_a_shared_kernel_is_the_same_whichever_level_compiles_it():
    def instructions(level):
        return stretches(listing(level, "depthwise.depthwise", **WINDOW, integers=True))

    assert instructions("neon_i8mm") == instructions("neon")


def test_only_kernels_that_are_not_shared_ask_what_a_level_adds():
    question = re.compile(rb'TARGET\.(has\((?!"avx2")|byte_dot|bfloat_dot|features)')
    for module in cache.MODULES:
        if cache.level_for(LEVELS["neon_i8mm"], module) == LEVELS["neon"]:
            assert not [x for x in cache._imported_by(module) if question.search(cache._SOURCES[x])]
