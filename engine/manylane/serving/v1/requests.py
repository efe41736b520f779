"""What the requests for text have in common: their fields, and the model that they name."""

from __future__ import annotations

from typing import Any, ClassVar, TypeVar

from starlette.requests import Request

from manylane.serving import large_json
from manylane.serving.calls import Call
from manylane.serving.intake import read_body
from manylane.serving.loader import Loaded
from manylane.serving.messages import Count, FieldError, Message, checked
from manylane.serving.service import Service

L = TypeVar("L", bound=Loaded)


class TextRequest(Message):
    idle: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """Parameters that cannot be honoured, each with the values at which it asks for nothing."""

    model: str
    user: str | None = None
    priority: Count = 0


R = TypeVar("R", bound=TextRequest)


async def read(request: Request, call: Call, kind: type[R]) -> R:
    """Clients send null for what they leave out."""
    document = await call.do(large_json.parse(await read_body(request, call)))
    if isinstance(document, dict):
        for name, values in kind.idle.items():
            if (value := document.pop(name, None)) is not None and value not in values:
                advice = "".join(f", or give {each!r}" for each in values[:1])
                raise FieldError(name, f"{name!r} is not supported: leave it out{advice}")
        for name in kind._known:
            if document.get(name, name) is None:
                del document[name]
    call.name(request.headers.get("x-request-id", "")[:1024])
    return checked(kind, document)


async def load(service: Service, call: Call, name: str, kind: type[L]) -> L:
    """Its latest version, which stays loaded until the call has ended."""
    model = await call.enter_async_context(service.repository.use(call.tenant, name))
    call.model = name, model.latest
    return await service.repository.load(model, call.tenant.name, model.latest, kind)
