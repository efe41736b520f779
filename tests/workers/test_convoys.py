"""Which jobs travel together, and that the policy's guarantees hold while they do."""

import pytest

from manylane_workers.rules import scheduler, state
from manylane_workers.rules.convoys import MOST_MEMBERS
from tests.workers.simulation import HIGH, LOW, MEDIUM, MS, Machine, Pass, Tenant, Work, members


def after_a_blocker(*jobs):
    """A machine of one slot, just as it turns to jobs that had to wait."""
    machine = Machine(1)
    machine.submit(Work(jobs[0].queue, MS // 10))
    for job in jobs:
        machine.submit(job)
    machine.run(MS // 10)
    return machine


def running(machine):
    return members(machine.slots[0])


def test_a_lone_job_starts_at_once():
    machine, job = Machine(1), Pass(Tenant("a").queues[MEDIUM], MS)
    machine.submit(job)
    assert running(machine) == [job]


def test_waiting_jobs_of_one_route_go_together_past_others():
    queue = Tenant("a").queues[MEDIUM]
    first, other, second = Pass(queue, MS), Pass(queue, MS, route=2), Pass(queue, MS)
    machine = after_a_blocker(first, other, second)
    assert running(machine) == [first, second]
    machine.run(3 * MS)
    assert [job.company for job in (first, other, second)] == [2, 1, 2]
    assert [job.cpu_ns for job in (first, other, second)] == [MS] * 3


@pytest.mark.parametrize("count", [3, 9, 40])
def test_tenants_share_a_convoy_up_to_its_limit(count):
    jobs = [Pass(Tenant(str(number)).queues[MEDIUM], MS) for number in range(count)]
    machine = after_a_blocker(*jobs)
    assert len({*running(machine)}) == min(count, MOST_MEMBERS)
    machine.run(count * MS + MS)
    assert all(job.state == state.ENDED for job in jobs)


def test_a_lower_priority_does_not_slow_a_higher_one():
    tenant = Tenant("a")
    urgent, idle = Pass(tenant.queues[HIGH], MS), Pass(tenant.queues[LOW], MS)
    assert running(after_a_blocker(urgent, idle)) == [urgent]


@pytest.mark.parametrize("hurried", [0, 1, 2])
def test_company_makes_no_member_late(hurried):
    queue = Tenant("a").queues[MEDIUM]
    jobs = [Pass(queue, MS) for _ in range(8)]
    jobs[hurried].deadline_ns = 4 * MS
    after_a_blocker(*jobs).run(9 * MS)
    assert [job.verdict for job in jobs] == [state.SUCCEEDED] * 8
    assert jobs[hurried].company == 3


def test_overtaking_makes_no_job_late():
    queue = Tenant("a").queues[MEDIUM]
    jobs = [Pass(queue, MS), Work(queue, MS), *[Pass(queue, MS) for _ in range(8)]]
    jobs[1].deadline_ns = 4 * MS
    after_a_blocker(*jobs).run(11 * MS)
    assert jobs[1].verdict == state.SUCCEEDED


def test_a_job_without_room_is_left_behind():
    queue = Tenant("a").queues[MEDIUM]
    first, poor, third = (Pass(queue, MS) for _ in range(3))
    poor.account.budget, poor.extra_bytes = 1 << 20, 2 << 20
    assert running(after_a_blocker(first, poor, third)) == [first, third]
    assert not poor.leased_ns


def test_the_rest_go_on_together_when_one_is_stopped_and_take_no_newcomer():
    queue = Tenant("a").queues[MEDIUM]
    jobs = [Pass(queue, MS) for _ in range(3)]
    machine = after_a_blocker(*jobs)
    machine.submit(Pass(queue, MS))
    scheduler.stop(machine.board, jobs[1], state.STOPPED, machine.now)
    machine.run(machine.ITEM_NS)
    assert (jobs[1].state, running(machine)) == (state.ENDED, [jobs[0], jobs[2]])


@pytest.mark.parametrize("slots", [1, 2])
@pytest.mark.parametrize("rival", [Pass, Work])
def test_many_streams_buy_no_larger_share(slots, rival):
    machine = Machine(slots)
    crowd, few = Tenant("crowd", 1).queues[MEDIUM], Tenant("few", 3).queues[MEDIUM]
    machine.flood(crowd, 2 * MS, 24, Pass)
    machine.flood(few, 2 * MS, 4, rival)
    used = machine.run(3000 * MS)
    assert used[few] / used[crowd] == pytest.approx(3, rel=0.05)


def test_a_light_tenant_interrupts_a_convoy():
    machine, light = Machine(1), Tenant("light")
    machine.flood(Tenant("chat").queues[MEDIUM], 5 * MS, 8, Pass)
    machine.run(101 * MS)
    assert len(running(machine)) > 1
    machine.submit(job := Work(light.queues[MEDIUM], MS))
    machine.run(MS + machine.ITEM_NS)
    assert job.state == state.ENDED
