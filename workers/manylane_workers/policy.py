"""Who runs next. It is pure: it has no clock, lock or thread, and is told what time was used.

Guarantees, among tenants that have work to run:

- They get CPU time in proportion to their weights. Each has a *virtual time*, its CPU time
  divided by its weight, and the one with the least goes next.
- A share that goes unused is lent out, not saved up. Nobody falls further behind the tenant in
  service than `CREDIT_NS` of that tenant's CPU time. This small credit lets a light tenant preempt
  a heavy one, and carries a tenant across the gap between one request and its next.
- Priority orders the work within a tenant and buys no share. Work that waits behind a higher
  priority keeps `RESERVED_SHARE` of the tenant's time.
- Within a priority, jobs start in order of arrival, at most `slots` are started at once, and
  paused jobs go on before new ones start.
"""

from __future__ import annotations

from collections import OrderedDict
from itertools import islice
from operator import attrgetter

from manylane_workers.jobs import Job

PRIORITIES = 3
SLICE_NS = 3_000_000
"""How long a job runs, while it has rivals, before the policy is asked again."""
CREDIT_NS = 12_000_000
RESERVED_SHARE = 0.05
MERGE_WINDOW = 256
"""How far down a queue to look for jobs to merge."""

_UNIT = 1 << 40
_virtual_time = attrgetter("tenant.virtual_time")


class Tenant:
    __slots__ = (
        "cpu_ns",
        "credit",
        "max_pending",
        "name",
        "pending",
        "pending_elsewhere",
        "queues",
        "stride",
        "virtual_time",
        "weight",
    )

    def __init__(self, name: str, weight: float = 1, max_pending: int = 16_384) -> None:
        self.name = name
        self.max_pending = max_pending
        self.pending: set[Job] = set()
        """Jobs that were accepted and have not ended."""
        self.pending_elsewhere = 0
        """Work that counts against `max_pending` without being a job."""
        self.queues = tuple(Queue(self, priority) for priority in range(PRIORITIES))
        # Integers: a float would stop noticing short jobs once it had grown large.
        self.virtual_time = 0
        self.cpu_ns = 0
        self.set_weight(weight)

    def has_room(self) -> bool:
        return len(self.pending) + self.pending_elsewhere < self.max_pending

    def set_weight(self, weight: float) -> None:
        self.weight = weight
        self.stride = max(1, round(_UNIT / weight))
        self.credit = CREDIT_NS * self.stride


class Queue:
    """The jobs of one tenant at one priority. Higher numbers are more urgent."""

    __slots__ = ("fresh", "owed_ns", "paused", "priority", "started", "tenant")

    def __init__(self, tenant: Tenant, priority: int) -> None:
        self.tenant = tenant
        self.priority = priority
        self.fresh: OrderedDict[Job, None] = OrderedDict()
        self.paused: dict[Job, None] = {}
        self.started: set[Job] = set()
        """Jobs that are running, paused or blocked."""
        self.owed_ns = 0.0
        """Reserved time that this queue has waited for and not had."""

    def rank(self) -> int:
        """Its priority, or more than any priority once it is owed a whole slice."""
        return self.priority + PRIORITIES * (self.owed_ns >= SLICE_NS)


class FairPolicy:
    def __init__(self, slots: int) -> None:
        self.slots = slots
        self.ready: dict[Queue, None] = {}
        """The queues that have a job for a slot."""
        self._floor = 0

    def add(self, job: Job) -> None:
        """Queues a new job."""
        queue = job.queue
        queue.fresh[job] = None
        if queue.tenant.virtual_time < self._floor:
            queue.tenant.virtual_time = self._floor
        if len(queue.started) < self.slots:
            self.ready[queue] = None

    def put_back(self, job: Job) -> None:
        """Queues a started job, to go on where it stopped."""
        job.queue.paused[job] = None
        self.ready[job.queue] = None

    def put_first(self, job: Job) -> None:
        """Queues a job that has not started, ahead of the others of its kind."""
        self.add(job)
        job.queue.fresh.move_to_end(job, last=False)

    def remove(self, job: Job) -> None:
        """Forgets a job, wherever it is."""
        queue = job.queue
        queue.started.discard(job)
        if queue.fresh or queue.paused or self.ready:
            queue.fresh.pop(job, None)
            queue.paused.pop(job, None)
            self._review(queue)

    def next_queue(self) -> Queue | None:
        ready = self.ready
        if len(ready) <= 1:
            return next(iter(ready), None)
        tenant = min(ready, key=_virtual_time).tenant
        return max((queue for queue in tenant.queues if queue in ready), key=Queue.rank)

    def take(self, queue: Queue) -> Job:
        """Takes the next job of a ready queue, merged with its like if it allows that."""
        if queue.paused:
            job = next(iter(queue.paused))
            del queue.paused[job]
        else:
            job = queue.fresh.popitem(last=False)[0]
            if job.merge_key is not None:
                job = self._merge(job)
        self.start(job)
        self._review(queue)
        return job

    def start(self, job: Job) -> None:
        """Notes that a job has been given a slot, whether or not it was ever queued."""
        queue = job.queue
        queue.started.add(job)
        tenant = queue.tenant
        if tenant.virtual_time <= self._floor:
            tenant.virtual_time = self._floor
        elif (floor := tenant.virtual_time - tenant.credit) > self._floor:
            self._floor = floor

    def charge(self, queue: Queue, cpu_ns: int, *, contested: bool = True) -> None:
        """Counts CPU time. Time that nobody else wanted is not held against the tenant."""
        tenant = queue.tenant
        tenant.cpu_ns += cpu_ns
        tenant.virtual_time += cpu_ns * tenant.stride
        if not contested and (floor := tenant.virtual_time - tenant.credit) > self._floor:
            self._floor = floor
        if queue.owed_ns or len(self.ready) > (queue in self.ready):
            for sibling in tenant.queues:
                if sibling in self.ready:
                    sibling.owed_ns += cpu_ns * RESERVED_SHARE
            queue.owed_ns -= cpu_ns
            if not any(higher in self.ready for higher in tenant.queues[queue.priority + 1 :]):
                queue.owed_ns = max(0.0, queue.owed_ns)  # It has kept nobody waiting.

    def outranks(self, first: Queue, second: Queue) -> bool:
        """Whether `first` is so far ahead in line that it should interrupt `second`."""
        if first.tenant is second.tenant:
            return first.rank() > second.rank()
        lead = second.tenant.virtual_time - first.tenant.virtual_time
        return lead > SLICE_NS * second.tenant.stride

    def _merge(self, first: Job) -> Job:
        fresh = first.queue.fresh
        alike = (job for job in islice(fresh, MERGE_WINDOW) if job.merge_key == first.merge_key)
        members = [first, *islice(alike, first.merge_limit - 1)]
        if len(members) == 1:
            return first
        for member in members[1:]:
            del fresh[member]
        group = first.merge(members)
        group.members = members
        return group

    def _review(self, queue: Queue) -> None:
        if queue.paused or (queue.fresh and len(queue.started) < self.slots):
            self.ready[queue] = None
        else:
            self.ready.pop(queue, None)
            if not queue.started:
                queue.owed_ns = 0.0
