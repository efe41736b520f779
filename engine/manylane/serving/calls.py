"""One request, over any transport: who sent it, what it holds, and what is noted as it ends."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from functools import partial
from http import HTTPStatus
from typing import Any, Self, TypeVar

import numpy as np
from structlog.contextvars import bound_contextvars

from manylane.graph import Array
from manylane.profiling import spans
from manylane.runtime.outputs import Timing
from manylane.runtime.pages import Pages
from manylane.serving.access import Access, Tenant
from manylane.serving.allowance import Allowance, Permit
from manylane.serving.journal import Journal
from manylane.serving.pacing import Pacer, Steps
from manylane.serving.refusals import Refusal, as_refusal
from manylane.serving.tally import Tally

T = TypeVar("T")

CLIENT_LEFT = 499
_LARGE_PIECE_BYTES = 64 << 10
_UNPACED_BYTES, _SLICES_PER_PIECE = 16 << 20, 8
_NOBODY = Tenant("", 0, (), admin=False)


class Desk:
    """What all calls share. `access` is replaced when the keys are read again."""

    def __init__(
        self, access: Access, journal: Journal, max_body_bytes: int, access_log: bool
    ) -> None:
        self.access, self.journal, self.access_log = access, journal, access_log
        self.max_body_bytes, self.tally, self.pacer = max_body_bytes, Tally(), Pacer()
        self.allowances = defaultdict[str, Allowance](partial(Allowance, max_body_bytes))


class Call(AsyncExitStack):
    """What is entered in it lasts until the answer has been sent.

    `route` is one of a few, and `path` is what the client wrote.
    """

    permit: Permit

    def __init__(
        self,
        desk: Desk,
        transport: str,
        route: str,
        path: str,
        headers: Mapping[str, str],
        client: str,
    ) -> None:
        super().__init__()
        self._desk, self._headers, self._start = desk, headers, time.perf_counter()
        self._about = {"transport": transport, "path": path[:256], "client": client}
        self._route, self._is_long, self._error = route, False, ""
        self.tenant, self.status = _NOBODY, int(HTTPStatus.OK)
        self.model: tuple[str, str] | None = None
        """The name and the version of the one that it runs."""
        self.timing: Timing | None = None

    async def __aenter__(self) -> Self:
        span = self._begin_span(tracer) if (tracer := spans.tracer()) else None
        self.push(partial(self._note_end, span))
        return self

    def identify(self) -> None:
        self.tenant = self._desk.access.identify(self._headers)

    def admit(self, *, is_part: bool = False) -> Permit:
        """One that `is_part` of a call which was admitted is not counted again."""
        self.permit = Permit(self.tenant, self._desk.allowances[self.tenant.name], int(not is_part))
        self.callback(self.permit.release)
        return self.permit

    def name(self, request_id: str | None) -> None:
        """Puts an id in the events of the call and of its runs."""
        if request_id:
            self._about["request_id"] = request_id
            self.enter_context(bound_contextvars(request_id=request_id))

    async def do(self, steps: Steps[T]) -> T:
        try:
            next(steps)
        except StopIteration as end:
            return end.value
        self._is_long = True
        async with self._desk.allowances[self.tenant.name].long_work:
            return await self._desk.pacer.finish(steps)

    def buffer(self, nbytes: int) -> Array:
        """For a body. One that joins a pile stays out of the heap, whose pages the loop reuses."""
        if self._joins_pile(nbytes) and self._desk.pacer.has_company():
            return Pages(nbytes, is_sparse=True).bytes
        return np.empty(nbytes, np.uint8)

    async def store(self, piece: bytes, place: Array) -> None:
        """Bodies that pile up take new pages, for which a virtual machine may wait milliseconds."""
        pacer, allowance = self._desk.pacer, self._desk.allowances[self.tenant.name]
        is_piled = self._joins_pile(len(piece))
        self._is_long |= is_piled
        if is_piled and pacer.has_company():
            async with allowance.long_uploads:
                await asyncio.to_thread(np.copyto, place, np.frombuffer(piece, np.uint8))
                await pacer.rest(_SLICES_PER_PIECE)
        else:
            place.data[:] = piece

    def _joins_pile(self, nbytes: int) -> bool:
        held = self._desk.allowances[self.tenant.name].body_bytes
        return nbytes >= _LARGE_PIECE_BYTES and held > _UNPACED_BYTES

    def refuse(self, error: Exception) -> Refusal:
        """For the exception being handled."""
        refusal = as_refusal(error, self._route)
        self.status, self._error = int(refusal.status), str(refusal)
        return refusal

    def _begin_span(self, tracer: Any) -> Any:
        from opentelemetry import context, propagate, trace

        # Middleware may have begun a span for the request already.
        has_parent = trace.get_current_span().is_recording()
        within = None if has_parent else propagate.extract(self._headers, context.get_current())
        start: Callable[..., Any] = tracer.start_as_current_span
        return self.enter_context(start(self._route, within, trace.SpanKind.SERVER))

    def _note_end(self, span: Any, kind: type[BaseException] | None, *_: object) -> None:
        desk, tenant, seconds = self._desk, self.tenant.name, time.perf_counter() - self._start
        status = CLIENT_LEFT if kind and not self._error else self.status
        desk.tally.responses[self._about["transport"], tenant, status] += 1
        if self.model:
            desk.tally.models[tenant, *self.model].add(status == 200, seconds, self.timing)
        if not self._is_long:
            desk.pacer.note_short_request()
        if not (self._error or desk.access_log or span):
            return
        model = self.model[0] if self.model else None
        fields = {**self._about, "tenant": tenant or None, "model": model, "status": status}
        if self._error:
            desk.journal.note_some((tenant, status), "refused", **fields, error=self._error)
        if desk.access_log:
            desk.journal.note("access", "info", **fields, total_us=round(seconds * 1e6))
        if span:
            from opentelemetry.trace import StatusCode

            span.set_attributes({f"manylane.{k}": x for k, x in fields.items() if x is not None})
            if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
                span.set_status(StatusCode.ERROR, self._error)
