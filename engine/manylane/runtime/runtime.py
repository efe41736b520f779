"""The runtime, where every program starts."""

from __future__ import annotations

import enum
import os
from functools import partial
from types import TracebackType
from typing import Any, Self, Unpack

from manylane.errors import UsageError
from manylane.limits import MAX_THREADS
from manylane.runtime import loading, options
from manylane.runtime.core import Core
from manylane.runtime.cores import default_threads
from manylane.runtime.network import Network
from manylane.runtime.options import LoadKeywords, Properties
from manylane.runtime.statistics import NetworkStatistics, Statistics, TenantStatistics
from manylane.runtime.version import TenantState
from manylane_workers import Chore


class _Omitted(enum.Enum):
    UNCHANGED = enum.auto()


_UNCHANGED = _Omitted.UNCHANGED


class Runtime:
    """Loads networks and shares the cores and memory between their tenants.

    It starts on first use, and belongs to no thread, task or event loop.

    `threads` caps the cores in use: by default `MANYLANE_THREADS`, else what the CPU affinity and
    the cgroup quota allow. `memory_budget` caps resident weights and working memory, in bytes.
    `logger` is any structlog logger; without one, events go to the standard logger `manylane`.
    `network_cache` is a folder in which to keep compiled networks, weights included.
    """

    def __init__(
        self,
        *,
        threads: int | None = None,
        memory_budget: int | None = None,
        logger: Any = None,
        network_cache: str | os.PathLike[str] | None = None,
    ) -> None:
        if threads is None:
            threads = default_threads()
        if logger is not None and not (hasattr(logger, "info") and hasattr(logger, "warning")):
            raise UsageError(f"logger must be a structlog logger, not {logger!r}")
        self._core = Core(
            options.check_count("threads", threads, MAX_THREADS),
            options.check_budget(memory_budget),
            logger,
            options.check_folder("network_cache", network_cache),
        )

    @property
    def threads(self) -> int:
        return self._core.threads

    @property
    def networks(self) -> tuple[Network, ...]:
        """The loaded networks, oldest first."""
        return tuple(self._core.networks)

    async def load(self, source: Any, **keywords: Unpack[LoadKeywords]) -> Network:
        """Loads a path, bytes, `hf://owner/repo/file`, an `onnx.ModelProto` or a `Graph`.

        Every call gives a new network with its own profiler. `Properties` lists the keywords.
        """
        return await loading.outcome(self._begin_load(source, keywords), Network._begin_unload)

    def load_blocking(self, source: Any, **keywords: Unpack[LoadKeywords]) -> Network:
        self._core.check_may_block("load_blocking")
        return loading.outcome_blocking(self._begin_load(source, keywords), Network._begin_unload)

    def set_tenant(
        self,
        name: str,
        *,
        weight: float | None = None,
        max_pending: int | None = None,
        memory_budget: int | _Omitted | None = _UNCHANGED,
    ) -> None:
        """Changes what is given, at once, and leaves the rest. `memory_budget=None` lifts it."""
        core = self._core
        core.check_open()
        options.check_name("a tenant's name", name)
        # All are checked before any is changed.
        if weight is not None:
            weight = options.check_weight(weight)
        if max_pending is not None:
            max_pending = options.check_count("max_pending", max_pending)
        if memory_budget is not _UNCHANGED:
            memory_budget = options.check_budget(memory_budget)
        tenant = core.tenant(name)
        tenant.set_weight(weight or tenant.weight)
        tenant.max_pending = max_pending or tenant.max_pending
        if memory_budget is not _UNCHANGED:
            core.memory.set_budget(tenant.account, memory_budget)

    def statistics(self) -> Statistics:
        core = self._core
        if core.inherited:
            core.check_open()
        memory = core.memory
        tenants = {name: self._of_tenant(tenant) for name, tenant in core.tenants.copy().items()}
        return Statistics(
            threads=core.threads,
            memory_budget=memory.total.budget,
            weight_bytes=memory.total.weight_bytes,
            working_bytes=memory.working_bytes(memory.total),
            spilled_bytes=memory.store.spill.used_bytes,
            dropped_events=core.events.dropped,
            tenants=tenants,
            networks=tuple(map(self._of_network, self.networks)),
        )

    async def aclose(self) -> None:
        """Refuses new work, lets what is in flight finish, delivers the log, and ends all threads.

        If it is cancelled, it cancels the requests in flight, and closing goes on by itself.
        """
        try:
            await self._core.begin_close().wait()
        except BaseException:
            self._core.cancel_everything()
            raise
        self._core.join()

    def close(self) -> None:
        """`aclose`, blocking."""
        self._core.check_may_block("close")
        try:
            self._core.begin_close().wait_blocking()
        except BaseException:
            self._core.cancel_everything()
            raise
        self._core.join()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._cut_short(error) and not isinstance(error, GeneratorExit):
            await self._core.begin_close().wait_through_cancellation()
            self._core.join()
        else:
            await self.aclose()

    def __enter__(self) -> Self:
        self._core.check_open()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._cut_short(error)
        self.close()

    def _cut_short(self, error: BaseException | None) -> bool:
        """After Ctrl-C or a cancellation nobody wants to wait for a long queue, so cancel it."""
        if error is None or isinstance(error, Exception):
            return False
        self._core.begin_close()
        self._core.cancel_everything()
        return True

    def _begin_load(self, source: Any, keywords: LoadKeywords) -> Chore[Network]:
        properties = options.read_properties(keywords)
        return self._core.submit_load(partial(_load, self._core, source, properties))

    def _of_tenant(self, tenant: TenantState) -> TenantStatistics:
        account = tenant.account
        return TenantStatistics(
            **tenant.tally.usage(list(tenant.pending), tenant.cpu_ns, account.weight_bytes),
            working_bytes=self._core.memory.working_bytes(account),
            weight=tenant.weight,
            max_pending=tenant.max_pending,
            memory_budget=account.budget,
        )

    def _of_network(self, network: Network) -> NetworkStatistics:
        version = network._version
        tally, occupant = version.tally, version.occupant
        pending = [job for job in list(version.requests) if not job.members]
        return NetworkStatistics(
            **tally.usage(pending, tally.cpu_ns, occupant.weights.nbytes),
            id=version.label.id,
            name=version.label.name,
            tenant=version.label.tenant,
            resident=occupant.resident,
            evictions=tally.evictions,
        )


def _load(core: Core, source: Any, properties: Properties) -> Network:
    version = loading.load_version(core, source, properties, None)
    network = Network(core, version, properties)
    loading.announce(core, version, properties, replaced=False)
    core.networks[network] = None
    return network
