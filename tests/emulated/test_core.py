"""What only `python -m tools.emulate` runs."""

import asyncio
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


@pytest.mark.parametrize("name", MODELS)
async def test_a_model_gives_its_answer_to_several_callers(name):
    path, feed, expected = recorded(name)
    async with ml.Runtime(threads=2) as runtime:
        net = await runtime.load(path)
        for outputs in await asyncio.gather(*[net.infer(feed) for _ in range(3)]):
            assert_agree(outputs, expected)
