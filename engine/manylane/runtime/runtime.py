"""The runtime, where every program starts."""

from __future__ import annotations

import enum
import os
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import Any, Self, Unpack

from manylane.errors import UsageError
from manylane.limits import MAX_THREADS
from manylane.runtime import loading, options
from manylane.runtime.core import Core
from manylane.runtime.cpu_quota import default_threads
from manylane.runtime.network import Network
from manylane.runtime.options import LoadKeywords, Properties
from manylane.runtime.request import Request
from manylane.runtime.statistics import NetworkStatistics, Statistics, TenantStatistics
from manylane.runtime.version import TenantState
from manylane_workers import Errand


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
        return await self._begin_load(source, keywords).outcome()

    def load_blocking(self, source: Any, **keywords: Unpack[LoadKeywords]) -> Network:
        owner = self._core.tenants.get(str(keywords.get("tenant", "default")))
        self._core.check_may_block("load_blocking", bool(owner and owner.account.strict))
        return self._begin_load(source, keywords).outcome_blocking()

    def set_tenant(
        self,
        name: str,
        *,
        weight: float | None = None,
        max_pending: int | None = None,
        memory_budget: int | _Omitted | None = _UNCHANGED,
        strict: bool | None = None,
    ) -> None:
        """Changes what is given, at once, and leaves the rest. `memory_budget=None` lifts it.

        A `strict` tenant is refused what would pass its budget even alone, all memory counted.
        """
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
        if strict is not None and not isinstance(strict, bool):
            raise UsageError(f"strict must be True or False, not {strict!r}")
        with core.pool.lock:
            tenant = core.tenant(name)
            if weight is not None:
                core.pool.set_weight(tenant, weight)
            tenant.max_pending = max_pending or tenant.max_pending
            if strict is not None:
                tenant.account.strict = strict
            if memory_budget is not _UNCHANGED:
                tenant.account.set_budget(memory_budget)
            if core.versions and (strict is not None or memory_budget is not _UNCHANGED):
                core.lobby.watch(tenant.account)
                core.keeper.start_ticking()

    def remove_tenant(self, name: str) -> None:
        """Forgets a tenant's settings and counts. It must have no networks, requests or state."""
        core = self._core
        core.check_open()
        core.check_may_enter("remove_tenant")
        with core.pool.lock:
            if tenant := core.tenants.get(options.check_name("a tenant's name", name)):
                core.forget(tenant)

    def statistics(self) -> Statistics:
        core = self._core
        if core.is_disowned:
            core.check_open()
        memory = core.memory
        tenants = {name: _of_tenant(tenant) for name, tenant in core.tenants.copy().items()}
        return Statistics(
            threads=core.threads,
            memory_budget=memory.total.given_budget,
            weight_bytes=memory.total.weights - memory.total.state_bytes,
            state_bytes=memory.total.state_bytes,
            working_bytes=memory.total.arenas,
            spilled_bytes=memory.store.spill.used_bytes,
            dropped_events=core.events.dropped,
            tenants=tenants,
            networks=tuple(map(_of_network, self.networks)),
        )

    async def aclose(self) -> None:
        """Refuses new work, lets what is in flight finish, delivers the log, and ends all threads.

        If it is cancelled, it cancels the requests in flight, and closing goes on by itself.
        """
        self._core.check_may_enter("aclose")
        try:
            await self._core.begin_close().wait()
        except BaseException:
            self._core.cancel_everything()
            raise
        self._core.join()

    def close(self) -> None:
        """`aclose`, blocking. Where it may not wait, it raises, and closing goes on by itself."""
        closed = self._core.begin_close()
        if not closed.is_open:
            self._core.check_may_block("close")
        try:
            closed.wait_blocking()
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

    def _begin_load(
        self, source: Any, keywords: LoadKeywords, *, last_position: bool = False
    ) -> Errand[Network]:
        properties = options.read_properties(keywords)
        if last_position:
            properties = replace(properties, _last_position=True)
        load = partial(_load, self._core, source, properties)
        return self._core.submit_load(properties.tenant, load, Network._begin_unload)


def _load(core: Core, source: Any, properties: Properties, errand: Errand[Network]) -> Network:
    version = loading.load_version(core, source, properties, None, errand)
    network = Network(core, version, properties)
    loading.announce(core, version, properties, replaced=False)
    core.networks[network] = network._begin_unload
    return network


def _of_tenant(tenant: TenantState) -> TenantStatistics:
    account = tenant.account
    return TenantStatistics(
        **tenant.tally.usage(
            [*tenant.pending], tenant.cpu_ns, account.weights - account.state_bytes
        ),
        state_bytes=account.state_bytes,
        working_bytes=account.lent + account.extra + account.aside,
        weight=tenant.weight,
        max_pending=tenant.max_pending,
        memory_budget=account.given_budget,
    )


def _of_network(network: Network) -> NetworkStatistics:
    version = network._version
    label, tally, occupant = version.identity.label, version.identity.tally, version.occupant
    pending = [job for job in [*version.requests] if isinstance(job, Request) and not job.is_part]
    return NetworkStatistics(
        **tally.usage(pending, tally.cpu_ns, occupant.weights.nbytes),
        id=label.id,
        name=label.name,
        tenant=label.tenant,
        resident=occupant.resident,
        evictions=tally.evictions,
    )
