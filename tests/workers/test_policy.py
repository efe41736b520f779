"""The policy on a simulated clock."""

import heapq
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from manylane_workers import Job, Tenant
from manylane_workers.policy import CREDIT_NS, SLICE_NS, FairPolicy

MS = 1_000_000
LOW, MEDIUM, HIGH = range(3)


class Work(Job):
    def __init__(self, queue, cost_ns):
        super().__init__(queue)
        self.cost_ns = self.left_ns = cost_ns


class Machine:
    """Slots that run slices. Each job that ends is followed by another like it."""

    def __init__(self, slots):
        self.policy = FairPolicy(slots)
        self.slots, self.now, self.running = slots, 0, []

    def flood(self, queue, cost_ns, in_flight):
        for _ in range(in_flight):
            self.policy.add(Work(queue, cost_ns))

    def run(self, duration_ns):
        """Gives the time that each queue had."""
        used, end = Counter(), self.now + duration_ns
        while self.now < end:
            while len(self.running) < self.slots and (queue := self.policy.next_queue()):
                job = self.policy.take(queue)
                assert len(queue.started) <= self.slots
                length = min(job.left_ns, SLICE_NS)
                heapq.heappush(self.running, (self.now + length, id(job), length, job))
            self.now, _, length, job = heapq.heappop(self.running)
            self.policy.charge(job.queue, length)
            used[job.queue] += length
            job.left_ns -= length
            if job.left_ns:
                self.policy.put_back(job)
            else:
                self.policy.remove(job)
                self.policy.add(Work(job.queue, job.cost_ns))
        return used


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
    policy, early, late = FairPolicy(1), Tenant("early"), Tenant("late")
    policy.charge(early.queues[MEDIUM], 1000 * MS, contested=False)
    policy.add(Work(late.queues[MEDIUM], MS))
    assert early.virtual_time - late.virtual_time == CREDIT_NS * early.stride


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
    machine.policy.add(Work(light.queues[LOW], MS))
    assert machine.policy.outranks(light.queues[LOW], heavy.queues[HIGH])
    assert not machine.policy.outranks(heavy.queues[HIGH], light.queues[LOW])
    assert machine.policy.outranks(heavy.queues[HIGH], heavy.queues[LOW])


def test_jobs_start_in_order_and_paused_ones_go_first():
    policy, queue = FairPolicy(2), Tenant("t").queues[MEDIUM]
    first, second, third = jobs = [Work(queue, MS) for _ in range(3)]
    for job in jobs:
        policy.add(job)
    assert policy.take(queue) is first
    policy.put_back(first)
    assert [policy.take(queue), policy.take(queue)] == [first, second]
    assert policy.next_queue() is None
    policy.remove(second)
    assert policy.take(policy.next_queue()) is third
