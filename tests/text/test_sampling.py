import numpy as np
import pytest

from manylane import ModelError
from manylane.text.sampling import Sampler

DRAWS = 4000


def by_sorting(logits, temperature, top_p, top_k):
    order = np.argsort(-logits, kind="stable")[:top_k]
    weights = np.exp((logits[order] - logits.max()).astype(float) / temperature)
    weights *= np.cumsum(weights) - weights < (top_p or 1) * weights.sum()
    probabilities = np.zeros(len(logits))
    probabilities[order] = weights / weights.sum()
    return probabilities


@pytest.mark.parametrize(
    "settings",
    [(1, None, None), (0.5, 0.9, None), (2, 0.2, None), (1.5, None, 7), (3, 0.6, 20), (1, 1, 9999)],
    ids=str,
)
def test_draws_follow_the_distribution(settings):
    logits = (3 * np.random.default_rng(1).normal(size=1300)).astype(np.float32)
    logits[::5] = -np.inf
    sampler, expected = Sampler(*settings, 0), DRAWS * by_sorting(logits, *settings)
    counts = np.bincount([sampler.choose(logits) for _ in range(DRAWS)], minlength=len(logits))
    assert not counts[expected == 0].any()
    assert (abs(counts - expected) < 4.5 * np.sqrt(expected) + 3).all()
    assert abs(np.cumsum(counts - expected)).max() < 2 * np.sqrt(DRAWS)


@pytest.mark.parametrize(
    "settings", [(0, None, None), (1e-300, None, None), (1e300, None, 1), (5, 1e-300, None)]
)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_extremes_give_the_likeliest_token(settings, dtype):
    logits = np.random.default_rng(0).normal(size=150_000).astype(dtype)
    logits[[5, 149_999]] = np.finfo(dtype).min, 6
    with np.errstate(all="raise"):
        assert Sampler(*settings, None).choose(logits) == 149_999


def test_top_k_keeps_no_more_than_k_of_equal_logits():
    sampler, logits = Sampler(1, None, 3, 0), np.zeros(1000, np.float32)
    logits[700] = 0.1
    assert {sampler.choose(logits) for _ in range(200)} == {0, 1, 700}


@pytest.mark.parametrize("logits", [[1, np.nan, 2], [1, np.inf], [-np.inf] * 2])
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_are_the_models_fault(logits, temperature):
    with pytest.raises(ModelError, match="not finite"):
        Sampler(temperature, None, None, 0).choose(np.float32(logits))
