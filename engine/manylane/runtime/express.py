"""The express lane: a very short run on an idle runtime, on the caller's thread, without a job.

Scheduling a request costs more Python than such a run takes. The lane is only ever an attempt. If
anything is out of the ordinary, or the run fails or overstays, it gives None, and the request goes
the ordinary way as if nothing had happened: runs can be repeated.

It holds the locks of the pool and of the memory while it runs. So nothing else can take its slot,
its arena or its weights, and there is no state for Ctrl-C to leave half changed.
"""

from __future__ import annotations

from time import monotonic_ns
from typing import TYPE_CHECKING

from manylane.runtime.outputs import Outputs
from manylane_workers import Pool

if TYPE_CHECKING:
    from manylane.runtime.memory import Memory
    from manylane.runtime.version import TenantState, Version

BLOCKING_NS = 400_000
"""The longest run for a blocking caller."""
ON_LOOP_NS = 40_000
"""The longest run for an event loop, which would spend as long on handing it to a worker."""
MOST_ON_LOOP = 48
"""How many runs an event loop may do in one of its rounds."""
OVERSTAY_NS = 800_000
RESPITE_NS = 50_000_000
"""How long the lane stays shut once it may have kept someone waiting."""


class ExpressLane:
    def __init__(self, pool: Pool, memory: Memory) -> None:
        self._pool = pool
        self._memory = memory
        self._last_tenant: TenantState | None = None
        self._shut_until_ns = 0

    def attempt(
        self, version: Version, tenant: TenantState, inputs: object, in_place: bool
    ) -> Outputs | None:
        submitted, pool = monotonic_ns(), self._pool
        if tenant is not self._last_tenant:  # Tenants that take turns need their shares kept.
            self._last_tenant = tenant
            return None
        if pool.lock.locked():  # Another thread has work, and the two could run side by side.
            self._shut_until_ns = submitted + RESPITE_NS
        if submitted < self._shut_until_ns or version.profiler.enabled or tenant.pending:
            return None
        try:
            model = version.model
            run = model.program.start(model.ports.bind(inputs, in_place, False))
            if model.ports.shape_changes != version.expected_for:
                return None
            with pool.lock, self._memory.lock:
                lane = pool.idle_lane(tenant)
                arena = self._memory.idle_arena(version.occupant, tenant.account)
                if lane is None or arena is None or version.retired:
                    return None
                start = monotonic_ns()
                finished = run.advance(lane, arena, start + OVERSTAY_NS)  # type: ignore[arg-type]
                version.occupant.last_used_ns = end = monotonic_ns()
                # The CPU clock takes a system call to read, and for so short a run the two agree.
                cpu_ns = end - start
                if cpu_ns > OVERSTAY_NS:  # Most likely it waited for the GIL behind a busy thread.
                    cpu_ns, self._shut_until_ns = version.expected_ns, end + RESPITE_NS
                pool.charge(tenant, cpu_ns)
        except Exception:  # The ordinary way meets it again, and reports it.
            return None
        if not finished:
            return None
        version.note_run(cpu_ns, version.expected_for)
        version.tally.cpu_ns += cpu_ns
        for tally in (tenant.tally, version.tally):
            tally.counts["ok"] += 1
            tally.latencies_ns.append(end - submitted)
        return Outputs(model.ports.positions, run.outputs, (start - submitted, end - start, cpu_ns))
