"""The list of the models that take text. Asking loads nothing."""

from __future__ import annotations

from http import HTTPStatus
from typing import Any

from starlette.requests import Request

from manylane.serving.answers import Answer
from manylane.serving.calls import Call
from manylane.serving.refusals import Refusal, quote
from manylane.serving.service import Service


async def list_all(service: Service, request: Request, call: Call) -> Answer:
    return Answer.of({"object": "list", "data": await _entries(service, call)})


async def describe(service: Service, request: Request, call: Call) -> Answer:
    name = request.path_params["name"]
    if entry := next((x for x in await _entries(service, call) if x["id"] == name), None):
        return Answer.of(entry)
    raise Refusal(HTTPStatus.NOT_FOUND, f"unknown model {quote(name)}: GET /v1/models lists them")


async def _entries(service: Service, call: Call) -> list[dict[str, Any]]:
    return [
        {"id": name, "object": "model", "created": service.started, "owned_by": "manylane"}
        for name, sources in (await service.repository.served(call.tenant)).items()
        if next(reversed(sources.values())).text
    ]
