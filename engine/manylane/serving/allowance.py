"""Bounding what a tenant's requests hold, from their first byte until their answer has been read.

The runtime bounds its own queues, but it meets a request only once the body has been read and the
model loaded. Overload is refused here, before either, so that a refusal costs almost nothing.
"""

from __future__ import annotations

import asyncio
import copy
from http import HTTPStatus

from manylane.errors import OverloadedError
from manylane.serving.access import Tenant
from manylane.serving.refusals import Refusal

LARGEST_BODIES_HELD = 8
ANSWER_BYTES_HELD = 512 << 20
"""Or as much as of bodies, if that is more. A lone answer may have any size.

Past half of it, requests are refused before they run.
"""


class Allowance:
    """What one tenant has under way. It outlasts a change of the tenant's settings."""

    def __init__(self, max_body_bytes: int) -> None:
        self.max_body_bytes = max_body_bytes
        self.max_answer_bytes = max(ANSWER_BYTES_HELD, LARGEST_BODIES_HELD * max_body_bytes)
        self.requests = self.body_bytes = self.answer_bytes = 0
        self.long_work, self.long_uploads = asyncio.Lock(), asyncio.Lock()
        """Held for work in slices, so that many requests get no more of the loop than one."""


class Permit:
    """One request's part of an allowance."""

    def __init__(self, tenant: Tenant, allowance: Allowance, requests: int) -> None:
        self._tenant, self._allowance, self._requests = tenant, allowance, requests
        self._body_bytes = self._answer_bytes = 0
        if requests and allowance.requests >= tenant.max_pending:
            raise self._overloaded(f"its max_pending of {tenant.max_pending:,} requests")
        if allowance.answer_bytes > allowance.max_answer_bytes // 2:
            raise self._too_much_unread()
        allowance.requests += requests

    def check_size(self, nbytes: int) -> None:
        if nbytes > (most := self._allowance.max_body_bytes):
            message = f"the body is past the limit of {most:,} bytes"
            raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)

    def hold_body(self, nbytes: int) -> None:
        allowance = self._allowance
        self.check_size(self._body_bytes + nbytes)
        if allowance.body_bytes + nbytes > LARGEST_BODIES_HELD * allowance.max_body_bytes:
            raise self._overloaded(f"{allowance.body_bytes:,} bytes of requests")
        allowance.body_bytes += nbytes
        self._body_bytes += nbytes

    def hold_answer(self, nbytes: int) -> None:
        allowance = self._allowance
        is_alone = allowance.answer_bytes == self._answer_bytes
        if allowance.answer_bytes + nbytes > allowance.max_answer_bytes and not is_alone:
            raise self._too_much_unread()
        allowance.answer_bytes += nbytes
        self._answer_bytes += nbytes

    def hand_over(self) -> Permit:
        """Another permit, which holds all that this one did."""
        heir = copy.copy(self)
        self._requests = self._body_bytes = self._answer_bytes = 0
        return heir

    def release(self) -> None:
        self._allowance.requests -= self._requests
        self._allowance.body_bytes -= self._body_bytes
        self._allowance.answer_bytes -= self._answer_bytes

    def _too_much_unread(self) -> OverloadedError:
        return self._overloaded(f"{self._allowance.answer_bytes:,} bytes of answers to read")

    def _overloaded(self, what: str) -> OverloadedError:
        return OverloadedError(f"tenant {self._tenant.name!r} already has {what}")
