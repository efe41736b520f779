"""A replay gives what the recorded function would, or nothing."""

import contextlib
from functools import partial

import numpy as np
import pytest

from manylane.derivations import Unrecordable, derivation, record

FIRST, SECOND = np.random.default_rng(0).random((2, 20))


def replayed(function, first=FIRST, second=SECOND):
    script, _ = record(lambda weights, _: [function(*weights)], [first])
    values = script.replay([second])
    return values and script.finish(values, np.copy)[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: 2 - x.reshape(4, 5).T ** 0.5,
        lambda x: np.concatenate([x[::2], np.ones(3) * x.max()]),
        lambda x: np.stack(np.split(x, 4)[::-1]),
        lambda x: np.stack([each + 1 for each in x]),
        lambda x: -x if isinstance(x, np.ndarray) and (x < 2).all() else x,
        derivation(lambda x: np.array(x.tolist()[::-1])),
    ],
)
def test_arithmetic_is_repeated(function):
    np.testing.assert_array_equal(replayed(function), function(SECOND))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x[0] == FIRST[0] else -x,
        lambda x: x * x[0].item(),
        lambda x: x * float(x[0]),
        lambda x: np.array(x[:3]),
        lambda x: f"{x[0]}",
        lambda x: {x[0]: 1},
        lambda x: len(x[x >= FIRST]),
        lambda x: [*range(20)][x.argmax()],
    ],
)
def test_a_decision_that_turns_out_otherwise_ends_the_replay(function):
    assert replayed(function) is None
    assert replayed(function, second=FIRST.copy()) is not None


def test_a_pinned_value_is_compared_by_its_bits():
    assert replayed(lambda x: [x.item()], np.zeros(1), -np.zeros(1)) is None
    assert replayed(lambda x: [x.item()], np.full(1, np.nan), np.full(1, np.nan))


def test_an_array_that_changes_after_a_step_is_replayed_as_it_was():
    def function(x):
        y = x + (ones := np.ones(20))
        ones[:] = 5
        return y

    np.testing.assert_array_equal(replayed(function), SECOND + 1)


@pytest.mark.parametrize(
    "misuse",
    [
        np.asarray,
        lambda x: x.flat[0],
        lambda x: x.ctypes.data,
        lambda x: x.copy().sort(),
        lambda x: x.copy().__imul__(2),
        lambda x: np.copyto(np.empty(20), x),
        lambda x: np.add(x, 1, out=np.empty(20)),
        lambda x: np.empty(20).__setitem__(..., x),
        lambda x: derivation(lambda hidden, _: hidden())(partial(np.negative, x), x),
        lambda x: np.linalg.cholesky(-x[:1, None]),
    ],
)
def test_what_cannot_be_repeated_spoils_the_recording_even_if_it_is_caught(misuse):
    def function(x):
        with contextlib.suppress(Exception):
            misuse(x)

    with pytest.raises(Unrecordable):
        replayed(function)


def test_what_is_kept_comes_back_as_its_twin():
    def build(weights, keep):
        return [keep(weights[0] * 2), {"plain": keep(np.ones(3))}]

    script, recorded = record(build, [FIRST])
    for values, weights in [(recorded, FIRST), (script.replay([SECOND]), SECOND)]:
        assert script.finish(values, np.sum) == [(weights * 2).sum(), {"plain": 3}]
