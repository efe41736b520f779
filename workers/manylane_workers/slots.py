"""Slots, the permits to use a core, and the rules for which of them to disturb."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Protocol

from manylane_workers.jobs import Job
from manylane_workers.policy import FairPolicy, Queue

BRIEF_NS = 40_000
"""Shorter jobs are mostly Python, so that a second worker would only fight for the GIL."""
SHORT_NS = 400_000
"""About how long the news that a job has finished may be held back, behind a backlog."""
MOST_HELD_BACK = 48
WORTH_HELP_NS = 1_000_000
"""A shorter job gets help from idle slots only: it would end before a switch had paid off."""


class Flag(Protocol):
    value: int


class Lane(Protocol):
    """What jobs need of a slot, supplied by the pool's user."""

    @property
    def pause(self) -> Flag:
        """The pool raises it to make `Job.advance` or `assist` return soon."""

    def give_way(self) -> None:
        """Has the lane's thread offer its core to other threads, a few times in the next moment."""

    def assist(self) -> object:
        """Works on the jobs of other slots, until `pause` or until there is nothing to do."""


class Slot:
    """Each slot has a resident worker, which sleeps while a blocking caller borrows the slot."""

    __slots__ = (
        "assisting",
        "borrowed",
        "contested",
        "finished",
        "index",
        "job",
        "lane",
        "pause",
        "slice_ns",
        "wake",
    )

    def __init__(self, index: int, lane: Lane) -> None:
        self.index = index
        self.lane = lane
        self.pause = lane.pause
        self.job: Job | None = None
        self.borrowed = False
        self.assisting = False
        self.contested = False
        """Whether its job had rivals when it began this slice."""
        self.slice_ns = 0
        self.finished: list[Job] = []
        """Jobs that its worker has finished, and whose waiters have not been told."""
        self.wake = threading.Lock()
        """Held, except from when the worker is called until it has woken."""
        self.wake.acquire()

    def may_hold_back(self, job: Job | None) -> bool:
        """Whether the finished jobs can wait for one more, to be announced together.

        Waking an event loop for each short job would hand the GIL back and forth every time.
        """
        if job is None or job.queue is not self.finished[0].queue:
            return False
        held = len(self.finished)
        is_soon = job.expected_ns < BRIEF_NS or held * job.expected_ns < SHORT_NS
        return is_soon and held < MOST_HELD_BACK

    def announce(self, going_on_to: Job | None = None) -> bool:
        """Wakes those who wait for the finished jobs. True if they had gone ahead of another."""
        for job in self.finished:
            job.open()
        urgent = going_on_to is not None and going_on_to.queue is not self.finished[0].queue
        self.finished.clear()
        return urgent


def deserves_help(slots: Sequence[Slot], policy: FairPolicy, rival: Queue) -> bool:
    """Whether a running job has a better claim than `rival` to one more slot.

    This is how a tenant with a single request in flight can have a share of more than one core.
    """
    for slot in slots:
        job = slot.job
        if (
            job is not None
            and job.parallel
            and slot.contested  # Otherwise its tenant has used time that is not charged yet.
            and job.expected_ns >= WORTH_HELP_NS
            and job.queue.tenant is not rival.tenant
            and policy.outranks(job.queue, rival)
        ):
            return True
    return False


def make_way(slots: Sequence[Slot], policy: FairPolicy, queue: Queue) -> None:
    """With no slot asleep, pauses those that should turn to `queue`, if any."""
    outranked = []
    for slot in slots:
        if slot.job is not None:
            if slot.job.queue is not queue and policy.outranks(queue, slot.job.queue):
                outranked.append((slot.job.queue.tenant.virtual_time, -slot.job.queue.rank(), slot))
        elif slot.assisting and not deserves_help(slots, policy, queue):
            slot.pause.value = 1
            return
    # Two, because one may be in a stretch that cannot pause. The first to stop takes the job.
    outranked.sort(key=lambda entry: entry[:2])
    for *_, slot in outranked[-2:]:
        slot.pause.value = 1
    if not outranked:
        end_long_slices(slots, queue)


def end_long_slices(slots: Sequence[Slot], rival: Queue) -> None:
    """Makes jobs that believe they have no rival report their time and ask the policy again."""
    for slot in slots:
        if slot.job is not None and not slot.contested and slot.job.queue is not rival:
            slot.pause.value = 1
