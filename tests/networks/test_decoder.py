import numpy as np
import pytest

import manylane as ml
from tests.networks.decoder import VOCABULARY, decoder, request
from tests.networks.helpers import agree, assert_close, model, noise, oracle


@pytest.fixture(scope="module")
def network():
    with ml.Runtime(threads=2) as runtime:
        yield runtime.load_blocking(decoder())


def tokens(*shape):
    return np.random.default_rng(shape).integers(0, VOCABULARY, shape)


def test_kernels_do_all_the_work(network):
    assert {layer.backend for layer in network.layers} == {"cpu"}
    ops = [layer.op for layer in network.layers]
    assert (ops.count("Attention"), ops.count("Expand")) == (2, 0)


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


def test_with_state_attention_reads_the_caches_where_they_grow():
    with ml.Runtime(threads=1) as runtime:
        executable = runtime.load_blocking(
            decoder(), state="auto"
        )._version.model.program.executable
    assert [output.extends for output in executable.body.blueprints[0].outputs] == [
        None,
        2,
        3,
        4,
        5,
    ]
    presents = [[f"present_k{layer}", f"present_v{layer}"] for layer in range(2)]
    attentions = [layer for layer in executable.details if layer["op"] == "Attention"]
    assert [[x["name"] for x in layer["inputs"][1:3]] for layer in attentions] == presents
    shapes = [x["shape"][1:] for layer in attentions for x in layer["inputs"][1:3]]
    assert shapes == [["B", 2, 16]] * 4


def cut_masks():
    """Two layers that each cut the mask to their own keys, as optimum's do."""
    layers = "".join(
        f"""
        end{n} = Shape <start = 1> (scores{n})
        cut{n} = Slice(mask, zero, end{n}, one)
        hidden{n} = Not(cut{n})
        bias{n} = Where(hidden{n}, lowest, nothing)
        y{n} = Add(scores{n}, bias{n})
        """
        for n in range(2)
    )
    text = f"""masks (bool[L, T] mask, float[L, T] scores0, float[L, T] scores1)
        => (float[L, T] y0, float[L, T] y1) {{ {layers} }}"""
    return model(text, zero=[0], one=[1], lowest=np.float32(-9), nothing=np.float32(0))


def test_a_mask_that_each_layer_cuts_becomes_a_bias_once():
    lengths = [(9, 9, 9), (9, 4, 9), (9, 1, 0), (1, 5, 3)]
    agree(
        cut_masks(), *[(noise(3, a) > 0, noise(3, b, seed=1), noise(3, c)) for a, b, c in lengths]
    )
    with ml.Runtime(threads=1) as runtime:
        network = runtime.load_blocking(cut_masks())
        readers = [x for x in network._version.model.program.executable.details if x["inputs"]]
        assert sum(x["inputs"][0]["dtype"] == "bool" for x in readers) == 1


def test_a_cut_that_takes_all_is_no_copy():
    with ml.Runtime(threads=1) as runtime:
        network, arenas = runtime.load_blocking(cut_masks()), []
        for keys in (1000, 999):
            scores = noise(3, keys)
            network.run({"mask": noise(3, 1000) > 0, "scores0": scores, "scores1": scores})
            arenas.append(network._version.model.program.body.last[1].arena_bytes)
    assert arenas[0] + 3 * 999 * 4 <= arenas[1] + 64
