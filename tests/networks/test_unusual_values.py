"""Arrays that NumPy allows and that kernels could misread."""

import numpy as np
import pytest

import manylane as ml
from tests.networks.helpers import model

BACKENDS = pytest.mark.parametrize("backends", [("cpu", "reference"), ("reference",)], ids="+".join)


def run(source, backends, **inputs):
    with ml.Runtime(threads=1) as runtime:
        return runtime.load_blocking(source, backends=backends).run(inputs)


@BACKENDS
def test_any_byte_but_zero_is_true(backends):
    source = model(
        """g (bool[N] a, bool[N] b) => (bool[N] same, bool[N] fixed, bool[N] moved, bool[N] both,
            bool[N] one, bool[N] no, int32[N] number, bool[1] every, bool[1] agreed, int64[1, M] at,
            bool[K] kinds, string[N] text, float[N] real) {
            same = Equal(a, b)
            fixed = Equal(a, constant)
            chosen = Where(b, a, b)
            moved = Equal(chosen, b)
            both = And(a, b)
            one = Xor(a, b)
            no = Not(a)
            number = Cast <to = 6> (a)
            every = ReduceMin(chosen)
            some = ReduceMax(a)
            any = ReduceMax(b)
            agreed = Equal(some, any)
            at = NonZero(a)
            kinds = Unique(a)
            text = Cast <to = 8> (a)
            half = Cast <to = 16> (a)
            real = Cast <to = 1> (half)
        }""",
        constant=np.uint8([7]).view(bool),
    )
    a, b = np.uint8([255, 0, 2, 0, 128] * 9), np.uint8([1, 0, 4, 9, 0] * 9)
    odd = run(source, backends, a=a.view(bool), b=b.view(bool))
    plain = run(source, ["reference"], a=a != 0, b=b != 0)
    assert {k: v.tolist() for k, v in odd.items()} == {k: v.tolist() for k, v in plain.items()}
    assert odd["same"][:5].tolist() == [True, True, True, False, False]
    assert odd["fixed"][:5].tolist() == [True, False, True, False, True]


DENORMALS = np.float32([1e-40, -1e-40, 1.4e-45, 1.1e-38, 0] * 8)
ON_DENORMALS = {
    "Sign(x)": np.sign,
    "Log(x)": np.log,
    "Sqrt(x)": np.sqrt,
    "Ceil(x)": np.ceil,
    "Relu(x)": lambda x: np.maximum(x, 0),
    "Mul(x, huge)": lambda x: x * 2.0**120,
    "Div(x, x)": lambda x: x / x,
    "MatMul(x, diagonal)": lambda x: x * 2.0**120,
    "LpNormalization <p = 1> (x)": lambda x: x / np.abs(x).sum(),
    "Exp(low)": lambda x: np.exp(np.full(x.shape, -90.0)),
}


@BACKENDS
def test_denormals_count_at_their_value(backends):
    names = [f"y{number}" for number in range(len(ON_DENORMALS))]
    layers = " ".join(map("{} = {}".format, names, ON_DENORMALS))
    source = model(
        f"""g (float[40] x) => (bool[40] nonzero, {", ".join(f"float[40] {y}" for y in names)}) {{
            nonzero = Cast <to = 9> (x)  low = Sub(x, ninety)  {layers}
        }}""",
        huge=np.float32(2.0**120),
        diagonal=np.eye(40, dtype=np.float32) * 2.0**120,
        ninety=np.float32(90),
    )
    nonzero, *results = run(source, backends, x=DENORMALS).values()
    np.testing.assert_array_equal(nonzero, DENORMALS != 0)
    for result, (text, exact) in zip(results, ON_DENORMALS.items(), strict=True):
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(result, exact(DENORMALS.astype(float)), 1e-5, err_msg=text)
