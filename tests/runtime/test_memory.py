"""Shared weights, budgets, eviction, and memory going back to the system."""

import asyncio
import gc
import tempfile
import time
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import manylane as ml
from manylane.runtime.pages import HUGE_PAGE, Pages
from manylane.runtime.spill import SpillFile
from manylane.runtime.weights import Weights, WeightStore
from tests.runtime import helpers as h

ONE_AND_A_HALF = h.WEIGHT_BYTES * 3 // 2


def residents(runtime):
    return [network.resident for network in runtime.statistics().networks]


async def test_equal_weights_are_kept_once_and_each_tenant_counts_them_in_full(runtime):
    first = await runtime.load(h.linear(), tenant="a")
    size = runtime.statistics().weight_bytes
    second = await runtime.load(h.linear(output="another_file"), tenant="b")
    statistics = runtime.statistics()
    assert h.WEIGHT_BYTES <= size == statistics.weight_bytes
    assert [tenant.weight_bytes for tenant in statistics.tenants.values()] == [size, size]
    await first.unload()
    assert h.is_linear(second.run(h.rows()), h.rows())
    await second.unload()
    assert runtime.statistics().weight_bytes == runtime.statistics().working_bytes == 0


async def test_loads_of_one_file_share_a_program_but_not_a_profiler(runtime, tmp_path):
    (file := tmp_path / "model.onnx").write_bytes(h.linear())
    first, second = await runtime.load(file), await runtime.load(file)
    profiled = await runtime.load(file, profiling=True)
    file.write_bytes(h.linear(1))
    changed = await runtime.load(file)
    assert first.layers is second.layers is not profiled.layers
    assert first.profiler is not second.profiler and first.id != second.id
    assert "parse" in profiled.profiler.phases
    assert h.is_linear(changed.run(h.rows()), h.rows(), 1)


async def test_unloading_unmaps_the_weights_without_the_cycle_collector(runtime):
    gc.disable()
    try:
        net = await runtime.load(h.linear())
        await net.infer(h.rows())
        blocks = net._version.occupant.weights.blocks
        mappings = [weakref.ref(block.pages._mapping) for block in blocks]
        del blocks
        await net.unload()
        assert mappings
        await h.until(lambda: not any(mapping() for mapping in mappings))
    finally:
        gc.enable()


async def test_working_memory_follows_the_runs_and_not_the_networks(runtime):
    networks = [await runtime.load(h.softmaxes()) for _ in range(20)]
    networks[0].run(h.rows(0, 100))
    one = runtime.statistics().working_bytes
    await asyncio.gather(*(net.infer(h.rows(0, 100)) for net in networks))
    assert 0 < runtime.statistics().working_bytes <= 2 * one


async def test_the_least_recently_used_is_evicted_and_returns_without_its_file(tmp_path):
    log = h.Recorder()
    async with ml.Runtime(threads=2, memory_budget=h.WEIGHT_BYTES * 11 // 4, logger=log) as runtime:
        networks = []
        for seed in range(3):
            (file := tmp_path / f"{seed}.onnx").write_bytes(h.linear(seed))
            networks.append(await runtime.load(file))
            file.unlink()
            networks[0].run(h.rows())
        assert residents(runtime) == [True, False, True]
        assert runtime.statistics().spilled_bytes >= h.WEIGHT_BYTES
        assert h.is_linear(networks[1].run(h.rows()), h.rows(), 1)
        assert residents(runtime) == [True, True, False]
    assert [event["network"] for event in log.named("network.evicted")] == ["1", "2"]
    assert [event["network"] for event in log.named("network.restored")] == ["1"]
    assert runtime.statistics().spilled_bytes == 0


async def test_a_tenants_budget_evicts_only_its_own_networks(runtime):
    for seed, tenant in enumerate("baa"):
        await runtime.load(h.linear(seed), tenant=tenant)
    runtime.set_tenant("a", memory_budget=ONE_AND_A_HALF)
    await h.until(lambda: residents(runtime) == [True, False, True])
    await runtime.networks[1].infer(h.rows())
    assert residents(runtime) == [True, True, False]
    runtime.set_tenant("a", memory_budget=None)
    await runtime.networks[2].infer(h.rows())
    assert residents(runtime) == [True, True, True]


async def test_a_running_network_is_pinned_and_a_timeout_does_not_cancel_the_reload():
    gate = h.Gate()
    async with ml.Runtime(threads=2, memory_budget=ONE_AND_A_HALF) as runtime:
        busy = await runtime.load(h.linear(0), debug_callback=gate)
        task = await gate.hold(busy.infer(h.rows()))
        other = await runtime.load(h.linear(1))
        with pytest.raises(ml.DeadlineError, match="waiting to start"):
            await other.infer(h.rows(), timeout=0.02)
        assert residents(runtime) == [True, False]
        gate.opened.set()
        assert h.is_linear(await task, h.rows())
        await h.until(lambda: residents(runtime) == [False, True])


async def test_what_can_never_fit_is_refused_with_both_figures():
    async with ml.Runtime(memory_budget=100_000) as runtime:
        with pytest.raises(ml.OverloadedError, match=r"needs 2\d\d,\d+ bytes.* is 100,000 bytes"):
            await runtime.load(h.linear())
        assert (runtime.networks, runtime.statistics().weight_bytes) == ((), 0)
        net = await runtime.load(h.softmaxes())
        with pytest.raises(ml.OverloadedError, match=r"working memory.* is 100,000 bytes"):
            await net.infer(h.rows(0, 1000))
        runtime.set_tenant("small", memory_budget=5000)
        with pytest.raises(ml.OverloadedError, match="tenant 'small' is 5,000"):
            await net.infer(h.rows(0, 20), tenant="small")
        assert net.run(h.rows(0, 20))[0].shape == (20, h.WIDTH)


async def test_runs_wait_for_working_memory_and_stay_within_the_budget(runtime):
    x = h.rows(0, 500)
    expected = (await runtime.load(h.softmaxes())).run(x)[0]
    budget = runtime.statistics().working_bytes * 3 // 2
    async with ml.Runtime(threads=2, memory_budget=budget) as tight:
        net = await tight.load(h.softmaxes())

        async def client(tenant):
            handle = net.create_working_memory() if tenant == "a" else None
            for _ in range(10):
                assert np.array_equal(
                    (await net.infer(x, tenant=tenant, handle=handle))[0], expected
                )
                assert tight.statistics().working_bytes <= budget

        await asyncio.gather(*map(client, "aabc"))


async def test_an_evicted_network_is_not_kept_out_by_a_flood():
    async with ml.Runtime(threads=2, memory_budget=ONE_AND_A_HALF) as runtime:
        evicted = await runtime.load(h.linear(0), tenant="patient")
        flooded = await runtime.load(h.linear(1), debug_callback=lambda *_: time.sleep(0.002))

        async def flood():
            while True:
                await flooded.infer(h.rows())

        floods = [await h.start(flood()) for _ in range(8)]
        assert h.is_linear(await evicted.infer(h.rows(), timeout=h.PATIENCE), h.rows())
        for task in floods:
            task.cancel()
        await asyncio.wait(floods)


async def test_a_disk_that_refuses_fails_the_newcomer_and_harms_nobody(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    async with ml.Runtime(memory_budget=ONE_AND_A_HALF) as runtime:
        net = await runtime.load(h.linear(0))
        with pytest.raises(ml.OverloadedError, match="could not be written to disk"):
            await runtime.load(h.linear(1))
        assert h.is_linear(await net.infer(h.rows()), h.rows())


def test_weights_leave_memory_and_come_back_to_the_same_address():
    store, first, second = WeightStore(), Weights(), Weights()
    originals = [h.weights(0).T, np.arange(5), np.zeros((0, 3)), np.array(1.5)]
    kept = [store.keep(first, array) for array in originals]
    assert all(array.ctypes.data % 64 == 0 and not array.flags.writeable for array in kept)
    shared = store.keep(second, np.arange(5))
    store.evict(first)
    assert not kept[0].any() and shared.tolist() == [0, 1, 2, 3, 4]
    store.release(second)
    assert not kept[1].any()
    store.hold(first)
    assert all(map(np.array_equal, kept, originals))
    store.release(first)
    assert store.spill.used_bytes == 0


def test_large_pages_are_aligned_for_huge_pages():
    assert Pages(HUGE_PAGE + 4096).address % HUGE_PAGE == 0
    with pytest.raises(ml.OverloadedError):
        Pages(1 << 62)


@given(st.lists(st.tuples(st.integers(1, 50), st.integers(0, 9)), max_size=40))
def test_the_spill_file_keeps_what_it_holds_apart_and_reuses_space(steps):
    spill, stored = SpillFile(limit=2000), []
    for number, (size, drop) in enumerate(steps):
        data = np.full(size, number, np.uint8)
        stored.append((spill.write(data), data))
        if drop < len(stored):
            offset, data = stored.pop(drop)
            spill.free(offset, data.size)
    for offset, data in stored:
        spill.read(offset, into := np.empty_like(data))
        assert np.array_equal(into, data)
        spill.free(offset, data.size)
    assert spill.write(np.zeros(2000, np.uint8)) == 0
    with pytest.raises(ml.OverloadedError, match="the limit is 2,000"):
        spill.write(np.zeros(1, np.uint8))
    spill.free(0, 2000)
