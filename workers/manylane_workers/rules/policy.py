"""Who runs next. It is told what time was used.

Guarantees, among tenants that have work to run:

- They get CPU time in proportion to their weights. Each has a *virtual time*, its CPU time
  divided by its weight, and the one with the least goes next.
- A share that goes unused is lent out, not saved up. Nobody falls further behind the tenant in
  service than `CREDIT_NS` of that tenant's CPU time. This small credit lets a light tenant preempt
  a heavy one, and carries a tenant across the gap between one request and its next.
- Priority orders the work within a tenant and buys no share. Work that waits behind a higher
  priority keeps `RESERVED_SHARE` of the tenant's time.
- Within a priority, jobs start in order of arrival, at most `slots` are started at once, and
  paused jobs go on before new ones start. Only those that join a convoy start early.
"""

from __future__ import annotations

from manylane_workers.rules.links import appended, lead, pulled, pushed, without
from manylane_workers.rules.state import NO_QUEUE, QUEUED, Job, Policy, Queue, Tenant

PRIORITIES = 3
SLICE_NS = 3_000_000
"""How long a job runs, while it has rivals, before the policy is asked again."""
CREDIT_NS = 12_000_000
RESERVED_SHARE = 0.05


def add(policy: Policy, job: Job) -> None:
    """Queues a job: a new one, or one that is to go on where it stopped."""
    queue = job.queue
    job.state = QUEUED
    if job.is_started:
        queue.paused = appended(queue.paused, job)
    else:
        queue.fresh = appended(queue.fresh, job)
        policy.backlog_ns += min(job.expected_ns, SLICE_NS)
    _review(policy, queue)


def next_queue(policy: Policy) -> Queue:
    return best_queue(policy.first) if policy.first else NO_QUEUE


def best_queue(tenant: Tenant) -> Queue:
    best, queue = NO_QUEUE, tenant.highest
    while queue:
        if queue.is_ready and (not best or _rank(queue) > _rank(best)):
            best = queue
        queue = queue.lower
    return best


def next_job(queue: Queue) -> Job:
    return queue.paused if queue.paused else queue.fresh


def start(policy: Policy, job: Job) -> None:
    """Notes that a job is given a slot, whether or not it was queued."""
    queue = job.queue
    _unqueue(policy, job)
    if not job.is_started:
        job.is_started = True
        queue.started += 1
    _review(policy, queue)
    _spend(policy, queue.tenant, max(0.0, lead(policy.floor, queue.tenant)))
    _raise_floor(policy, queue.tenant)


def remove(policy: Policy, job: Job) -> None:
    """Forgets a job, wherever it is."""
    _unqueue(policy, job)
    job.queue.started -= job.is_started
    _review(policy, job.queue)


def charge(policy: Policy, tenant: Tenant, cpu_ns: int, contested: bool) -> None:
    """Counts CPU time. Time that nobody else wanted is not held against the tenant."""
    tenant.cpu_ns += cpu_ns
    _spend(policy, tenant, max(0.0, lead(policy.floor, tenant)) + cpu_ns * tenant.stride)
    if not contested:
        _raise_floor(policy, tenant)


def reserve(served: Queue, cpu_ns: int) -> None:
    """Sets aside a part of the time that one queue has had for its tenant's others."""
    queue, is_ahead_of_turn = served.tenant.highest, False
    while queue:
        if queue.is_ready:
            queue.owed_ns += cpu_ns * RESERVED_SHARE
            is_ahead_of_turn |= queue.priority > served.priority
        queue = queue.lower
    served.owed_ns -= cpu_ns
    if not is_ahead_of_turn:
        served.owed_ns = max(0.0, served.owed_ns)


def reweigh(policy: Policy, tenant: Tenant, stride: float) -> None:
    """What it has used beyond the others is counted again, if the new weight makes that less."""
    ahead = max(0.0, lead(tenant, policy.floor))
    _spend(policy, tenant, ahead * min(0.0, stride / tenant.stride - 1))
    tenant.stride = stride


def outranks(first: Queue, second: Queue) -> bool:
    """Whether `first` is so far ahead in line that it should interrupt `second`."""
    if first.tenant is second.tenant:
        return _rank(first) > _rank(second)
    return lead(second.tenant, first.tenant) > SLICE_NS * second.tenant.stride


def comes_before(first: Queue, second: Queue) -> bool:
    if first.tenant is second.tenant:
        return _rank(first) > _rank(second)
    return lead(second.tenant, first.tenant) > 0


def _rank(queue: Queue) -> int:
    """Its priority, or more than any priority once it is owed a whole slice."""
    return queue.priority + PRIORITIES * (queue.owed_ns >= SLICE_NS)


def _unqueue(policy: Policy, job: Job) -> None:
    queue = job.queue
    if job.state == QUEUED and job.is_started:
        queue.paused = without(queue.paused, job)
    elif job.state == QUEUED:
        queue.fresh = without(queue.fresh, job)
        policy.backlog_ns -= min(job.expected_ns, SLICE_NS)


def _review(policy: Policy, queue: Queue) -> None:
    """Keeps a tenant in the heap for as long as one of its queues is ready."""
    tenant = queue.tenant
    is_ready = bool(queue.paused) or (bool(queue.fresh) and queue.started < policy.slots)
    if not is_ready and not queue.started:
        queue.owed_ns = 0.0
    change, queue.is_ready = int(is_ready) - int(queue.is_ready), is_ready
    policy.ready_queues += change
    tenant.ready_queues += change
    if change > 0 and tenant.ready_queues == 1:
        _advance(tenant, max(0.0, lead(policy.floor, tenant)))
        policy.first = pushed(policy.first, tenant)
    elif change < 0 and not tenant.ready_queues:
        policy.first = pulled(policy.first, tenant)


def _spend(policy: Policy, tenant: Tenant, time: float) -> None:
    _advance(tenant, time)
    if time and tenant.ready_queues:
        policy.first = pushed(pulled(policy.first, tenant), tenant)


def _raise_floor(policy: Policy, tenant: Tenant) -> None:
    _advance(policy.floor, max(0.0, lead(tenant, policy.floor) - CREDIT_NS * tenant.stride))


def _advance(tenant: Tenant, time: float) -> None:
    """Kahan's sum. A single float would stop noticing short jobs once it had grown large."""
    before, step = tenant.time, tenant.residue + time
    tenant.time = before + step
    tenant.residue = step - (tenant.time - before)
