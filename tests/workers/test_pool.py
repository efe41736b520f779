"""The pool, with real threads and jobs that the test steers."""

import asyncio
import gc
import itertools
import subprocess
import sys
import threading
from pathlib import Path

import anyio
import pytest

from manylane_workers import Tenant, mailboxes
from manylane_workers.rules import orders
from manylane_workers.rules.state import ASSISTING, BLOCKED, FINISHED, STOPPED, TIMED_OUT
from tests.workers.helpers import Endless, Quick, Stubborn, eventually, running_pool

LOW, MEDIUM, HIGH = range(3)


async def start(pool, job):
    task = asyncio.create_task(pool.run(job))
    await asyncio.sleep(0)
    return task


def test_the_package_knows_nothing_of_the_engine():
    code = "import sys, manylane_workers; assert not {'manylane', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


def test_a_blocking_caller_runs_its_own_job_when_a_slot_is_free():
    with running_pool(1) as pool:
        pool.run_blocking(job := Quick(pool, Tenant("t")))
    assert job.threads == [threading.current_thread()]
    assert (job.finishes, job.verdict) == (1, 0)


@pytest.mark.parametrize("with_pipes", [False, True])
def test_blocking_callers_and_workers_never_outnumber_the_slots(with_pipes):
    inside, peaks = set(), []

    class Counted(Quick):
        def advance(self, *arguments):
            inside.add(self)
            threading.Event().wait(0.0002)
            peaks.append(len(inside))
            inside.remove(self)
            return FINISHED

    def call():
        for _ in range(50):
            pool.run_blocking(Counted(pool, tenant))

    tenant = Tenant("t")
    with running_pool(2, with_pipes) as pool:
        callers = [threading.Thread(target=call) for _ in range(5)]
        for caller in callers:
            caller.start()
        for caller in callers:
            caller.join()
    assert (len(peaks), max(peaks)) == (250, 2)


async def test_higher_priorities_go_first():
    tenant, log = Tenant("t"), []
    with running_pool(1) as pool:
        tasks = [await start(pool, blocker := Stubborn(pool, tenant, HIGH))]
        blocker.entered.wait()
        jobs = [Quick(pool, tenant, priority, log=log) for priority in (LOW, MEDIUM, HIGH, MEDIUM)]
        tasks += [await start(pool, job) for job in jobs]
        blocker.release.set()
        await asyncio.gather(*tasks)
    assert [jobs.index(job) for job in log] == [2, 1, 3, 0]


@pytest.mark.parametrize("same_tenant", [False, True])
async def test_a_newcomer_is_served_while_endless_jobs_fill_every_slot(same_tenant):
    heavy = Tenant("heavy")
    with running_pool(2) as pool:
        floods = [Endless(pool, heavy, LOW) for _ in range(4)]
        tasks = [await start(pool, job) for job in floods]
        eventually(lambda: sum(job.running for job in floods) == 2)
        for _ in range(5):
            await pool.run(job := Quick(pool, heavy if same_tenant else Tenant("light"), HIGH, 20))
            assert not job.verdict
        assert [bool(job.threads) for job in floods] == [True, True, False, False]
        for job in floods:
            job.stop = True
        await asyncio.gather(*tasks)


async def test_a_preempted_blocking_caller_hands_its_job_to_the_workers():
    with running_pool(1) as pool:
        heavy = Endless(pool, Tenant("heavy"))
        caller = threading.Thread(target=pool.run_blocking, args=(heavy,))
        caller.start()
        eventually(lambda: heavy.running)
        await pool.run(Quick(pool, Tenant("light")))
        eventually(lambda: heavy.threads[-1] is not caller)
        heavy.stop = True
        caller.join()
    assert (heavy.threads[0], heavy.verdict, heavy.finishes) == (caller, 0, 1)


async def test_repeated_cancellation_waits_until_the_job_has_stopped():
    with running_pool(1) as pool:
        task = await start(pool, job := Stubborn(pool, Tenant("t")))
        job.entered.wait()
        for _ in range(5):
            task.cancel()
            await asyncio.sleep(0.001)
        assert not task.done()
        job.release.set()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert job.finishes == 1
        assert job.verdict == STOPPED


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_cancel_scopes_and_timeouts_stop_running_and_queued_jobs(backend):
    async def main():
        with anyio.move_on_after(0.02) as scope:
            async with anyio.create_task_group() as group:
                for job in jobs:
                    group.start_soon(pool.run, job)
        assert scope.cancelled_caught
        assert [(job.finishes, job.running) for job in jobs] == [(1, False)] * 3
        await pool.run(late := Endless(pool, tenant, timeout=0.01))
        assert late.verdict == TIMED_OUT

    tenant = Tenant("t")
    with running_pool(1) as pool:
        jobs = [Endless(pool, tenant) for _ in range(3)]
        anyio.run(main, backend=backend)
    assert not tenant.pending


async def test_a_queued_job_times_out_on_time():
    tenant = Tenant("t")
    with running_pool(1) as pool:
        task = await start(pool, blocker := Stubborn(pool, tenant))
        blocker.entered.wait()
        pool.run_blocking(other := Quick(pool, Tenant("other"), timeout=0.01))
        assert other.verdict == TIMED_OUT
        assert not other.threads
        blocker.release.set()
        await task


@pytest.mark.parametrize("early", [False, True])
async def test_a_blocked_job_frees_its_slot_until_it_is_resumed(early):
    class Blocks(Quick):
        def advance(self, *arguments):
            super().advance(*arguments)
            if len(self.threads) > 1:
                return FINISHED
            if early:
                pool.submit(self)
            return BLOCKED

    with running_pool(1) as pool:
        task = await start(pool, job := Blocks(pool, Tenant("t")))
        eventually(lambda: job.threads)
        await pool.run(Quick(pool, Tenant("other")))
        if not early:
            assert not job.is_over
            pool.submit(job)
        await task
    assert len(job.threads) == 2


class Parallel(Endless):
    def advance(self, *arguments):
        self.parallel = True
        self.pool.order(orders.RECRUIT, self)
        return super().advance(*arguments)


def is_assisted(pool):
    return any(slot.state == ASSISTING for slot in pool._slots)


async def test_idle_slots_assist_a_lone_job_and_leave_it_for_real_work():
    tenant = Tenant("t")
    with running_pool(2) as pool:
        task = await start(pool, job := Parallel(pool, tenant))
        eventually(lambda: is_assisted(pool))
        await pool.run(Quick(pool, tenant))
        job.stop = True
        await task


async def test_a_tenant_under_its_share_gets_help_even_while_others_wait():
    rich, poor = Tenant("rich", 100), Tenant("poor")
    with running_pool(2) as pool:
        jobs = [Endless(pool, poor), Endless(pool, poor), Parallel(pool, rich)]
        tasks = [await start(pool, job) for job in jobs]
        eventually(lambda: is_assisted(pool))
        for job in jobs:
            job.stop = True
        await asyncio.gather(*tasks)


def test_loops_that_come_and_go_share_a_pipe_and_leave_none():
    def open_pipes():
        gc.collect()
        return sum(each.is_fifo() for each in Path("/dev/fd").iterdir())

    with running_pool(1) as pool:
        before = open_pipes()
        for backend in 10 * ["asyncio", "trio"]:
            anyio.run(pool.run, Quick(pool, Tenant("t")), backend=backend)
        assert open_pipes() == before + 2
    assert open_pipes() == before


async def test_a_burst_of_answers_is_spread_over_the_loops_rounds(monkeypatch):
    monkeypatch.setattr(mailboxes, "SLOW_ROUND_NS", 1 << 62)
    monkeypatch.setattr(mailboxes, "ROUND_NS", 0)
    tenant = Tenant("t")
    with running_pool(1) as pool:
        jobs = [Quick(pool, tenant) for _ in range(30)]
        held = await start(pool, blocker := Stubborn(pool, tenant))
        tasks = [await start(pool, job) for job in jobs]
        blocker.release.set()
        eventually(lambda: jobs[-1].ended_ns)
        counts = [0]
        while counts[-1] < len(tasks):
            await asyncio.sleep(0)
            counts.append(sum(task.done() for task in tasks))
        await held
    assert max(b - a for a, b in itertools.pairwise(counts)) == mailboxes.LEAST_WAKES


def brief(job):
    job.expected_ns = 1000
    return job


async def test_a_backlog_of_short_jobs_is_announced_before_a_long_one_begins():
    tenant = Tenant("t")
    with running_pool(1) as pool:
        tasks = [await start(pool, first := Stubborn(pool, tenant))]
        tasks += [await start(pool, brief(Quick(pool, tenant))) for _ in range(5)]
        held = await start(pool, last := Stubborn(pool, tenant))
        first.release.set()
        await asyncio.gather(*tasks)
        last.release.set()
        await held
        assert not last.verdict
