"""The planner's machine code computes what Python would, for any function of numbers."""

import math
import operator
from random import Random

import numpy as np
import pytest

from manylane.assembly.blueprints import draw_up
from manylane.backends.cpu.backend import CpuBackend
from manylane.backends.cpu.ops.movement.records import CopyStep
from manylane.backends.cpu.toolchain.linker import link
from manylane.backends.native.operands import Operand
from manylane.backends.native.tape import Tape
from manylane.errors import ModelError
from manylane.executable import layout
from manylane.tracing import Trace, branching, maximum, minimum, require, single, when, where
from manylane.vm.plan import Planner

BYTE = np.dtype(np.uint8)
ANY = -(2**63), 2**63 - 1


def planner(function, *bounds):
    """`function(tape, *words)` gives the numbers that come out as the shape of the one output."""
    trace = Trace()
    tape, words = Tape(trace), [trace.argument(each) for each in bounds]
    with trace.active():
        output = Operand("", BYTE, ())
        output.shape = tuple(function(tape, *words))
    return Planner(draw_up(tape, [output], [len(words)], f"{len(words)}q"), 0, link)


def answer(made, *arguments):
    return made.plan(arguments).shapes[0]


def branch(a, b):
    if a < b:
        return a + 1 if a % 2 else b * 3
    return 7 if a == b or not b else a - b


OPERATIONS = [
    *[operator.add, operator.sub, operator.mul] * 2,
    *[minimum, maximum, operator.lt, operator.le, operator.eq, operator.ne],
    lambda a, b: where(b, a // where(b, b, 1), 0),
    lambda a, b: a % maximum(b, 1),
    lambda a, b: a * maximum(b, 1) * 6 // (maximum(b, 1) * 3),
    lambda a, b: a + 5 - (a + 2) + abs(-b),
    lambda a, b: where((a > 0) & (b != 3) | (a == -1), a, b),
    lambda a, b: math.floor(a * 0.3 + b / 7),
    lambda a, b: math.ceil(single(a * 0.7)) + math.trunc(minimum(b / 4, 2.5)),
    lambda a, b: branching(lambda: branch(a, b)),
]


@pytest.mark.parametrize("seed", range(60))
def test_random_arithmetic(seed):
    def function(_, *arguments):
        rng, values = Random(seed), [*arguments, 0, 1, -3]
        for _ in range(14):
            values.append(rng.choice(OPERATIONS)(rng.choice(values), rng.choice(values[::2])))
        return values

    bounds, rng = [(0, 40), (-9, 9), ANY, (0, 1)], Random(seed)
    made = planner(function, *bounds)
    for _ in range(40):
        arguments = [rng.randint(max(low, -20), min(high, 40)) for low, high in bounds]
        with Trace().active():
            assert answer(made, *arguments) == tuple(function(None, *arguments))


def test_a_branch_that_raises_becomes_a_check_with_the_same_words():
    def rule(a, b):
        if a > 3 and b % a:
            raise ModelError(f"{{{b:,}}} is no multiple of {[a]}, but {b / a:.1f} times it")
        return b // maximum(a, 1)

    made = planner(lambda _, a, b: [branching(lambda: rule(a, b))], ANY, ANY)
    assert [answer(made, *each) for each in [(2, 7), (5, 20)]] == [(3,), (4,)]
    with pytest.raises(ModelError, match=r"^\{1,001\} is no multiple of \[5\], but 200.2 times it"):
        made.plan((5, 1001))


def test_an_if_outside_branching_is_a_guard():
    made = planner(lambda _, a: [a * 2 if a > 4 else 0], ANY)
    assert (answer(made, 5), made.plan([4])) == ((10,), None)


def test_overflow_is_refused_only_where_it_counts():
    def function(_, a, b):
        for _ in when(b):
            require(a * a - a * (a - 1) < 2**62, lambda: "never")
        return [where(a < 100, a * a, 0)]

    made = planner(function, ANY, ANY)
    assert (answer(made, 2**40, 0), answer(made, 9, 1)) == ((0,), (81,))
    with pytest.raises(ModelError, match="past the limit of 64 bits"):
        made.plan((2**40, 1))


@pytest.mark.parametrize("count", [12, 400])
def test_buffers_that_are_alive_together_never_overlap(count):
    """So many that some are born into a crowd, and so few that none is."""
    rng, backend = Random(count), CpuBackend()
    backend.load([])
    reads = [rng.randrange(max(at - count // 2, 0), at + 1) for at in range(count)]

    def function(tape, *sizes):
        made = [tape.allocate([sizes[at % 5] + at % 3], BYTE) for at in range(count + 1)]
        for at, source in enumerate(reads, 1):
            tape.emit(backend._copy, 1, CopyStep(made[source], made[at], 0, 0))
        for each in made[: count // 2]:
            tape.emit(backend._copy, 1, CopyStep(each, each, 0, 0))
        return []

    made = planner(function, *[(0, 10**6)] * 5)
    blueprint, starts = made.blueprint, made.blueprint.steps[:, layout.STEP_PARAMETERS] // 8
    for _ in range(10):
        plan = made.plan([rng.choice([0, 1, 64, 1000, 77_777]) for _ in range(5)])
        spans = {}
        for _, position, _, buffer in blueprint.pointers.tolist():
            place = plan._words[made.tape_offset // 8 + position] % (1 << layout.OFFSET_BITS)
            end = place + plan._words[blueprint.buffers[buffer, layout.SIZE]]
            step = starts.searchsorted(position, "right")
            spans.setdefault(buffer, [place, end, step, step])[3] = step
        low, high, first, last = np.array([*spans.values()]).T
        together = (first[:, None] <= last) & (first <= last[:, None])
        overlap = np.maximum(low[:, None], low) < np.minimum(high[:, None], high)
        assert not np.triu(together & overlap, 1).any()
        assert high.max() <= plan.arena_bytes < (high - low + layout.ALIGNMENT).sum()
        assert not (low % layout.ALIGNMENT).any()
