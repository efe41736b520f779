"""Errands take turns between tenants, are charged to them, and stop when they are unwanted."""

import asyncio
import threading
import time
from contextlib import contextmanager

import pytest

from manylane_workers import Errand, Errands, Host, Keeper, Tenant, keeper
from tests.workers.helpers import PATIENCE, eventually, running_pool


@contextmanager
def errand_runner(threads):
    def submit(tenant, call, undo=id):
        errands.submit(errand := Errand(pool, tenant, call, undo), 2)
        return errand

    with running_pool(1) as pool:
        errands = Errands(pool, threads)
        host = Host([("errands", errands.work)] * threads, id)
        host.start()
        try:
            yield submit
        finally:
            errands.close()
            host.join()


def burn(nanoseconds):
    end = time.thread_time_ns() + nanoseconds
    while time.thread_time_ns() < end:
        pass


def test_tenants_take_turns_by_time_and_weight_and_are_charged():
    rich, poor, order, gate = Tenant("rich", 3), Tenant("poor"), [], threading.Event()
    with errand_runner(1) as submit:
        submit(Tenant("first"), lambda _: gate.wait(PATIENCE))
        for tenant in 20 * [poor] + 20 * [rich]:
            submit(tenant, lambda errand: (burn(2_000_000), order.append(errand.tenant)))
        gate.set()
    assert 13 <= order[:20].count(rich) <= 17
    assert min(rich.cpu_ns, poor.cpu_ns) >= 40_000_000


def test_the_last_thread_is_kept_for_a_tenant_that_has_none():
    gate, hogs = threading.Event(), [Tenant("a"), Tenant("b")]
    with errand_runner(4) as submit:
        for hog in 5 * hogs:
            submit(hog, lambda _: gate.wait(PATIENCE))
        is_served = submit(Tenant("c"), lambda _: 1).wait_blocking(PATIENCE / 2)
        gate.set()
    assert is_served


async def test_an_unwanted_errand_is_skipped_or_stopped_or_undone():
    def endless(errand):
        begun.append("endless")
        while True:
            errand.checkpoint()

    def heedless(errand):
        begun.append("heedless")
        return gate.wait(PATIENCE) and "result"

    begun, undone, gate, tenant = [], [], threading.Event(), Tenant("t")
    with errand_runner(3) as submit:
        errands = [
            submit(tenant, call, undone.append) for call in (endless, heedless, begun.append)
        ]
        tasks = [asyncio.create_task(errand.outcome()) for errand in errands]
        await asyncio.sleep(0)
        eventually(lambda: len(begun) == 2)
        for task in reversed(tasks):
            task.cancel()
        await asyncio.wait(tasks)
        gate.set()
    assert (sorted(begun), undone) == (["endless", "heedless"], ["result"])


@pytest.mark.parametrize("allowed", [1, 2, 3])
def test_a_host_calls_no_resident_unless_all_have_threads(monkeypatch, allowed):
    def start(thread, original=threading.Thread.start):
        if len(started) == allowed:
            raise RuntimeError("can't start new thread")
        started.append(thread)
        original(thread)

    started, calls, endings = [], [], []
    monkeypatch.setattr(threading.Thread, "start", start)
    host = Host([("resident", lambda: calls.append(1))] * 3, endings.append)
    host.start()
    host.join()
    assert not calls and not any(thread.is_alive() for thread in started)
    assert [str(each) for each in endings] == ["can't start new thread"]


def test_the_keeper_outlives_a_failed_chore_and_ticks_only_while_needed(monkeypatch):
    monkeypatch.setattr(keeper, "TICK_SECONDS", 0.001)
    chores, needs, ticks = Keeper(), [True] * 30, []
    thread = threading.Thread(
        target=chores.work, args=[lambda: ticks.append(1) or (needs and needs.pop())]
    )
    thread.start()
    chores.submit(lambda: 1 / 0)
    chores.start_ticking()
    eventually(lambda: len(ticks) > 30 + keeper.IDLE_TICKS and not chores.is_ticking)
    chores.close()
    thread.join()
    assert len(ticks) == 31 + keeper.IDLE_TICKS
