"""All of a tenant's memory counts: it makes work wait, and has a strict tenant's refused."""

import asyncio
import threading
import tracemalloc

import numpy as np
import onnx.parser
import pytest
from onnx import helper

import manylane as ml
from manylane.runtime import arenas
from tests.runtime import helpers as h

MEGABYTE = 1 << 20
ROWS_IN_A_MEGABYTE = MEGABYTE // (4 * h.WIDTH)


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {text}')


def expansion(then="y = Identity(a)"):
    return parsed(f"(float[1] x, int64[1] n) => (float[N] y) {{ a = Expand(x, n) {then} }}")


def of(megabytes):
    return {"x": [1], "n": [int(megabytes * MEGABYTE) // 4]}


WAYS = {
    "outputs": (expansion(), {}),
    "arrays of NumPy": (expansion("y = ReduceMax(a)"), {"backends": ["reference"]}),
}


@pytest.mark.parametrize("way", WAYS)
async def test_what_passes_the_budget_alone_is_refused_only_to_a_strict_tenant(runtime, way):
    source, keywords = WAYS[way]
    net = await runtime.load(source, **keywords)
    runtime.set_tenant("lax", memory_budget=2 * MEGABYTE)
    runtime.set_tenant("strict", memory_budget=2 * MEGABYTE, strict=True)
    answers = await asyncio.gather(*(net.infer(of(5), tenant="lax") for _ in range(6)))
    assert all(each[0].min() == 1 for each in answers)
    with pytest.raises(ml.OverloadedError, match=r"needs 5,\d+,\d+ bytes.*'strict' is 2,097,152"):
        net.run(of(5), tenant="strict")
    answers = await asyncio.gather(*(net.infer(of(1.5), tenant="strict") for _ in range(6)))
    assert all(each[0].min() == 1 for each in answers)
    runtime.set_tenant("strict", strict=False)
    assert net.run(of(5), tenant="strict")[0].min() == 1
    assert not any(each.working_bytes for each in runtime.statistics().tenants.values())


@pytest.mark.parametrize("budget", ["tenant", "runtime"])
async def test_runs_whose_arrays_do_not_fit_together_take_turns(budget):
    gate = h.Gate()
    limit = 3 * MEGABYTE
    async with ml.Runtime(
        threads=2, memory_budget=limit if budget == "runtime" else None
    ) as runtime:
        runtime.set_tenant("default", memory_budget=limit if budget == "tenant" else None)
        held = await runtime.load(expansion(), backends=["reference"], debug_callback=gate)
        net = await runtime.load(expansion())
        first = await gate.hold(held.infer(of(2)))
        assert runtime.statistics().tenants["default"].working_bytes >= 2 * MEGABYTE
        with pytest.raises(ml.DeadlineError, match="waiting to start"):
            await net.infer(of(2), timeout=0.05)
        second = await h.start(net.infer(of(2)))
        assert (await net.infer(of(0.01), priority=ml.Priority.LOW))[0].all()
        gate.opened.set()
        assert (await first)[0].all() and (await second)[0].all()


@pytest.mark.parametrize("cause", ["budget", "max_pending", "handle", "shape"])
async def test_a_request_that_is_refused_copies_nothing(runtime, cause):
    gate = h.Gate()
    net = await runtime.load(h.softmaxes(), debug_callback=gate if cause == "handle" else None)
    blocker = net if cause == "handle" else await runtime.load(h.linear(), debug_callback=gate)
    handle = blocker.create_working_memory()
    held = await gate.hold(blocker.infer(h.rows(), handle=handle))
    x = np.broadcast_to(np.float32(1), (64 * ROWS_IN_A_MEGABYTE, h.WIDTH + (cause == "shape")))
    settings = {"budget": {"memory_budget": MEGABYTE}, "max_pending": {"max_pending": 1}}
    runtime.set_tenant("default", **settings.get(cause, {}))
    tracemalloc.start()
    try:
        with pytest.raises(ml.ManylaneError, match=cause):
            await net.infer(x, handle=handle if cause == "handle" else None)
        assert tracemalloc.get_traced_memory()[1] < MEGABYTE
    finally:
        tracemalloc.stop()
        gate.opened.set()
    await held


async def test_a_strict_tenants_waiting_inputs_count_and_equal_ones_count_once():
    gate = h.Gate()
    async with ml.Runtime(threads=1) as runtime:
        net = await runtime.load(
            parsed("(float[N, 256] x) => (float[1, 1] y) { y = ReduceMax(x) }")
        )
        held = await gate.hold(
            (await runtime.load(h.linear(), debug_callback=gate)).infer(h.rows())
        )
        runtime.set_tenant("a", memory_budget=4 * MEGABYTE, strict=True)
        same, *others = (h.rows(seed, ROWS_IN_A_MEGABYTE) for seed in range(5))
        tasks = [await h.start(net.infer(x, tenant="a")) for x in [same] * 10 + others]
        gate.opened.set()
        endings = await asyncio.gather(held, *tasks, return_exceptions=True)
        assert [*map(type, endings)] == 13 * [ml.Outputs] + 2 * [ml.OverloadedError]
        await h.until(lambda: not runtime.statistics().tenants["a"].working_bytes)


async def test_a_strict_tenants_load_counts_its_file_its_folding_and_its_layers(runtime, tmp_path):
    (file := tmp_path / "padded.onnx").write_bytes(
        h.softmaxes() + b"\x32\x80\x80\x80\x02" + b" " * (4 << 20)
    )
    folded = parsed("""(float[1] x) => (float[1] y) <float a = {0}, float z = {2e6}> {
        one = Exp(a)  steps = Range(a, z, one)  total = ReduceMax(steps)  y = Add(x, total) }""")
    runtime.set_tenant("strict", memory_budget=3 * MEGABYTE, strict=True)
    runtime.set_tenant("lax", memory_budget=3 * MEGABYTE)
    for source in (file, folded, h.softmaxes(100)):
        with pytest.raises(ml.OverloadedError, match=r"loading the model needs.*'strict' is 3,145"):
            await runtime.load(source, tenant="strict")
        await runtime.load(source, tenant="lax")
    net = await runtime.load(h.linear(), tenant="strict")
    assert h.is_linear(await net.infer(h.rows()), h.rows())
    await net.unload()
    assert not any(each.working_bytes for each in runtime.statistics().tenants.values())


async def test_a_strict_tenant_can_load_a_sixth_of_its_budget(runtime):
    runtime.set_tenant("a", memory_budget=30 * MEGABYTE, strict=True)
    node = helper.make_node("MatMul", ["x", "w"], ["y"])
    weights = h.rows(0, 5 * ROWS_IN_A_MEGABYTE).T / 3
    source = h.model([node], [h.info("x")], [h.info("y", shape=None)], w=weights)
    net = await runtime.load(source, tenant="a")
    np.testing.assert_allclose(net.run(h.rows())[0], h.rows() @ weights, atol=1e-3)


async def test_a_strict_tenant_cannot_pile_up_networks_that_have_no_weights(runtime):
    runtime.set_tenant("a", memory_budget=MEGABYTE, strict=True)
    with pytest.raises(ml.OverloadedError, match="tenant 'a' is 1,048,576"):
        for _ in range(100):
            await runtime.load(h.softmaxes(), tenant="a")
    assert len(runtime.networks) > 10


async def test_past_the_budget_a_load_waits_for_an_older_one_and_never_for_a_run(runtime):
    backend, gate = h.SlowBackend(), h.Gate()
    runtime.set_tenant("a", memory_budget=h.WEIGHT_BYTES * 5 // 4)
    busy = await runtime.load(h.linear(), tenant="a", debug_callback=gate)
    running = await gate.hold(busy.infer(h.rows()))
    older = await backend.gate.hold(runtime.load(h.linear(1), tenant="a", backends=[backend]))
    younger = await h.start(runtime.load(h.linear(2), tenant="a"))
    await runtime.load(h.linear(3), tenant="b")
    assert not (await asyncio.wait([younger], timeout=0.1))[0]
    backend.gate.opened.set()
    await asyncio.gather(older, younger)
    gate.opened.set()
    await running


async def test_handles_hold_nothing_between_runs_and_a_big_arena_soon_goes_back(
    runtime, monkeypatch
):
    monkeypatch.setattr(arenas, "BIG_IDLE_NS", 200_000_000)
    net, x = await runtime.load(h.softmaxes()), h.rows(0, 8 * ROWS_IN_A_MEGABYTE)
    sizes = []
    for handle in [net.create_working_memory() for _ in range(3)]:
        net.run(x, handle=handle)
        sizes.append(runtime.statistics().working_bytes)
    assert max(sizes) <= 20 * MEGABYTE
    await h.until(lambda: net.run(h.rows()) and runtime.statistics().working_bytes < MEGABYTE)


async def test_a_small_run_does_not_take_a_big_idle_arena(runtime):
    gate = h.Gate()
    small = await runtime.load(h.softmaxes(), tenant="small", debug_callback=gate)
    (await runtime.load(h.softmaxes())).run(h.rows(0, 2 * ROWS_IN_A_MEGABYTE))
    held = await gate.hold(small.infer(h.rows()))
    assert runtime.statistics().tenants["small"].working_bytes < MEGABYTE
    gate.opened.set()
    await held


async def test_a_budget_that_is_lowered_during_a_run_takes_hold_after_it(runtime):
    net = await runtime.load(h.linear(), debug_callback=(gate := h.Gate()))
    running = await gate.hold(net.infer(h.rows()))
    runtime.set_tenant("default", memory_budget=1000)
    gate.opened.set()
    assert h.is_linear(await running, h.rows())
    await h.until(lambda: not runtime.statistics().weight_bytes)


async def test_an_array_that_outlives_its_run_is_not_counted_against_a_later_one():
    kept = []
    async with ml.Runtime(threads=1) as runtime:
        net = await runtime.load(expansion("y = Neg(a)"), backends=["reference"])
        runtime.set_tenant("a", memory_budget=4 * MEGABYTE, strict=True)
        for _ in range(10):
            kept.append((await net.infer(of(1), tenant="a"))[0])
    kept[0].resize(MEGABYTE, refcheck=False)
    freeing = threading.Thread(target=kept.pop)
    freeing.start(), freeing.join()
    assert all(each[: MEGABYTE // 4].max() == -1 for each in kept)
