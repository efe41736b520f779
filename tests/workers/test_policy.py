"""The rules, as plain Python on a simulated clock."""

from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from manylane_workers.rules import links, policy, scheduler, slots, state
from manylane_workers.rules.policy import CREDIT_NS, SLICE_NS
from tests.workers.simulation import HIGH, LOW, MEDIUM, MS, Machine, Tenant, Work

costs = st.sampled_from([MS // 2, MS, 7 * MS, 45 * MS, 10**12])
floods = st.tuples(st.integers(1, 5), costs, st.integers(4, 40), st.sampled_from([LOW, HIGH]))


@settings(max_examples=20)
@given(st.integers(1, 4), st.lists(floods, min_size=2, max_size=4))
def test_shares_follow_weights_whatever_the_sizes_numbers_and_priorities(slots, tenants):
    machine, queues = Machine(slots), []
    for weight, cost_ns, in_flight, priority in tenants:
        queues.append(Tenant("t", weight).queues[priority])
        machine.flood(queues[-1], cost_ns, in_flight)
    used = machine.run(2000 * MS)
    total_weight = sum(queue.tenant.weight for queue in queues)
    for queue in queues:
        share = used[queue] / used.total()
        assert share == pytest.approx(queue.tenant.weight / total_weight, rel=0.05)


@given(costs, costs)
def test_an_unused_share_is_not_saved_up(first_cost, second_cost):
    machine = Machine(2)
    early, late = Tenant("early").queues[MEDIUM], Tenant("late").queues[MEDIUM]
    machine.flood(early, first_cost, 4)
    assert machine.run(500 * MS)[early] >= 2 * 495 * MS
    machine.flood(late, second_cost, 4)
    used = machine.run(200 * MS)
    assert abs(used[late] - used[early]) <= CREDIT_NS + 4 * SLICE_NS


def test_a_share_that_one_job_cannot_use_is_not_saved_up_either():
    machine = Machine(2)
    rich, poor = Tenant("rich", 3).queues[MEDIUM], Tenant("poor").queues[MEDIUM]
    machine.flood(rich, 45 * MS, 1)
    machine.flood(poor, 45 * MS, 4)
    machine.run(3000 * MS)
    machine.flood(rich, 45 * MS, 4)
    used = machine.run(500 * MS)
    assert used[poor] / used.total() > 0.22


def test_a_long_uncontested_slice_is_not_held_against_a_tenant():
    shares, early, late = Machine(1).board.policy, Tenant("early"), Tenant("late")
    policy.charge(shares, early, 1000 * MS, contested=False)
    policy.add(shares, Work(late.queues[MEDIUM], MS))
    assert links.lead(early, late) == CREDIT_NS * early.stride


@settings(max_examples=15)
@given(costs, costs, st.integers(1, 3))
def test_waiting_low_work_keeps_a_twentieth(high_cost, low_cost, slots):
    machine, tenant = Machine(slots), Tenant("t")
    machine.flood(tenant.queues[HIGH], high_cost, 8)
    machine.flood(tenant.queues[LOW], low_cost, 8)
    used = machine.run(2000 * MS)
    assert used[tenant.queues[LOW]] / used.total() == pytest.approx(0.05, abs=0.01)


def test_medium_work_is_not_starved_either():
    machine, tenant = Machine(2), Tenant("t")
    for queue in tenant.queues:
        machine.flood(queue, 7 * MS, 4)
    used = machine.run(3000 * MS)
    shares = [used[queue] / used.total() for queue in tenant.queues]
    assert shares == pytest.approx([0.05, 0.05, 0.9], abs=0.01)


def test_a_light_tenant_outranks_a_heavy_one_and_urgency_does_not():
    machine, heavy, light = Machine(2), Tenant("heavy"), Tenant("light")
    machine.flood(heavy.queues[HIGH], 45 * MS, 8)
    machine.run(100 * MS)
    policy.add(machine.board.policy, Work(light.queues[LOW], MS))
    assert policy.outranks(light.queues[LOW], heavy.queues[HIGH])
    assert not policy.outranks(heavy.queues[HIGH], light.queues[LOW])
    assert policy.outranks(heavy.queues[HIGH], heavy.queues[LOW])


def test_jobs_start_in_order_and_paused_ones_go_first():
    shares, queue = Machine(2).board.policy, Tenant("t").queues[MEDIUM]

    def take():
        policy.start(shares, job := policy.next_job(policy.next_queue(shares)))
        job.state = state.RUNNING
        return job

    first, second, third = jobs = [Work(queue, MS) for _ in range(3)]
    for job in jobs:
        policy.add(shares, job)
    assert take() is first
    policy.add(shares, first)
    assert [take(), take()] == [first, second]
    assert not policy.next_queue(shares)
    policy.remove(shares, second)
    assert take() is third


@pytest.mark.parametrize(("before", "after"), [(1e-6, 1), (1e6, 1), (1, 3), (3, 0.5)])
def test_a_changed_weight_takes_effect_at_once(before, after):
    machine, changed, other = Machine(2), Tenant("changed", before), Tenant("other")
    for tenant in (changed, other):
        machine.flood(tenant.queues[MEDIUM], 7 * MS, 4)
    machine.run(300 * MS)
    policy.reweigh(machine.board.policy, changed, 1 / after)
    used = machine.run(500 * MS)
    assert used[changed.queues[MEDIUM]] / used.total() == pytest.approx(
        after / (after + 1), rel=0.05
    )


def test_short_jobs_still_count_after_a_year_at_the_least_weight():
    machine, rich, poor = Machine(1), Tenant("rich", 3), Tenant("poor")
    policy.charge(machine.board.policy, Tenant("old", 1e-6), 365 * 86_400 * 10**9, False)
    for tenant in (rich, poor):
        machine.flood(tenant.queues[MEDIUM], MS // 10, 2)
    machine.run(50 * MS)
    used = machine.run(100 * MS)
    assert used[rich.queues[MEDIUM]] / used.total() == pytest.approx(0.75, rel=0.05)


def test_choosing_among_many_tenants_takes_a_logarithm_of_steps(monkeypatch):
    def steps(count):
        machine = Machine(2)
        for index in range(count):
            machine.flood(Tenant("t", 1 + index % 7).queues[MEDIUM], MS, 1)
        machine.run(count * MS // 2)
        compared.times = 0
        machine.run(200 * MS)
        return compared.times

    def lead(first, second, original=links.lead):
        compared.times += 1
        return original(first, second)

    compared = SimpleNamespace(times=0)
    monkeypatch.setattr(links, "lead", lead)
    assert 0 < steps(2000) < 4 * steps(20)


def test_a_light_tenant_gets_a_slot_at_the_next_pause_of_a_flood():
    machine, heavy, light = Machine(2), Tenant("heavy"), Tenant("light")
    machine.flood(heavy.queues[HIGH], 45 * MS, 8)
    machine.run(250 * MS)
    for _ in range(20):
        machine.submit(job := Work(light.queues[LOW], MS // 10))
        start = machine.now
        machine.run(7 * MS)
        assert job.started_ns - start <= machine.ITEM_NS


def test_only_a_short_job_that_would_interrupt_machine_code_next_may_run_on_its_caller():
    machine, heavy, light = Machine(2), Tenant("heavy"), Tenant("light")
    short = Work(light.queues[LOW], slots.JUMP_NS - 1)
    assert not slots.may_jump(machine.board, short)
    machine.flood(heavy.queues[MEDIUM], 45 * MS, 8)
    machine.run(250 * MS)
    assert not slots.may_jump(machine.board, short)
    for slot in machine.slots:
        slot.is_native = True
    others = [Work(heavy.queues[HIGH], 1), Work(heavy.queues[LOW], 1), Work(short.queue, MS)]
    assert [slots.may_jump(machine.board, x) for x in (short, *others)] == [
        True,
        True,
        False,
        False,
    ]
    machine.submit(Work(light.queues[HIGH], MS))
    assert not slots.may_jump(machine.board, short)


def test_a_short_backlog_of_brief_jobs_wakes_one_worker_and_a_long_one_more():
    machine, queue = Machine(2), Tenant("t").queues[MEDIUM]
    for count in range(1, 30):
        machine.submit(Work(queue, slots.BRIEF_NS // 2))
        is_long = (count - 1) * slots.BRIEF_NS // 2 >= slots.BRIEF_BACKLOG_NS
        assert sum(bool(slot.job) for slot in machine.slots) == 1 + is_long


def test_a_job_that_is_late_ends_without_starting_and_the_first_verdict_stands():
    machine, queue = Machine(1), Tenant("t").queues[MEDIUM]
    first, late = Work(queue, 5 * MS), Work(queue, MS)
    late.deadline_ns = machine.now + MS
    machine.submit(first), machine.submit(late)
    machine.run(10 * MS)
    scheduler.stop(machine.board, late, state.STOPPED, machine.now)
    assert (first.verdict, late.verdict, late.started_ns) == (state.SUCCEEDED, state.TIMED_OUT, 0)
