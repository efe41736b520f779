"""What only `python -m tools.emulate` runs."""

import asyncio
import mmap
import os
import pickle
from pathlib import Path

import pytest

import manylane as ml
from manylane.backends.cpu.isa import LEVELS, current_target
from tests.emulated.recording import MODELS
from tests.models import checks

LEVEL = os.environ.get("MANYLANE_EMULATED_LEVEL")
pytestmark = pytest.mark.skipif(not LEVEL, reason="this core is not emulated")


def recorded(name):
    file = Path(os.environ["MANYLANE_ANSWERS"], name)
    if not file.exists():
        pytest.skip("the host has no model zoo")
    return pickle.loads(file.read_bytes())


def assert_agree(outputs, expected):
    for ours, theirs in zip(outputs.values(), expected, strict=True):
        check = checks.assert_within_a_step if ours.itemsize == 1 else checks.assert_close
        check(ours, theirs, "")


def test_the_core_is_what_was_asked_for():
    assert current_target() == LEVELS[LEVEL]
    assert int(os.environ["QEMU_PAGESIZE"]) == mmap.PAGESIZE


@pytest.mark.parametrize("name", MODELS)
async def test_a_model_gives_its_answer_to_several_callers(name):
    path, feed, expected = recorded(name)
    async with ml.Runtime(threads=2) as runtime:
        net = await runtime.load(path)
        for outputs in await asyncio.gather(*[net.infer(feed) for _ in range(3)]):
            assert_agree(outputs, expected)


@pytest.mark.parametrize("is_cached", [False, True])
def test_weights_are_evicted_and_restored_in_whole_pages(is_cached, tmp_path):
    models = [recorded(name) for name in MODELS[1:3]]
    cache = tmp_path if is_cached else None
    with ml.Runtime(threads=1, network_cache=cache) as runtime:
        for path, feed, _ in models:
            runtime.load_blocking(path).run(feed)
        sizes = [each.weight_bytes for each in runtime.stats().networks]
        budget = runtime.stats().working_bytes + max(sizes)
    with ml.Runtime(threads=1, memory_budget=budget, network_cache=cache) as runtime:
        nets = [runtime.load_blocking(path) for path, *_ in models]
        for net, (_, feed, expected) in [*zip(nets, models, strict=True)] * 2:
            assert_agree(net.run(feed), expected)
        assert any(each.evictions for each in runtime.stats().networks)
