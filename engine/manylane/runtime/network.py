"""A loaded network."""

from __future__ import annotations

import itertools
import threading
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from sys import modules
from types import MappingProxyType
from typing import Any

from manylane.errors import UsageError
from manylane.graph import LayerInfo, TensorInfo
from manylane.profiling.profiler import Profiler
from manylane.profiling.spans import API
from manylane.runtime import loading
from manylane.runtime.batching import join_batch
from manylane.runtime.core import Core
from manylane.runtime.handles import WorkingMemory
from manylane.runtime.library import Twin
from manylane.runtime.options import MemorySource, Priority, Properties, check_timeout
from manylane.runtime.outputs import Outputs, Timing
from manylane.runtime.request import Request
from manylane.runtime.series import Series, Work
from manylane.runtime.spans import RequestSpan
from manylane.runtime.stateful import StatefulRequest
from manylane.runtime.version import Version
from manylane_workers import Errand


class Network:
    """A model that `Runtime.load` has made ready. Any thread, task or event loop may use it.

    Guarantees:

    - Once `infer` or `run` has returned or raised, however it was cancelled, the engine no longer
      touches the caller's arrays.
    - A request runs wholly on the version that was current when it was made. `replace` and `unload`
      let such requests finish.
    - A request that fails, times out or is cancelled leaves all others as they were.
    """

    def __init__(self, core: Core, version: Version, properties: Properties) -> None:
        self._core, self._identity = core, version.identity
        self._properties = replace(properties, name=self.name)
        self._import_inputs = properties.input_source is MemorySource.IMPORT
        self._import_outputs = properties.output_source is MemorySource.IMPORT
        self._detaches = not self._import_inputs
        self._batches = properties.max_batch > 1
        self._request = StatefulRequest if properties.state else Request
        self._line = None if properties.async_enabled else OrderedDict[Request, None]()
        self._tickets, self._ticket = itertools.count(1), 0
        """Replacements are numbered as they are asked for. The second is the one that serves."""
        self._adopt(version)

    @property
    def name(self) -> str:
        return self._identity.label.name

    @property
    def id(self) -> str:
        """The `network_id` of its log events."""
        return self._identity.label.id

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self._inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._outputs

    @property
    def layers(self) -> tuple[LayerInfo, ...]:
        """The optimized layers, in running order."""
        return self._layers

    @property
    def metadata(self) -> Mapping[str, bytes]:
        """The file's metadata and embedded files."""
        return self._metadata

    @property
    def properties(self) -> Properties:
        return self._properties

    @property
    def profiler(self) -> Profiler:
        return self._identity.profiler

    async def infer(
        self,
        inputs: Any,
        *,
        handle: WorkingMemory | None = None,
        out: Any = None,
        tenant: str | None = None,
        priority: Priority = Priority.MEDIUM,
        timeout: float | None = None,
    ) -> Outputs:
        """Runs the network on a mapping of inputs by name, or on the one input that it has.

        `out` gives arrays for some of the outputs. `timeout` is in seconds, waiting included.
        """
        if self._line is not None:
            raise self._not_async("infer")
        request, pool = self._request(), self._core.pool
        span = API in modules and RequestSpan.begin(self._identity.label)
        try:
            self._begin(request, inputs, handle, out, tenant, priority, timeout, self._detaches)
            await pool.run(request)
        except BaseException as error:
            if not pool.give_up(request, error):
                raise
        finally:
            if span:
                span.end(request)
        return request.result()

    def run(
        self,
        inputs: Any,
        *,
        handle: WorkingMemory | None = None,
        out: Any = None,
        tenant: str | None = None,
        priority: Priority = Priority.MEDIUM,
        timeout: float | None = None,
    ) -> Outputs:
        """`infer`, blocking. It starts on the calling thread when one of the slots is free."""
        if self._line and self._core.pool.is_interrupting():
            self._core.check_may_block("run")
        request, pool = self._request(), self._core.pool
        span = API in modules and RequestSpan.begin(self._identity.label)
        try:
            self._begin(request, inputs, handle, out, tenant, priority, timeout, self._batches)
            pool.run_blocking(request)
        except BaseException as error:
            if not pool.give_up(request, error):
                raise
        finally:
            if span:
                span.end(request)
        return request.result()

    def create_working_memory(self) -> WorkingMemory:
        """A handle to pass to `infer` or `run`. Without one, a run starts from fresh state."""
        if self._line is not None:
            raise self._not_async("create_working_memory")
        return WorkingMemory(self._core, self._serving)

    async def replace(self, source: Any) -> None:
        """Loads `source` with this network's properties, switches to it, and drains the old model.

        If the load fails or is cancelled, the old model goes on serving. Of calls that overlap, the
        last one made that succeeds is the one that serves.
        """
        ticket = next(self._tickets)
        await self._switch(await self._begin_replace(source).outcome(), ticket).gone.wait()

    def replace_blocking(self, source: Any) -> None:
        self._core.check_may_block("replace_blocking", self._identity.owner.account.strict)
        ticket = next(self._tickets)
        self._await_drain(self._switch(self._begin_replace(source).outcome_blocking(), ticket))

    async def unload(self) -> None:
        """Refuses new requests, lets those in flight finish, and frees the network's memory."""
        self._core.check_may_enter("unload")
        for version in self._begin_unload():
            await version.gone.wait()

    def unload_blocking(self) -> None:
        self._core.check_may_block("unload_blocking", on_requests=False)
        for version in self._begin_unload():
            self._await_drain(version)

    def __repr__(self) -> str:
        state = ", unloaded" if self._version.drained else ""
        return f"<Network {self.name!r} of tenant {self._identity.owner.name!r}{state}>"

    async def _run_series(
        self, work: Work, tenant: str | None, priority: Priority, timeout: float | None
    ) -> Timing:
        series, pool = Series(work), self._core.pool
        span = API in modules and RequestSpan.begin(self._identity.label)
        try:
            self._accept(series, tenant, priority, timeout)
            await pool.run(series)
        except BaseException as error:
            if not pool.give_up(series, error):
                raise
        finally:
            if span:
                span.end(series)
        return series.result().timing

    def _run_series_blocking(
        self, work: Work, tenant: str | None, priority: Priority, timeout: float | None
    ) -> Timing:
        self._core.check_may_block("a blocking call")
        series, pool = Series(work), self._core.pool
        span = API in modules and RequestSpan.begin(self._identity.label)
        try:
            self._accept(series, tenant, priority, timeout)
            pool.run_blocking(series)
        except BaseException as error:
            if not pool.give_up(series, error):
                raise
        finally:
            if span:
                span.end(series)
        return series.result().timing

    def _begin(
        self,
        request: Request,
        inputs: Any,
        handle: WorkingMemory | None,
        out: Any,
        tenant: str | None,
        priority: Priority,
        timeout: float | None,
        detach: bool,
    ) -> None:
        """Does all that comes before the pool runs a request. Refusals come before copies."""
        self._accept(request, tenant, priority, timeout)
        pool = self._core.pool
        ports = request.model.ports
        request.values = ports.bind(inputs, self._import_inputs)
        if ports.has_strings:
            request.model.program.encode(request.values)
        if out is not None:
            request.out = ports.bind_out(out, inputs, self._import_outputs)
        if handle is not None:
            self._take_handle(request, handle)
        merges = self._batches and handle is out is None and len(pool.jobs) > 1
        merges = merges and request.model.program.executable.has_independent_rows
        request.prepare(detach, not merges)
        if merges:
            join_batch(request, self._properties.max_batch)
        elif (line := self._line) is not None:
            with pool.lock:
                if not request.is_over:
                    request.line, request.is_held, line[request] = line, bool(line), None

    def _accept(
        self, request: Request, tenant: str | None, priority: Priority, timeout: float | None
    ) -> None:
        core = self._core
        pool = core.pool
        if core.refusal or pool.lock._is_owned() or threading.get_ident is not core.get_ident:
            core.check_may_enter("a request")
            core.check_open()
        if type(priority) is not Priority:
            raise UsageError(f"priority must be Priority.LOW, MEDIUM or HIGH, not {priority!r}")
        if timeout is not None:
            timeout = check_timeout(timeout)
        with pool.lock:
            if self._version.drained:
                self._check_loaded()
            if tenant is None:
                sender = self._identity.owner
            else:
                sender = (type(tenant) is str and core.tenants.get(tenant)) or core.tenant(tenant)
            request.open(core, self._version, sender, priority, timeout)
        if not core.keeper.is_ticking:
            core.keeper.start_ticking()

    def _take_handle(self, request: Request, handle: object) -> None:
        if self._line is not None:
            raise self._not_async("handle=")
        if not isinstance(handle, WorkingMemory) or handle._network_id != self.id:
            raise UsageError(f"handle is not a working memory of network {self.name!r}")
        request.take(handle)

    def _not_async(self, what: str) -> UsageError:
        return UsageError(
            f"{what} needs async_enabled=True, and network {self.name!r} was loaded with "
            "async_enabled=False: it has one working memory, for `run`"
        )

    def _check_loaded(self) -> None:
        self._core.check_open()
        if self._version.drained:
            raise UsageError(f"network {self.name!r} has been unloaded")

    def _twin(self) -> Twin:
        version = self._serving()
        return Twin(version.model, version.occupant.weights)

    def _serving(self) -> Version:
        self._check_loaded()
        return self._version

    def _adopt(self, version: Version) -> None:
        program = version.model.program
        self._inputs, self._outputs = tuple(program.inputs), tuple(program.outputs)
        self._layers = tuple(program.layers)
        self._metadata = MappingProxyType(program.executable.metadata)
        self._version = version

    def _begin_replace(self, source: Any) -> Errand[Version]:
        self._check_loaded()
        core, properties = self._core, self._properties
        load = partial(loading.load_version, core, source, properties, self._identity)
        return core.submit_load(properties.tenant, load, core.retire)

    def _switch(self, version: Version, ticket: int) -> Version:
        """Gives the version that is to go: the old one, unless a later replacement serves."""
        with self._core.pool.lock:
            outgoing = version
            try:
                self._check_loaded()
                if ticket > self._ticket:
                    loading.announce(self._core, version, self._properties, replaced=True)
                    outgoing, self._ticket = self._version, ticket
                    self._adopt(version)
            finally:
                self._core.retire(version if outgoing is self._version else outgoing)
            return outgoing

    def _await_drain(self, version: Version) -> None:
        """A signal handler does not wait for requests, which may be waiting for its thread."""
        if not (version.requests and self._core.pool.is_interrupting()):
            version.gone.wait_blocking()

    def _begin_unload(self) -> list[Version]:
        """Gives the versions to wait for: the current one, and any that are still draining."""
        core = self._core
        if core.is_disowned:
            core.check_open()
        with core.pool.lock:
            core.retire(self._version, is_unloaded=True)
            core.networks.pop(self, None)
        return [each for each in [*self._identity.versions] if each.drained]
