"""A loaded network."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from manylane.errors import UsageError
from manylane.runtime import loading
from manylane.runtime.express import BLOCKING_NS, MOST_ON_LOOP, ON_LOOP_NS
from manylane.runtime.handles import WorkingMemory
from manylane.runtime.options import MemorySource, Priority, Properties, check_name, check_timeout
from manylane.runtime.request import Request
from manylane_workers import Chore, QueueFull, TimedOut, checkpoint

if TYPE_CHECKING:
    from manylane.graph import LayerInfo, TensorInfo
    from manylane.profiling.profiler import Profiler
    from manylane.runtime.core import Core
    from manylane.runtime.outputs import Outputs
    from manylane.runtime.pages import Arena
    from manylane.runtime.version import TenantState, Version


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
        self._core = core
        self._properties = replace(properties, name=version.label.name)
        self._tenant = core.tenant(properties.tenant)
        self._import_inputs = properties.input_source is MemorySource.IMPORT
        self._import_outputs = properties.output_source is MemorySource.IMPORT
        self._batches = properties.max_batch > 1
        self._unloaded = False
        self._handle_arenas: weakref.WeakSet[Arena] = weakref.WeakSet()
        self._adopt(version)
        self._turn = None if properties.async_enabled else threading.RLock()
        self._own_handle = None if properties.async_enabled else self._new_handle()

    @property
    def name(self) -> str:
        return self._version.label.name

    @property
    def id(self) -> str:
        """The `network_id` of its log events."""
        return self._version.label.id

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
        return self._version.profiler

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
        if self._turn is not None:
            raise self._not_async("infer")
        if self._version.expected_ns < ON_LOOP_NS and handle is out is None and not self._batches:
            sender = self._express_sender(tenant, priority, timeout)
            if sender is not None and sender.pending_elsewhere < MOST_ON_LOOP:
                outputs = self._core.express.attempt(
                    self._version, sender, inputs, self._import_inputs
                )
                if outputs is not None:
                    sender.pending_elsewhere += 1  # Until the loop's next round.
                    try:
                        await checkpoint()
                    finally:
                        sender.pending_elsewhere -= 1
                    return outputs
        request = self._request(tenant, priority, timeout)
        try:
            self._bind(request, inputs, handle, out, detach=not self._import_inputs)
        except BaseException as error:
            request.reject(error)
        else:
            try:
                await self._core.pool.run(request)
            except QueueFull as error:
                request.reject(error)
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
        """`infer`, blocking. It runs on the calling thread when one of the slots is free."""
        if self._version.expected_ns < BLOCKING_NS and handle is out is None:
            sender = self._express_sender(tenant, priority, timeout)
            if sender is not None:
                outputs = self._core.express.attempt(
                    self._version, sender, inputs, self._import_inputs
                )
                if outputs is not None:
                    return outputs
        request = self._request(tenant, priority, timeout)
        try:
            if self._turn is None:
                self._bind(request, inputs, handle, out, detach=self._batches)
                self._core.pool.run_blocking(request)
            else:
                self._run_in_turn(self._turn, request, inputs, handle, out)
        except BaseException as error:
            if request.is_open:  # The pool has ended it, after an interruption.
                raise
            request.reject(error)
        return request.result()

    def create_working_memory(self) -> WorkingMemory:
        """A handle to pass to `infer` or `run`. Without one, a run borrows memory from a pool."""
        if self._turn is not None:
            raise self._not_async("create_working_memory")
        self._check_loaded()
        return self._new_handle()

    async def replace(self, source: Any) -> None:
        """Loads `source` with this network's properties, switches to it, and drains the old model.

        If the load fails or is cancelled, the old model goes on serving.
        """
        version = await loading.outcome(self._begin_replace(source), self._retire)
        await self._switch(version).gone.wait()

    def replace_blocking(self, source: Any) -> None:
        self._core.check_may_block("replace_blocking")
        version = loading.outcome_blocking(self._begin_replace(source), self._retire)
        self._switch(version).gone.wait_blocking()

    async def unload(self) -> None:
        """Refuses new requests, lets those in flight finish, and frees the network's memory."""
        for version in self._begin_unload():
            await version.gone.wait()

    def unload_blocking(self) -> None:
        self._core.check_may_block("unload_blocking")
        for version in self._begin_unload():
            version.gone.wait_blocking()

    def __repr__(self) -> str:
        state = ", unloaded" if self._unloaded else ""
        return f"<Network {self.name!r} of tenant {self._tenant.name!r}{state}>"

    def _express_sender(self, tenant: object, priority: object, timeout: Any) -> TenantState | None:
        """The request's tenant, if the request is plain enough to try the express lane."""
        if (
            self._core.refusal is not None
            or self._version.is_parallel
            or self._turn is not None
            or type(priority) is not Priority
            or not (timeout is None or (type(timeout) in (float, int) and timeout >= 0.01))
        ):
            return None
        if tenant is None:
            return self._tenant
        return self._core.tenants.get(tenant) if type(tenant) is str else None

    def _request(self, tenant: str | None, priority: Priority, timeout: float | None) -> Request:
        core = self._core
        if core.refusal is not None:
            raise UsageError(core.refusal)
        if type(priority) is not Priority:
            raise UsageError(f"priority must be Priority.LOW, MEDIUM or HIGH, not {priority!r}")
        if timeout is not None:
            timeout = check_timeout(timeout)
        sender = self._tenant if tenant is None else core.tenant(check_name("tenant", tenant))
        while True:
            version = self._version
            request = Request(core, version, sender, sender.queues[priority], timeout)
            try:
                if version.join(request):
                    return request
            except BaseException:  # Ctrl-C must not leave behind a request that never ends.
                version.leave(request)
                raise
            self._check_loaded()  # Otherwise it has just been replaced.

    def _bind(
        self, request: Request, inputs: Any, handle: WorkingMemory | None, out: Any, detach: bool
    ) -> None:
        request.bind(inputs, self._import_inputs, detach)
        if out is not None:
            request.out, request.targets = request.ports.bind_out(out, inputs, self._import_outputs)
        if handle is not None:
            if not isinstance(handle, WorkingMemory) or handle._network_id != self.id:
                raise UsageError(f"handle is not a working memory of network {self.name!r}")
            request.handle, request.lease.own_arena = handle, handle._arena
            if not handle._enter(request):
                raise UsageError("the handle is in use: each request in flight needs its own")
        elif self._batches and out is None:
            request.allow_merging(self._properties.max_batch)

    def _run_in_turn(
        self, turn: threading.RLock, request: Request, inputs: Any, handle: object, out: Any
    ) -> None:
        if handle is not None:
            raise self._not_async("handle=")
        seconds = request.seconds_left()
        try:
            if not turn.acquire(timeout=-1 if seconds is None else max(seconds, 0)):
                raise TimedOut
            self._bind(request, inputs, self._own_handle, out, detach=False)
            self._core.pool.run_blocking(request)
        finally:
            # Only an RLock knows its owner, which settles whether Ctrl-C came before or after.
            with suppress(RuntimeError):
                turn.release()

    def _new_handle(self) -> WorkingMemory:
        arena = self._core.memory.new_handle_arena()
        with self._core.lock:
            self._handle_arenas.add(arena)
        return WorkingMemory(self.id, arena)

    def _not_async(self, what: str) -> UsageError:
        return UsageError(
            f"{what} needs async_enabled=True, and network {self.name!r} was loaded with "
            "async_enabled=False: it has one working memory, for `run`"
        )

    def _check_loaded(self) -> None:
        self._core.check_open()
        if self._unloaded:
            raise UsageError(f"network {self.name!r} has been unloaded")

    def _adopt(self, version: Version) -> None:
        program = version.model.program
        self._inputs, self._outputs = tuple(program.inputs), tuple(program.outputs)
        self._layers = tuple(program.layers)
        self._metadata = MappingProxyType(program.executable.metadata)
        self._version = version

    def _begin_replace(self, source: Any) -> Chore[Version]:
        self._check_loaded()
        load = partial(loading.load_version, self._core, source, self._properties, self._version)
        return self._core.submit_load(load)

    def _switch(self, version: Version) -> Version:
        """Gives the old version."""
        with self._core.lock:
            try:
                self._check_loaded()
            except UsageError:
                self._retire(version)
                raise
            old = self._version
            loading.announce(self._core, version, self._properties, replaced=True)
            self._adopt(version)
            self._retire(old)
            return old

    def _begin_unload(self) -> list[Version]:
        """Gives the versions to wait for: the current one, and any that are still draining."""
        core = self._core
        if core.inherited:
            core.check_open()
        with core.lock:
            if not self._unloaded:
                self._unloaded = True
                del core.networks[self]
                loading.retire(core, self._version, list(self._handle_arenas))
        return [each for each in list(core.versions) if each.label is self._version.label]

    def _retire(self, version: Version) -> None:
        loading.retire(self._core, version)
