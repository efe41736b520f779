"""Why a request is not answered, and the HTTP status that says so."""

from __future__ import annotations

import logging
from http import HTTPStatus

from pydantic import ValidationError

from manylane.errors import DeadlineError, ManylaneError, OverloadedError, UsageError

INTERNAL = "internal error; the server's log has more"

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


def status_of(error: ManylaneError) -> HTTPStatus:
    match error:
        case Refusal():
            return error.status
        case OverloadedError():
            return HTTPStatus.TOO_MANY_REQUESTS
        case DeadlineError():
            return HTTPStatus.GATEWAY_TIMEOUT
        case UsageError():  # The runtime has closed.
            return HTTPStatus.SERVICE_UNAVAILABLE
    return HTTPStatus.BAD_REQUEST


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
