import numpy as np
import pytest

from manylane.errors import InputError
from tests.cpu.harness import check, noise, program, run_guarded


@pytest.mark.parametrize("count", [1, 2, 7, 1000])
@pytest.mark.parametrize("given", [np.int32, np.int64, np.float32])
@pytest.mark.parametrize("result", [np.int64, np.float32])
def test_lookups(count, given, result):
    rng = np.random.default_rng(count)
    keys, x = (rng.integers(-count, count, n).astype(given) for n in (count, (3, 700)))
    values = noise(count + 1, dtype=result)
    check(lambda g, x: g.Lookup(x, keys=keys, values=values), x, tolerance=0)


def test_every_nan_is_one_key_and_so_are_both_zeros():
    keys, values = np.float32([-np.nan, -0.0, np.inf]), np.arange(4)
    x = np.float32([np.nan, -np.nan, 0, -0.0, np.inf, -np.inf])
    (y,) = check(lambda g, x: g.Lookup(x, keys=keys, values=values), x)
    assert y.tolist() == [0, 0, 1, 1, 2, 3]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_strict_lookup_names_the_element(backend):
    inputs, tables = [np.array([1, 0, 5])], {"keys": np.arange(2), "values": np.arange(3)}
    compiled = program(lambda g, x: g.Lookup(x, **tables, strict=1), inputs, backend)
    with pytest.raises(InputError, match="element 2 is not one of the categories"):
        run_guarded(compiled, inputs, at_end=True)


@pytest.mark.parametrize("shape", [(0,), (1,), (9,), (0, 4), (3, 0), (70, 11), (2, 4100)])
@pytest.mark.parametrize(("mode", "skips"), [("TF", 0), ("IDF", 2), ("TFIDF", 12)])
def test_counting_grams(shape, mode, skips):
    rng = np.random.default_rng(0)
    pool = [0, 2, 3, *[0, 1, 1, 0, 3, 3, 2, 4], *[0, 1, 2, 4, 4, 4]]
    attributes = {"pool_int64s": pool, "ngram_counts": [0, 3, 11], "mode": mode}
    attributes |= {"ngram_indexes": (rng.permutation(9) * 4).tolist(), "max_skip_count": skips}
    attributes |= {"min_gram_length": 1, "max_gram_length": 3, "weights": noise(9).tolist()}
    check(lambda g, x: g.TfIdfVectorizer(x, **attributes), rng.integers(-1, 6, shape))
