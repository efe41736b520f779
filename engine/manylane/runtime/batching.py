"""Requests of equal shapes, joined along their first axis."""

from __future__ import annotations

from time import monotonic_ns

import numpy as np

from manylane.graph import Array
from manylane.runtime.execution import Execution
from manylane.runtime.request import Request
from manylane.vm import Lane, Run
from manylane_workers.rules.state import FINISHED, NEVER, NEW, STOPPED, SUCCEEDED, TIMED_OUT


def join_batch(request: Request, most: int) -> None:
    """Puts a request in a batch that has not started, or else in a new one."""
    pool, batches = request.core.pool, request.version.batches
    key = (request.queue_address, *(value.shape for value in request.values))
    with pool.lock:
        if request.state != NEW:
            return
        batch = batches.get(key)
        if batch is None or len(batch.members) >= most:
            batch = Batch(request, key)
        request.is_held, request.group, batch.members[request] = True, batch, None
        if batch.state == NEW:
            pool.accept(batch, request.tenant.batches)
            request.version.requests[batch], batches[key] = None, batch
            pool.submit(batch)


class Batch(Execution):
    """The job that runs for its members, which are held meanwhile.

    Their inputs are private copies, and their outputs are handed over only at the end, so any one
    of them can be cancelled at once without the others noticing.
    """

    def __init__(self, first: Request, key: object) -> None:
        addresses = first.queue_address, first.account_address, first.residence_address
        super().__init__(*addresses, first.submitted_ns, NEVER, NEVER)
        self.core, self.version, self.model = first.core, first.version, first.model
        self.tenant, self.payer, self.occupant = first.tenant, first.payer, first.occupant
        self.members: dict[Request, None] = {}
        """Those that have not ended."""
        self._key, self.values, self.run, self.outputs = key, [], None, None
        self._rows: dict[Request, list[Array]] = {}
        """The inputs of those that it has started with, and later their outputs."""

    def leave(self, member: Request) -> None:
        self.members.pop(member, None)
        if not self.members:
            self._close()
            self.core.pool.stop(self, None, STOPPED)

    def advance(self, lane: Lane, until_ns: int, borrowed: bool) -> int:
        if not self._rows:
            with self.core.pool.lock:
                self._close()
                self._rows = {member: member.values for member in self.members}
                for member in self.members:
                    member.started_ns = monotonic_ns()
            if not self._rows:
                return FINISHED
            if any(member.stretch_rows is not None for member in self._rows):
                self.be_timed()
            if len(self._rows) > 1:  # Its inputs are joined, and its outputs are parted, by copies.
                each = next(iter(self._rows))
                nbytes = sum(value.nbytes for value in self._rows[each]) + each.extra_bytes
                self.extra_bytes = self.copied_bytes = len(self._rows) * nbytes
        progress = super().advance(lane, until_ns, borrowed)
        if progress == FINISHED and self.outputs is not None:
            parts = [_parted(output, len(self._rows)) for output in self.outputs]
            self._rows = dict(zip(self._rows, map(list, zip(*parts, strict=True)), strict=True))
        return progress

    def finish(self) -> None:
        pool = self.core.pool
        self.core.lobby.leave(self)
        self.put_meter_back()
        self._close()
        for member in [*self.members]:
            if member.state == NEW and not self.verdict:
                self._hand_over(member)
                pool.stop(
                    member, None, SUCCEEDED if self.ended_ns < member.deadline_ns else TIMED_OUT
                )
            elif member.state == NEW:  # One may have caused the failure, so each gets its own run.
                member.started_ns = 0
                pool.submit(member)
            member.group = None
        self.version.leave(self)
        self.error, self.members = None, {}

    def _advance(self, run: Run, lane: Lane, until_ns: int) -> bool:
        if not self.values:
            self._lease()
            columns = zip(*self._rows.values(), strict=True)
            self.values += [np.concatenate(x) if len(x) > 1 else x[0] for x in columns]
        return super()._advance(run, lane, until_ns)

    def _close(self) -> None:
        if self.version.batches.get(self._key) is self:
            del self.version.batches[self._key]

    def _hand_over(self, member: Request) -> None:
        member.outputs, member.run, member.batch = self._rows[member], self.run, len(self._rows)
        member.active_ns, member.cpu_ns = self.active_ns, self.cpu_ns // len(self._rows)
        if member.stretch_rows is not None:
            member.stretch_rows, member.slices = self.stretch_rows, self.slices


def _parted(output: Array, count: int) -> list[Array]:
    return [part.copy() for part in np.split(output, count)] if count > 1 else [output]
