"""Tenants that come and go, the order of replacements, and work that does not grow with a crowd."""

import asyncio
import sys
import threading
import time

import numpy as np
import pytest
from onnx import helper

import manylane as ml
from tests.runtime import helpers as h


async def test_a_tenant_can_be_removed_once_it_has_nothing(runtime):
    gate, backend = h.Gate(), h.SlowBackend()
    runtime.set_tenant("owner", weight=5, memory_budget=1 << 30)
    net = await runtime.load(h.softmaxes(), tenant="owner", debug_callback=gate)
    running = await gate.hold(net.infer(h.rows(), tenant="sender"))
    loading = await backend.gate.hold(runtime.load(h.linear(), tenant="late", backends=[backend]))
    for name, what in {"owner": "networks", "sender": "requests", "late": "loads"}.items():
        with pytest.raises(ml.UsageError, match=f"'{name}' still has {what}"):
            runtime.remove_tenant(name)
    gate.opened.set(), backend.gate.opened.set()
    await running
    runtime.remove_tenant("sender")
    assert (await net.infer(h.rows()))[0].shape == (1, h.WIDTH)
    for each in (net, await loading):
        await each.unload()
    for name in ("owner", "late", "unheard of"):
        runtime.remove_tenant(name)
    assert runtime.statistics().tenants == {}
    runtime.set_tenant("owner")
    again = runtime.statistics().tenants["owner"]
    assert (again.weight, again.memory_budget, again.completed, again.cpu_us) == (1, None, 0, 0)


async def test_tenants_that_come_and_go_disturb_nobody(runtime):
    net, x = await runtime.load(h.softmaxes()), h.rows()
    expected = net.run(x)[0].tobytes()

    async def visit(name):
        for _ in range(100):
            assert (await net.infer(x, tenant=name))[0].tobytes() == expected
            runtime.remove_tenant(name)

    await asyncio.gather(*map(visit, "abcdefgh"))
    assert [*runtime.statistics().tenants] == ["default"]


@pytest.mark.parametrize(
    ("last", "serving"), [(h.linear(2), 2), (b"damaged", 1)], ids=["good", "bad"]
)
async def test_of_overlapping_replacements_the_last_one_made_serves(runtime, last, serving):
    class SlowOnce(h.SlowBackend):
        holds = False

        def optimize(self, subgraph):
            holds, self.holds = self.holds, False
            return (super() if holds else super(h.SlowBackend, self)).optimize(subgraph)

    net = await runtime.load(h.linear(0), backends=[backend := SlowOnce()])
    backend.holds = True
    first = await backend.gate.hold(net.replace(h.linear(1)))
    await asyncio.gather(net.replace(last), return_exceptions=True)
    backend.gate.opened.set()
    await first
    assert h.is_linear(net.run(h.rows()), h.rows(), serving)
    assert runtime.statistics().weight_bytes < 2 * h.WEIGHT_BYTES


async def test_a_load_is_charged_to_its_tenant_and_a_backlog_of_them_delays_no_other(runtime):
    backend = h.SlowBackend()
    slow = [runtime.load(h.linear(seed), tenant="hog", backends=[backend]) for seed in range(8)]
    tasks = [await h.start(each) for each in slow]
    await asyncio.wait_for(runtime.load(h.linear(), tenant="other"), h.PATIENCE / 2)
    backend.gate.opened.set()
    await asyncio.gather(*tasks)
    assert all(each.cpu_us > 100 for each in runtime.statistics().tenants.values())


class Steps:
    """Counts the lines of the runtime's Python that all threads run."""

    def __enter__(self):
        self.count = 0
        threading.settrace(self.trace), sys.settrace(self.trace)
        return self

    def __exit__(self, *_):
        threading.settrace(None), sys.settrace(None)

    def trace(self, frame, event, _):
        self.count += 1
        name = frame.f_globals.get("__name__", "")
        return self.trace if name.startswith(("manylane.runtime", "manylane_workers")) else None

    def of(self, work):
        before = self.count
        work()
        return self.count - before


def test_no_request_eviction_unload_or_close_costs_more_in_a_crowd():
    def costs(count):
        sources = [h.linear(seed) for seed in range(2)]
        with (
            Steps() as steps,
            ml.Runtime(threads=1, memory_budget=h.WEIGHT_BYTES * 5 // 4) as runtime,
        ):
            nets = [runtime.load_blocking(sources[0], tenant=f"t{i}") for i in range(count)]
            handles = [net.create_working_memory() for net in nets]
            other = runtime.load_blocking(sources[1])
            return np.array([
                steps.of(lambda: [net.run(h.rows()) for net in [nets[0], other] * 10]),
                steps.of(lambda: [nets[0].run(h.rows(), handle=handles[0]) for _ in range(20)]),
                steps.of(lambda: [net.unload_blocking() for net in nets[:10]]),
                steps.of(runtime.close) / (count - 9),
            ])  # fmt: skip

    assert (costs(300) < 2 * costs(20)).all()


def test_many_arrays_for_out_are_not_compared_in_pairs(monkeypatch):
    names = [f"y{index}" for index in range(100)]
    nodes = [helper.make_node("Neg", ["x"], [name]) for name in names]
    calls, original = [], np.shares_memory
    monkeypatch.setattr(np, "shares_memory", lambda *pair: calls.append(1) or original(*pair))
    with ml.Runtime(threads=1) as runtime:
        net = runtime.load_blocking(h.model(nodes, [h.info("x")], [*map(h.info, names)]))
        out = dict(zip(names, np.empty((len(names), 1, h.WIDTH), np.float32), strict=True))
        assert np.array_equal(net.run(h.rows(), out=out)["y99"], -h.rows())
        with pytest.raises(ml.InputError, match="out 'y70' overlaps out 'y7'"):
            net.run(h.rows(), out=out | {"y70": out["y7"]})
    assert len(calls) == 1


def test_workers_go_from_one_run_to_the_next_without_the_gil():
    async def burst():
        tasks = [await h.start(net.infer(x, tenant=name)) for name in "abcd" * 10]
        pool, interval = runtime._core.pool, sys.getswitchinterval()
        sys.setswitchinterval(1000)
        try:
            jobs, deadline = [*pool.jobs.values()], time.monotonic() + h.PATIENCE
            while not all(job.ended_ns for job in jobs):
                assert time.monotonic() < deadline
        finally:
            sys.setswitchinterval(interval)
        await asyncio.gather(*tasks)
        return len(jobs)

    with ml.Runtime(threads=1) as runtime:
        net, x = runtime.load_blocking(h.linear()), h.rows(0, 4000)
        net.run(x)
        assert asyncio.run(burst()) > 0
