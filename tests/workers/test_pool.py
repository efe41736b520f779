"""The pool, with real threads and jobs that the test steers."""

import asyncio
import subprocess
import sys
import threading

import anyio
import pytest

from manylane_workers import Cancelled, Chores, Progress, QueueFull, Tenant, TimedOut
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
        pool.run_blocking(job := Quick(Tenant("t")))
    assert job.threads == [threading.current_thread()]
    assert (job.finishes, job.error) == (1, None)


def test_blocking_callers_and_workers_never_outnumber_the_slots():
    inside, peaks = set(), []

    class Counted(Quick):
        def advance(self, slot, until_ns):
            inside.add(self)
            threading.Event().wait(0.0002)
            peaks.append(len(inside))
            inside.remove(self)
            return Progress.FINISHED

    def call():
        for _ in range(50):
            pool.run_blocking(Counted(tenant))

    tenant = Tenant("t")
    with running_pool(2) as pool:
        callers = [threading.Thread(target=call) for _ in range(5)]
        for caller in callers:
            caller.start()
        for caller in callers:
            caller.join()
    assert (len(peaks), max(peaks)) == (250, 2)


async def test_higher_priorities_go_first():
    tenant, log = Tenant("t"), []
    with running_pool(1) as pool:
        tasks = [await start(pool, blocker := Stubborn(tenant, HIGH))]
        blocker.entered.wait()
        jobs = [Quick(tenant, priority, log=log) for priority in (LOW, MEDIUM, HIGH, MEDIUM)]
        tasks += [await start(pool, job) for job in jobs]
        blocker.release.set()
        await asyncio.gather(*tasks)
    assert [jobs.index(job) for job in log] == [2, 1, 3, 0]


@pytest.mark.parametrize("same_tenant", [False, True])
async def test_a_newcomer_is_served_while_endless_jobs_fill_every_slot(same_tenant):
    heavy = Tenant("heavy")
    with running_pool(2) as pool:
        floods = [Endless(heavy, LOW) for _ in range(4)]
        tasks = [await start(pool, job) for job in floods]
        eventually(lambda: sum(job.running for job in floods) == 2)
        for _ in range(5):
            await pool.run(job := Quick(heavy if same_tenant else Tenant("light"), HIGH, 20))
            assert job.error is None
        assert [bool(job.threads) for job in floods] == [True, True, False, False]
        for job in floods:
            job.stop = True
        await asyncio.gather(*tasks)


async def test_a_preempted_blocking_caller_hands_its_job_to_the_workers():
    with running_pool(1) as pool:
        heavy = Endless(Tenant("heavy"))
        caller = threading.Thread(target=pool.run_blocking, args=(heavy,))
        caller.start()
        eventually(lambda: heavy.running)
        await pool.run(Quick(Tenant("light")))
        eventually(lambda: heavy.threads[-1] is not caller)
        heavy.stop = True
        caller.join()
    assert (heavy.threads[0], heavy.error, heavy.finishes) == (caller, None, 1)


async def test_repeated_cancellation_waits_until_the_job_has_stopped():
    with running_pool(1) as pool:
        task = await start(pool, job := Stubborn(Tenant("t")))
        job.entered.wait()
        for _ in range(5):
            task.cancel()
            await asyncio.sleep(0.001)
        assert not task.done()
        job.release.set()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert job.finishes == 1
        assert isinstance(job.error, Cancelled)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_cancel_scopes_and_timeouts_stop_running_and_queued_jobs(backend):
    async def main():
        with anyio.move_on_after(0.02) as scope:
            async with anyio.create_task_group() as group:
                for job in jobs:
                    group.start_soon(pool.run, job)
        assert scope.cancelled_caught
        assert [(job.finishes, job.running) for job in jobs] == [(1, False)] * 3
        await pool.run(late := Endless(tenant, timeout=0.01))
        assert isinstance(late.error, TimedOut)

    tenant = Tenant("t")
    jobs = [Endless(tenant) for _ in range(3)]
    with running_pool(1) as pool:
        anyio.run(main, backend=backend)
    assert not tenant.pending


async def test_a_full_queue_refuses_at_once_and_a_queued_job_times_out_on_time():
    tenant = Tenant("t", max_pending=1)
    with running_pool(1) as pool:
        task = await start(pool, blocker := Stubborn(tenant))
        blocker.entered.wait()
        with pytest.raises(QueueFull):
            await pool.run(Quick(tenant))
        pool.run_blocking(other := Quick(Tenant("other"), timeout=0.01))
        assert isinstance(other.error, TimedOut)
        assert not other.threads
        blocker.release.set()
        await task


@pytest.mark.parametrize("early", [False, True])
async def test_a_blocked_job_frees_its_slot_until_it_is_resumed(early):
    class Blocks(Quick):
        def advance(self, slot, until_ns):
            super().advance(slot, until_ns)
            if len(self.threads) > 1:
                return Progress.FINISHED
            if early:
                pool.resume(self)
            return Progress.BLOCKED

    with running_pool(1) as pool:
        task = await start(pool, job := Blocks(Tenant("t")))
        eventually(lambda: job.threads)
        await pool.run(Quick(Tenant("other")))
        if not early:
            assert not job.is_open
            pool.resume(job)
        await task
    assert len(job.threads) == 2


class Parallel(Endless):
    def advance(self, slot, until_ns):
        self.pool.recruit(self)
        return super().advance(slot, until_ns)


async def test_idle_slots_assist_a_lone_job_and_leave_it_for_real_work():
    tenant = Tenant("t")
    with running_pool(2) as pool:
        job = Parallel(tenant)
        job.pool = pool
        task = await start(pool, job)
        eventually(lambda: sum(slot.lane.assists for slot in pool.slots) > 2)
        await pool.run(Quick(tenant))
        job.stop = True
        await task


async def test_a_tenant_under_its_share_gets_help_even_while_others_wait():
    rich, poor = Tenant("rich", 100), Tenant("poor")
    with running_pool(2) as pool:
        jobs = [Endless(poor), Endless(poor), Parallel(rich)]
        jobs[-1].pool = pool
        tasks = [await start(pool, job) for job in jobs]
        eventually(lambda: sum(slot.lane.assists for slot in pool.slots) > 2)
        for job in jobs:
            job.stop = True
        await asyncio.gather(*tasks)


def test_an_abandoned_chore_is_skipped_or_undone():
    chores, done, undone = Chores(), [], []
    skipped = chores.submit(lambda: done.append("skipped"))
    midway = chores.submit(lambda: midway.abandon(undone.append) or "midway")
    late = chores.submit(lambda: "late")
    skipped.abandon(undone.append)
    chores.close()
    chores.work()
    late.abandon(undone.append)
    assert (done, undone) == ([], ["midway", "late"])


def brief(job):
    job.expected_ns = 1000
    return job


async def test_a_backlog_of_short_jobs_is_announced_before_a_long_one_begins():
    tenant = Tenant("t")
    with running_pool(1) as pool:
        tasks = [await start(pool, first := Stubborn(tenant))]
        tasks += [await start(pool, brief(Quick(tenant))) for _ in range(5)]
        held = await start(pool, last := Stubborn(tenant))
        first.release.set()
        await asyncio.gather(*tasks)
        last.release.set()
        await held
        assert last.error is None
