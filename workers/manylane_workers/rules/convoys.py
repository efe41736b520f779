"""Convoys: jobs that read the same weights take a slice together, and share each pass over them.

The job whose turn has come is the leader. It waits for nobody, and takes along only jobs that

- are queued already, with its route, and have memory at hand;
- are in its own queue, or in the most urgent one of a tenant that it would not interrupt;
- leave time for the deadline of every member, and overtake no job that has one.

Each member is charged its part of the slice, and ends or pauses by itself.
"""

from __future__ import annotations

from manylane_workers.rules.ledger import needs_no_python
from manylane_workers.rules.links import after
from manylane_workers.rules.policy import best_queue, next_job, outranks
from manylane_workers.rules.state import NEVER, NO_JOB, Board, Job, Queue, Slot

MOST_MEMBERS = 16
MOST_LOOKS = 32
"""How many tenants are looked at, and how many jobs of each. The pool's mutex is held meanwhile."""


def put_in_front(slot: Slot, job: Job) -> None:
    """Gives a slot a convoy of one. Until its slice begins, `until_ns` is the first deadline."""
    slot.job, slot.members = job, 1
    slot.burden_ns, slot.until_ns = job.burden_ns, job.deadline_ns


def gather(board: Board, slot: Slot, now_ns: int) -> None:
    """Links followers behind a slot's job. They are still queued, so the heap stays as it is."""
    own, tenant, looks = slot.job.queue, board.policy.first, 0
    while tenant and looks < MOST_LOOKS and slot.members < MOST_MEMBERS:
        queue = best_queue(tenant)
        is_near = not outranks(own, queue)
        if is_near:
            _gather_from(board, slot, queue, now_ns)
        tenant, looks = after(tenant, is_near), looks + 1


def bill(slot: Slot, cpu_ns: int) -> None:
    """Divides the time of a slice among its members."""
    job, left_ns = slot.job.follower, cpu_ns
    while job:
        part_ns = int(cpu_ns * (job.burden_ns / slot.burden_ns))
        job.unbilled_ns += part_ns
        job, left_ns = job.follower, left_ns - part_ns
    slot.job.unbilled_ns += left_ns


def _gather_from(board: Board, slot: Slot, queue: Queue, now_ns: int) -> None:
    leader, last, job, looks = slot.job, slot.job, next_job(queue), 0
    while last.follower:
        last = last.follower
    while job and looks < MOST_LOOKS and slot.members < MOST_MEMBERS:
        until_ns = min(slot.until_ns, job.deadline_ns)
        if (
            job is not leader
            and job.route == leader.route
            and slot.burden_ns + job.burden_ns < until_ns - now_ns
            and needs_no_python(board.ledger, job, now_ns)
        ):
            last.follower = job
            last, slot.until_ns = job, until_ns
            slot.members += 1
            slot.burden_ns += job.burden_ns
        elif job is not leader and job.deadline_ns != NEVER:
            return
        job, looks = NO_JOB if job.next is next_job(queue) else job.next, looks + 1
