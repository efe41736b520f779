"""Slots that follow the pool's rules on a simulated clock, in place of threads and machine code."""

from collections import Counter

import manylane_workers
from manylane_workers.rules import scheduler, slots, state
from manylane_workers.rules.policy import SLICE_NS

MS = 1_000_000
LOW, MEDIUM, HIGH = range(3)


class Tenant(manylane_workers.Tenant):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        for queue in self.queues:
            queue.tenant = self


class Work(state.Job):
    repeats = False

    def __init__(self, queue, cost_ns):
        self.queue, self.deadline_ns = queue, state.NEVER
        self.cost_ns = self.left_ns = self.expected_ns = cost_ns


class Machine:
    ITEM_NS = MS // 10
    """How long a job takes to notice that it is to pause."""

    def __init__(self, count):
        self.now, self.board = 1, state.Board(slice_ns=SLICE_NS, long_slice_ns=100 * MS)
        board = self.board
        board.policy, board.ledger = state.Policy(count), state.Ledger()
        board.policy.floor, board.spare = state.Tenant(), state.Slot()
        self.slots = [state.Slot(index) for index in range(count)]
        for slot in self.slots:
            slot.lane, slot.bell = state.Lane(), state.Bell()
            slot.next = slot.next_asleep = board.slots
            board.slots = board.asleep = slot

    def submit(self, job):
        scheduler.submit(self.board, job)
        self._wake()

    def flood(self, queue, cost_ns, in_flight):
        """Each of these jobs, when it ends, is followed by another like it."""
        for _ in range(in_flight):
            job = Work(queue, cost_ns)
            job.repeats = True
            self.submit(job)

    def run(self, duration_ns):
        """Gives the time that each queue had."""
        used, end = Counter(), self.now + duration_ns
        while self.now < end:
            busy = [slot for slot in self.slots if slot.job]
            step = min([end - self.now, *map(self._until_it_returns, busy)])
            returning = [slot for slot in busy if self._until_it_returns(slot) == step]
            self.now += step
            for slot in busy:
                slot.job.left_ns -= step
                slot.job.unbilled_ns += step
                used[slot.job.queue] += step
            for slot in returning:
                self._end_slice(slot)
        return used

    def _until_it_returns(self, slot):
        to_next_item = self.ITEM_NS - (self.now - slot.began_ns) % self.ITEM_NS
        return min(slot.job.left_ns, to_next_item if slot.lane.pause else slot.until_ns - self.now)

    def _end_slice(self, slot):
        job, board = slot.job, self.board
        scheduler.end_slice(board, slot, state.PAUSED if job.left_ns else state.FINISHED, self.now)
        board.ended = state.NO_JOB
        scheduler.choose(board, slot, self.now)
        self._wake()
        if job.repeats and not job.left_ns:
            self.flood(job.queue, job.cost_ns, 1)

    def _wake(self):
        slots.dispatch(self.board)
        for slot in self.slots:
            if slot.state == state.CALLED:
                slot.bell.rung, self.board.ringing = False, state.NO_BELL
                scheduler.choose(self.board, slot, self.now)
                self._wake()
