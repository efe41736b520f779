import numpy as np
import pytest

import manylane as ml
from tests.networks.decoder import VOCABULARY, decoder, request
from tests.networks.helpers import assert_close, oracle


@pytest.fixture(scope="module")
def network():
    with ml.Runtime(threads=2) as runtime:
        yield runtime.load_blocking(decoder())


def tokens(*shape):
    return np.random.default_rng(shape).integers(0, VOCABULARY, shape)


def test_kernels_do_all_the_work(network):
    assert {layer.backend for layer in network.layers} == {"cpu"}
    assert [layer.op for layer in network.layers].count("Attention") == 2


@pytest.mark.parametrize(("batch", "prompt"), [(1, 1), (1, 19), (3, 5)])
def test_greedy_decoding_agrees_at_every_token(network, batch, prompt):
    session, feed = oracle(decoder()), request(tokens(batch, prompt))
    for _ in range(40):
        logits, *caches = answer = list(network.run(feed).values())
        assert_close(answer, session.run(None, feed))
        feed = request(logits[:, -1:].argmax(-1), caches)


def test_a_prompt_in_pieces_equals_the_whole(network):
    ids, caches, pieces = tokens(2, 45), None, []
    for piece in np.split(ids, [1, 8, 9, 42], axis=1):
        logits, *caches = network.run(request(piece, caches)).values()
        pieces.append(logits)
    assert_close([np.concatenate(pieces, 1), *caches], network.run(request(ids)).values())


def test_masked_tokens_have_no_effect(network):
    ids, mask = tokens(1, 12), np.ones((1, 12), np.int64)
    mask[:, 2:5] = 0
    others = np.where(mask, ids, (ids + 1) % VOCABULARY)
    first, second = (network.run(request(each, mask=mask))[0] for each in (ids, others))
    np.testing.assert_array_equal(first[:, 5:], second[:, 5:])
    assert not np.allclose(first[:, 2:5], second[:, 2:5])


def test_caches_and_masks_that_do_not_fit_are_refused(network):
    _, *caches = network.run(request(tokens(2, 4))).values()
    good = request(tokens(2, 1), caches)
    for change in (
        {"past_v1": caches[3][:, :, :3]},
        {"past_k1": caches[2][:1]},
        {"mask": np.ones((2, 4), np.int64)},
        {"ids": np.array([[0], [VOCABULARY]])},
    ):
        with pytest.raises(ml.InputError):
            network.run(good | change)
    assert_close(network.run(good).values(), oracle(decoder()).run(None, good))
