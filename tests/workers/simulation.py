"""Slots that follow the pool's rules on a simulated clock, in place of threads and machine code."""

from collections import Counter

import manylane_workers
from manylane_workers.rules import convoys, scheduler, slots, state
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

    def again(self):
        return type(self)(self.queue, self.cost_ns)


class Pass(Work):
    """A run in machine code, which a convoy may take along."""

    def __init__(self, queue, cost_ns, route=1):
        super().__init__(queue, cost_ns)
        self.step, self.route, self.burden_ns, self.first_route = 1, route, cost_ns, route
        self.parallel = True
        self.account = state.Account(state.NEVER)
        self.residence = state.Residence(resident=True)
        self.residence.account = self.account

    def again(self):
        return Pass(self.queue, self.cost_ns, self.first_route)


def members(slot):
    found, job = [], slot.job
    while job:
        found.append(job)
        job = job.follower
    return found


class Machine:
    ITEM_NS = MS // 10
    """How long a job takes to notice that it is to pause."""

    def __init__(self, count):
        self.now, self.board = 1, state.Board(slice_ns=SLICE_NS, long_slice_ns=100 * MS)
        board = self.board
        board.policy, board.ledger = state.Policy(count), state.Ledger()
        board.ledger.total = state.Account(state.NEVER)
        board.policy.floor, board.spare = state.Tenant(), state.Slot()
        self.slots = [state.Slot(index) for index in range(count)]
        for slot in self.slots:
            slot.lane, slot.bell = state.Lane(), state.Bell()
            slot.next = slot.next_asleep = board.slots
            board.slots = board.asleep = slot

    def submit(self, job):
        scheduler.submit(self.board, job)
        self._wake()

    def flood(self, queue, cost_ns, in_flight, kind=Work):
        """Each of these jobs, when it ends, is followed by another like it."""
        for _ in range(in_flight):
            self._repeat(kind(queue, cost_ns))

    def run(self, duration_ns):
        """Gives the time that each queue had."""
        used, end = Counter(), self.now + duration_ns
        while self.now < end:
            busy = [slot for slot in self.slots if slot.job]
            step = min([end - self.now, *map(self._until_it_returns, busy)])
            returning = [slot for slot in busy if self._until_it_returns(slot) == step]
            self.now += step
            for slot in busy:
                cpu_ns = step * self._cores(slot)
                convoys.bill(slot, cpu_ns)
                walking = [job for job in members(slot) if job.left_ns]
                for job in walking:
                    job.left_ns = max(0, job.left_ns + -cpu_ns // len(walking))
                    used[job.queue] += cpu_ns // len(walking)
            for slot in returning:
                self._end_slice(slot)
        return used

    def _cores(self, slot):
        """Slots that assist all go to the first that can use them."""
        hosts = [each for each in self.slots if each.job and each.job.parallel]
        guests = sum(each.state == state.ASSISTING for each in self.slots)
        return 1 + guests * (hosts[:1] == [slot])

    def _until_it_returns(self, slot):
        to_next_item = self.ITEM_NS - (self.now - slot.began_ns) % self.ITEM_NS
        left_ns = -(-sum(job.left_ns for job in members(slot)) // self._cores(slot))
        return min(left_ns, to_next_item if slot.lane.pause else slot.until_ns - self.now)

    def _end_slice(self, slot):
        jobs, board = members(slot), self.board
        for job in jobs:
            job.progress = state.PAUSED if job.left_ns else state.FINISHED
        scheduler.end_slice(board, slot, self.now)
        board.ended = state.NO_JOB
        scheduler.choose(board, slot, self.now)
        self._wake()
        for job in jobs:
            if job.repeats and not job.left_ns:
                self._repeat(job.again())

    def _repeat(self, job):
        job.repeats = True
        self.submit(job)

    def _wake(self):
        slots.dispatch(self.board)
        for slot in self.slots:
            if slot.state == state.CALLED:
                slot.bell.rung, self.board.ringing = False, state.NO_BELL
                scheduler.choose(self.board, slot, self.now)
                self._wake()
