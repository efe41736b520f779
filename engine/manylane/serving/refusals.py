"""Why a request is not answered, and the HTTP status that says so."""

from __future__ import annotations

import logging
from http import HTTPStatus

from pydantic import ValidationError

from manylane.errors import DeadlineError, InternalError, ManylaneError, OverloadedError, UsageError

INTERNAL = "internal error; the server's log has more"
MESSAGE_CHARACTERS = 4096
GRPC_CODES = {
    200: "OK",
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    408: "DEADLINE_EXCEEDED",
    413: "RESOURCE_EXHAUSTED",
    429: "RESOURCE_EXHAUSTED",
    499: "CANCELLED",
    500: "INTERNAL",
    501: "UNIMPLEMENTED",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}

_QUOTED_CHARACTERS = 80
_FAULTS_SHOWN = 3


class Refusal(ManylaneError):
    """An error of the server's own."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


def internal(what: str) -> Refusal:
    """Logs the exception being handled, of which a client may see nothing."""
    logging.getLogger("manylane.serving").exception("%s failed", what)
    return Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, INTERNAL)


def as_refusal(error: Exception, what: str) -> Refusal:
    """What a client is told of the exception being handled."""
    match error:
        case Refusal():
            status = error.status
        case OverloadedError():
            status = HTTPStatus.TOO_MANY_REQUESTS
        case DeadlineError():
            status = HTTPStatus.GATEWAY_TIMEOUT
        case UsageError():  # The runtime has closed.
            status = HTTPStatus.SERVICE_UNAVAILABLE
        case ManylaneError() if not isinstance(error, InternalError):
            status = HTTPStatus.BAD_REQUEST
        case _:
            return internal(what)
    return Refusal(status, str(error)[:MESSAGE_CHARACTERS])


def quote(text: str) -> str:
    """A client's text in a message, which must not grow with the request."""
    return repr(text if len(text) <= _QUOTED_CHARACTERS else f"{text[:_QUOTED_CHARACTERS]}...")


def explain(error: ValidationError) -> str:
    """Names the fields at fault. It never shows their values, which may be secret or huge."""
    faults = []
    for fault in error.errors(include_url=False, include_input=False)[:_FAULTS_SHOWN]:
        field = quote(".".join(map(str, fault["loc"])))
        if fault["type"] == "extra_forbidden":
            faults.append(f"{field} is not a known field")
        else:
            message = fault["msg"].removeprefix("Value error, ")
            faults.append(f"{field}: {message}" if fault["loc"] else message)
    return "; ".join(faults)
