import numpy as np
import pytest

from manylane.errors import InputError
from tests.cpu.cases import generators, random_shape, random_tensor
from tests.cpu.harness import check, noise, program, run_guarded
from tests.cpu.test_gather import indices_into

REDUCTIONS = ["none", "add", "mul", "max", "min"]


def exact(op, x, indices, updates, **attributes):
    def build(g, *inputs):
        return getattr(g, op)(*inputs, **attributes)

    check(build, x, indices, updates, tolerance=0, known_axes=int(op == "ScatterND"))


def like(rng, x, shape):
    return np.asarray(rng.choice(x.ravel(), shape))


def test_random_tuples():
    for rng in generators(30):
        x = random_tensor(rng, random_shape(rng, most=5000, empty=0))
        lengths = np.array(x.shape[: rng.integers(1, x.ndim + 1)])
        shape = tuple(random_shape(rng, 0, 2, most=300))
        updates = like(rng, x, shape + x.shape[lengths.size :])
        exact("ScatterND", x, indices_into(rng, lengths, (*shape, lengths.size)), updates)


def test_random_elements():
    for rng in generators(30):
        x = random_tensor(rng, random_shape(rng, most=5000, empty=0))
        axis = int(rng.integers(-x.ndim, x.ndim))
        shape = [rng.integers(1, length + 1) for length in x.shape]
        shape[axis] = rng.integers(0, 20)
        indices = indices_into(rng, x.shape[axis], shape)
        exact("ScatterElements", x, indices, like(rng, x, shape), axis=axis)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(("count", "width"), [(40_000, 1), (30, 37), (300, 4099), (0, 3)])
def test_repeated_indices_go_in_order(reduction, count, width):
    rng = np.random.default_rng(0)
    x, updates = noise(9, width), 1 + noise(count, width) / 100
    x[0, 0] = updates[-1:, -1] = np.nan
    exact("ScatterND", x, indices_into(rng, 9, (count, 1)), updates, reduction=reduction)
    exact("ScatterElements", x, indices_into(rng, 9, updates.shape), updates, reduction=reduction)


@pytest.mark.parametrize("bad", [20, -21, 2**40])
@pytest.mark.parametrize(
    ("op", "shape", "updates"),
    [
        ("ScatterND", (20, 20), (19,)),
        ("ScatterND", (20, 20, 0), (19, 0)),
        ("ScatterElements", (20, 20), (19, 2)),
    ],
)
def test_a_bad_index_is_named(op, shape, updates, bad):
    inputs = [noise(*shape), np.zeros((19, 2), np.int64), noise(*updates)]
    inputs[1][-1, -1] = bad
    compiled = program(lambda g, *xs: getattr(g, op)(*xs), inputs, "cpu")
    with pytest.raises(InputError, match=rf"index {bad} in 'x1' is out of range \[-20, 19\]"):
        run_guarded(compiled, inputs, at_end=True)
