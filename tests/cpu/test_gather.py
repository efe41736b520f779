import numpy as np
import pytest

from manylane.errors import InputError
from tests.cpu.cases import generators, random_shape, random_tensor
from tests.cpu.harness import check, noise, program, run_guarded


def indices_into(rng, length, shape):
    return np.asarray(rng.integers(-length, length, shape), [np.int32, np.int64][rng.integers(2)])


def exact(op, x, indices, **attributes):
    build = lambda g, x, i: getattr(g, op)(x, i, **attributes)  # noqa: E731
    check(build, x, indices, tolerance=0, known_axes=int(op == "GatherND"))


def test_random_gathers():
    for rng in generators(50):
        x = random_tensor(rng, random_shape(rng, most=5000, empty=0))
        axis = int(rng.integers(-x.ndim, x.ndim))
        indices = indices_into(rng, x.shape[axis], random_shape(rng, 0, 2, most=70))
        exact("Gather", x, indices, axis=axis)


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("indices", [2, -1, [1, 2, 3], [-2, -1], [-1, 0], [*range(0, 24, 2)] * 2])
def test_constant_indices(indices, axis):
    check(lambda g, x: g.Gather(x, indices, axis=axis), noise(24, 25, 26), tolerance=0)


def test_long_rows_and_many_indices():
    rng = np.random.default_rng(0)
    exact("Gather", noise(4, 5000), indices_into(rng, 4, 3))
    exact("Gather", noise(9, 50), indices_into(rng, 50, 4099), axis=1)


def test_random_elements():
    for rng in generators(30):
        x = random_tensor(rng, random_shape(rng, most=5000, empty=0))
        axis = int(rng.integers(-x.ndim, x.ndim))
        shape = [rng.integers(1, length + 1) for length in x.shape]
        shape[axis] = rng.integers(0, 20)
        exact("GatherElements", x, indices_into(rng, x.shape[axis], shape), axis=axis)


def test_random_tuples():
    for rng in generators(30):
        x = random_tensor(rng, random_shape(rng, most=5000, empty=0))
        first = int(rng.integers(x.ndim))
        lengths = np.array(x.shape[first : rng.integers(first, x.ndim) + 1])
        shape = (*x.shape[:first], *random_shape(rng, 0, 2, most=20), lengths.size)
        exact("GatherND", x, indices_into(rng, lengths, shape), batch_dims=first)


@pytest.mark.parametrize("bad", [20, -21, 2**40])
@pytest.mark.parametrize(
    ("op", "shape", "attributes"),
    [
        ("Gather", (20, 20), {"axis": 0}),
        ("Gather", (20, 20), {"axis": 1}),
        ("Gather", (20, 0), {"axis": 0}),
        ("GatherElements", (20, 20), {"axis": 1}),
        ("GatherND", (20, 20), {}),
    ],
)
def test_a_bad_index_is_named(op, shape, attributes, bad):
    inputs = [noise(*shape), np.zeros((19, 2), np.int64)]
    inputs[1][-1, -1] = bad
    compiled = program(lambda g, x, i: getattr(g, op)(x, i, **attributes), inputs, "cpu")
    with pytest.raises(InputError, match=rf"index {bad} in 'x1' is out of range \[-20, 19\]"):
        run_guarded(compiled, inputs, at_end=True)


@pytest.mark.parametrize("scale_axis", [None, 0, 1, 2])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_quantized_table_is_gathered_first(axis, scale_axis):
    table = noise(30, 20, 10, dtype=np.int8)
    shape = () if scale_axis is None else (table.shape[scale_axis],)
    levels = np.abs(noise(*shape)), noise(*shape, dtype=np.int8)

    def build(g, indices):
        return g.Gather(
            g.DequantizeLinear(table, *levels, axis=scale_axis or 0), indices, axis=axis
        )

    check(build, indices_into(np.random.default_rng(0), 20, (2, 7)), tolerance=0, ops=["Gather"])
