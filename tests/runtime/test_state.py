"""State on working memory handles."""

import asyncio
import gc

import numpy as np
import pytest
from onnx import TensorProto, helper

import manylane as ml
from tests.networks import decoder
from tests.networks.helpers import model
from tests.runtime import helpers as h

SUM = {"before": "after"}


def accumulator(seed=0):
    """after = before + table[ids], and y = -after. An id out of range fails."""
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["x"]),
        helper.make_node("Add", ["before", "x"], ["after"]),
        helper.make_node("Neg", ["after"], ["y"]),
    ]
    inputs = [h.info("before"), h.info("ids", TensorProto.INT64, ["rows"])]
    return h.model(nodes, inputs, [h.info("after"), h.info("y")], table=h.weights(seed))


def total(*ids, seed=0):
    return h.weights(seed)[list(ids)].sum(0, keepdims=True)


def add(net, handle, index, **keywords):
    return -net.run(np.array([index]), handle=handle, **keywords)["y"]


def journal():
    """A cache that grows along its middle axis, and a check that comes after it is written."""
    text = """journal (float[B, N, 256] x, int64[1] at, float[B, P, 256] past)
        => (float[B, 1, 256] y, float[B, T, 256] present) {
        present = Concat <axis = 1> (past, x)
        y = Gather <axis = 1> (present, at)
    }"""
    return model(text)


def entry(seed, count=1, at=0):
    return {"x": h.rows(seed, count)[None], "at": np.array([at])}


@pytest.fixture
def runtime():
    with ml.Runtime(threads=2) as runtime:
        yield runtime


@pytest.mark.parametrize("backends", [["cpu", "reference"], ["reference"]])
def test_each_handle_carries_its_own_state(runtime, backends):
    net = runtime.load_blocking(accumulator(), state=SUM, backends=backends)
    assert [each.name for each in (*net.inputs, *net.outputs)] == ["ids", "y"]
    first, second = net.create_working_memory(), net.create_working_memory()
    assert np.array_equal(add(net, first, 1), total(1))
    assert np.array_equal(add(net, second, 2), total(2))
    assert np.array_equal(add(net, first, 3), total(1, 3))
    for _ in range(2):
        assert np.array_equal(add(net, None, 4), total(4))
    twin = first.fork()
    first.reset()
    assert np.array_equal(add(net, first, 5), total(5))
    assert np.array_equal(add(net, twin, 6), total(1, 3, 6))
    assert list(net.run(np.array([0]), handle=twin)) == ["y"]


def test_without_the_keyword_nothing_changes(runtime):
    net = runtime.load_blocking(accumulator())
    assert [each.name for each in net.inputs] == ["before", "ids"]
    with net.create_working_memory() as handle:
        handle.reset()
        handle.set_state(handle.fork().get_state())
        assert handle.get_state() == {}


@pytest.mark.parametrize("backends", [["cpu", "reference"], ["reference"]])
def test_a_stream_moves_to_another_runtime_as_copies(runtime, backends):
    net = runtime.load_blocking(journal(), state="auto")
    handle = net.create_working_memory()
    assert handle.get_state()["past"].shape == (1, 0, 256)
    net.run(entry(1, 3), handle=handle)
    state = handle.get_state()
    assert np.array_equal(state["past"], h.rows(1, 3)[None])
    with ml.Runtime(threads=1) as other:
        twin = other.load_blocking(journal(), state="auto", backends=backends)
        moved = twin.create_working_memory()
        moved.set_state({"past": np.asfortranarray(state["past"])})
        state["past"][:] = 7
        for each, its in ((net, handle), (twin, moved)):
            assert np.array_equal(each.run(entry(2, at=2), handle=its)[0][0], h.rows(1, 3)[2:])
            assert np.array_equal(its.get_state()["past"][0, 3:], h.rows(2))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({}, "missing"),
        ({"before": h.rows(), "other": h.rows()}, "unknown"),
        ({"before": np.zeros((1, 3), np.float32)}, "shape"),
        ({"before": np.zeros((1, 256))}, "float32"),
        ([h.rows()], "dict"),
    ],
)
def test_a_state_that_does_not_fit_is_not_set(runtime, arrays, message):
    net = runtime.load_blocking(accumulator(), state=SUM)
    add(net, handle := net.create_working_memory(), 1)
    with pytest.raises(ml.InputError, match=message):
        handle.set_state(arrays)
    assert np.array_equal(handle.get_state()["before"], total(1))


def test_a_cache_grows_where_it_is_and_moves_when_it_must(runtime):
    net = runtime.load_blocking(journal(), state="auto")
    handle, places = net.create_working_memory(), set()
    for seed in range(40):
        net.run(entry(seed, 20), handle=handle)
        places.add(handle._state.values[0].ctypes.data)
    assert len(places) == 2
    expected = np.concatenate([h.rows(seed, 20) for seed in range(40)])
    assert np.array_equal(handle.get_state()["past"][0], expected)
    assert runtime.statistics().tenants["default"].state_bytes == expected.nbytes


def test_forks_of_a_cache_go_their_own_ways(runtime):
    net = runtime.load_blocking(journal(), state="auto")
    net.run(entry(0), handle=(first := net.create_working_memory()))
    second = first.fork()
    for seed, handle in ((1, first), (2, second)):
        net.run(entry(seed), handle=handle)
    for seed, handle in ((1, first), (2, second)):
        assert np.array_equal(handle.get_state()["past"][0], np.r_[h.rows(0), h.rows(seed)])


async def test_a_run_that_fails_times_out_or_is_cancelled_changes_nothing(runtime):
    net = await runtime.load(journal(), state="auto")
    await net.infer(entry(0), handle=(handle := net.create_working_memory()))
    with pytest.raises(ml.InputError, match="Gather"):
        await net.infer(entry(1, at=9), handle=handle)
    with pytest.raises(ml.DeadlineError):
        await net.infer(entry(2), handle=handle, timeout=0)
    for is_late in (False, True):
        task = await h.start(net.infer(entry(3), handle=handle))
        while is_late and runtime.statistics().tenants["default"].pending:
            runtime._core.pool.collect()  # It has run, and its caller has yet to hear.
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
    await net.infer(entry(4), handle=handle)
    assert np.array_equal(handle.get_state()["past"][0], np.r_[h.rows(0), h.rows(4)])


async def test_a_handle_in_use_refuses_all_but_close(runtime):
    gate = h.Gate()
    net = await runtime.load(accumulator(), state=SUM, debug_callback=gate)
    task = await gate.hold(net.infer(np.array([1]), handle=(handle := net.create_working_memory())))
    for call in (handle.reset, handle.fork, handle.get_state):
        with pytest.raises(ml.UsageError, match="in use"):
            call()
    handle.close()
    gate.opened.set()
    assert np.array_equal(-(await task)["y"], total(1))
    assert runtime.statistics().state_bytes == 0
    for call in (handle.reset, handle.fork, handle.get_state, lambda: add(net, handle, 1)):
        with pytest.raises(ml.UsageError, match="closed"):
            call()


async def test_state_is_given_back_however_its_handle_goes(runtime):
    net = await runtime.load(accumulator(), state=SUM)
    handles = [net.create_working_memory() for _ in range(3)]
    for at in range(3):
        add(net, handles[at], 0, tenant="guest")
    usage = runtime.statistics().tenants["guest"]
    assert (usage.state_bytes, usage.weight_bytes) == (3 * 1024, 0)
    with pytest.raises(ml.UsageError, match="state"):
        runtime.remove_tenant("guest")
    handles.pop().close()
    assert runtime.statistics().state_bytes == 2 * 1024
    del handles[0]
    gc.collect()
    await h.until(lambda: runtime.statistics().state_bytes == 1024)
    add(net, handles[0], 0, tenant="host")
    runtime.remove_tenant("guest")
    assert runtime.statistics().tenants["host"].state_bytes == 1024
    await net.unload()
    assert runtime.statistics().state_bytes == 0
    with pytest.raises(ml.UsageError, match="unloaded"):
        handles[0].get_state()


async def test_after_replace_old_state_is_refused_until_it_is_reset(runtime):
    net = await runtime.load(accumulator(), state=SUM)
    used, moved, unused = (net.create_working_memory() for _ in range(3))
    add(net, used, 1), add(net, moved, 1)
    saved = moved.get_state()
    await net.replace(accumulator(seed=1))
    for call in (lambda: add(net, used, 2), used.get_state, used.fork, lambda: add(net, used, 2)):
        with pytest.raises(ml.UsageError, match="replaced"):
            call()
    used.reset()
    moved.set_state(saved)
    for handle in (used, unused):
        assert np.array_equal(add(net, handle, 2), total(2, seed=1))
    assert np.array_equal(add(net, moved, 2), total(1) + total(2, seed=1))
    with pytest.raises(ml.UsageError, match="before"):
        await net.replace(h.linear())


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("backends", [["cpu", "reference"], ["reference"]])
async def test_streams_past_the_budget_are_evicted_and_restored(runtime, strict, backends):
    net = await runtime.load(journal(), state="auto", backends=backends)
    runtime.set_tenant("many", memory_budget=(budget := 2 << 20), strict=strict)

    async def stream(number):
        handle, seeds = net.create_working_memory(), range(number, number + 6)
        for seed in seeds:
            outputs = await net.infer(entry(seed, 16, at=3), handle=handle, tenant="many")
            assert np.array_equal(outputs[0][0, 0], h.rows(number, 16)[3])
        return handle, np.concatenate([h.rows(seed, 16) for seed in seeds])

    streams = await asyncio.gather(*map(stream, range(60)))
    await h.until(lambda: runtime.statistics().state_bytes <= budget)
    assert runtime.statistics().spilled_bytes > budget
    for handle, expected in streams:
        assert np.array_equal(handle.fork().get_state()["past"][0], expected)
        handle.close()
    await h.until(lambda: runtime.statistics().spilled_bytes == 0)


def test_a_cache_that_outgrows_the_budget_is_refused_and_kept(runtime):
    net = runtime.load_blocking(journal(), state="auto", tenant="owner")
    runtime.set_tenant("default", memory_budget=1 << 20)
    handle, runs = net.create_working_memory(), 0
    with pytest.raises(ml.OverloadedError, match="memory_budget of tenant 'default'"):
        for runs in range(100):
            net.run(entry(runs, 64), handle=handle, tenant="default")
    assert handle.get_state()["past"].shape == (1, 64 * runs, 256)


def test_a_parked_cache_is_cut_back_or_lost(runtime):
    net = runtime.load_blocking(journal(), state="auto")
    net.run(entry(0, 8), handle=(handle := net.create_working_memory()), tenant="guest")
    for length in (6, 2):
        handle._park()
        assert handle._resume(length)
        net.run(entry(1), handle=handle, tenant="guest")
        expected = np.r_[h.rows(0, 8)[:length], h.rows(1)]
        assert np.array_equal(handle.get_state()["past"][0], expected)
    handle._park()
    runtime.remove_tenant("guest")
    assert not handle._resume(1)


@pytest.mark.parametrize(
    ("source", "state", "message"),
    [
        (accumulator(), {"nothing": "after"}, "input 'nothing'"),
        (accumulator(), {"before": "nothing"}, "output 'nothing'"),
        (accumulator(), {"ids": "after"}, "int64"),
        (accumulator(), {"ids": "y", "before": "y"}, "twice"),
        (accumulator(), "auto", "finds no state"),
        (accumulator(), "yes", "must be"),
        (
            model("g (float[2] a) => (float[4] b) { b = Concat <axis=0> (a, a) }"),
            {"a": "b"},
            "shape",
        ),
        (model("g (float[N, M] a) => (float[N, M] b) { b = Neg(a) }"), {"a": "b"}, "input_shapes"),
    ],
    ids=range(8),
)
def test_a_pair_that_does_not_fit_is_refused_at_load(runtime, source, state, message):
    with pytest.raises(ml.UsageError, match=message):
        runtime.load_blocking(source, state=state)


def test_a_decoder_answers_as_it_does_with_its_caches_passed_by_hand(runtime, tmp_path):
    plain = runtime.load_blocking(decoder.decoder())
    for _ in range(2):
        with ml.Runtime(threads=2, network_cache=tmp_path) as cached:
            net = cached.load_blocking(decoder.decoder(), state="auto")
            last = cached._begin_load(decoder.decoder(), {"state": "auto"}, last_position=True)
            last, caches = last.outcome_blocking(), None
            handle, other = net.create_working_memory(), last.create_working_memory()
            for ids in ([[1, 2, 3], [4, 5, 6]], [[7], [8]], [[9, 1], [2, 3]]):
                feed = decoder.request(ids, caches)
                logits, *caches = plain.run(feed).values()
                feed = {name: feed[name] for name in ("ids", "mask")}
                np.testing.assert_allclose(net.run(feed, handle=handle)[0], logits, atol=1e-4)
                np.testing.assert_allclose(
                    last.run(feed, handle=other)[0], logits[:, -1:], atol=1e-4
                )
            for ours, theirs in zip(handle.get_state().values(), caches, strict=True):
                np.testing.assert_allclose(ours, theirs, atol=1e-4)
