"""Real models that carry state, beside ONNX Runtime with that state passed by hand."""

from collections import Counter

import numpy as np
import onnxruntime
import pytest

import manylane as ml
from tests import zoo

PROMPT = [1, 4093, 198, 1780, 314, 260, 3575, 282, 4649, 47, 2, 198, 1, 520, 9531, 198]


@pytest.fixture
def runtime():
    with ml.Runtime(threads=2) as runtime:
        yield runtime


def by_hand(path, renamed):
    """Gives a function that runs the oracle, and the state that it keeps."""
    session, state = onnxruntime.InferenceSession(path), {}
    names = [output.name for output in session.get_outputs()]

    def run(feed):
        first, *others = session.run(None, feed | state)
        state.update({renamed(k): v for k, v in zip(names[1:], others, strict=True) if v.size})
        return first

    return run, state


def past(name):
    return name.replace("present", "past_key_values")


def empty_caches(heads, names):
    return {name: np.zeros((1, heads, 0, 64), np.float32) for name in names}


def assert_nothing_is_copied_for_each_layer(net, growing):
    """It is one segment, whose caches grow in place and are read where they are."""
    program = net._version.model.program
    assert {layer.backend for layer in net.layers} == {"cpu"}
    assert program.body.plan_bytes < 2 << 20
    outputs = program.executable.body.blueprints[0].outputs
    assert sum(output.extends is not None for output in outputs) == growing
    ops = Counter(layer.op for layer in net.layers)
    assert ops["Softmax"] == 0 and max(ops["Expand"], ops["Where"]) <= 2


def test_silero_carries_its_state(runtime):
    net = runtime.load_blocking(path := zoo.path("silero_vad_f32.onnx"), state="auto")
    oracle, state = by_hand(path, lambda _: "state")
    state["state"] = np.zeros((2, 1, 128), np.float32)
    with net.create_working_memory() as handle:
        for frame in np.random.default_rng(0).normal(0, 0.2, (8, 1, 576)).astype(np.float32):
            feed = {"input": frame, "sr": np.array(16000)}
            np.testing.assert_allclose(net.run(feed, handle=handle)[0], oracle(feed), atol=1e-5)
        np.testing.assert_allclose(handle.get_state()["state"], state["state"], atol=1e-4)


def test_whispers_merged_decoder_keeps_what_its_first_run_computes(runtime):
    path = zoo.exported("whisper/decoder_model_merged.onnx")
    net, (oracle, state) = runtime.load_blocking(path, state="auto"), by_hand(path, past)
    assert_nothing_is_copied_for_each_layer(net, growing=8)
    heard = np.random.default_rng(0).normal(size=(1, 1500, 384)).astype(np.float32)
    with net.create_working_memory() as handle:
        state |= empty_caches(6, handle.get_state())
        ids = [50258, 50259, 50359]
        for step in range(4):
            feed = {"input_ids": np.array([ids]), "encoder_hidden_states": heard}
            feed["use_cache_branch"] = np.array([step > 0])
            expected = oracle(feed)
            logits, ids = net.run(feed, handle=handle)[0], [expected[0, -1].argmax()]
            np.testing.assert_allclose(logits, expected, atol=2e-3)
            assert logits[0, -1].argmax() == ids[0]


def test_whispers_decoder_with_past_is_given_its_first_caches(runtime):
    path = zoo.exported("whisper/decoder_with_past_model.onnx")
    net, (oracle, state) = runtime.load_blocking(path, state="auto"), by_hand(path, past)
    assert_nothing_is_copied_for_each_layer(net, growing=8)
    rng = np.random.default_rng(0)
    feed = {x.name: rng.normal(size=(1, 6, 1500, 64)).astype(np.float32) for x in net.inputs[1:]}
    with net.create_working_memory() as handle:
        state |= {x: rng.normal(size=(1, 6, 3, 64)).astype(np.float32) for x in handle.get_state()}
        handle.set_state(state)
        for token in (400, 370, 452):
            feed["input_ids"] = np.array([[token]])
            np.testing.assert_allclose(net.run(feed, handle=handle)[0], oracle(feed), atol=2e-3)


@pytest.mark.parametrize("name", ["smollm2_f32", "smollm2_int4"])
def test_smollm2_gives_the_oracles_greedy_tokens(runtime, name):
    path = zoo.exported(f"{name}/model.onnx")
    net, (oracle, state) = runtime.load_blocking(path, state="auto"), by_hand(path, past)
    assert {layer.backend for layer in net.layers} == {"cpu"}
    if name == "smollm2_f32":
        assert_nothing_is_copied_for_each_layer(net, growing=60)
    with net.create_working_memory() as handle:
        state |= empty_caches(3, handle.get_state())
        ids, length = PROMPT, 0
        for _ in range(24 if name == "smollm2_f32" else 6):
            positions, length = np.arange(length, length + len(ids)), length + len(ids)
            feed = {"input_ids": np.array([ids]), "attention_mask": np.ones((1, length), np.int64)}
            feed |= {x.name: positions[None] for x in net.inputs if x.name == "position_ids"}
            ids = [oracle(feed)[0, -1].argmax()]
            assert net.run(feed, handle=handle)[0][0, -1].argmax() == ids[0]
