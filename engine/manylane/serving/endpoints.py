"""The Open Inference Protocol over HTTP, and the metrics."""

from __future__ import annotations

from http import HTTPStatus
from typing import Any

from prometheus_client.exposition import choose_encoder
from starlette.requests import Request

from manylane.serving import large_json, protocol
from manylane.serving.answers import Answer, Body
from manylane.serving.calls import Call
from manylane.serving.intake import read_body, while_connected
from manylane.serving.messages import Message, checked
from manylane.serving.metrics import Reading
from manylane.serving.refusals import Refusal
from manylane.serving.service import Service


class _IndexRequest(Message):
    ready: bool = False


class Endpoints:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def live(self, request: Request) -> Answer:
        return Answer.of({"live": True})

    async def ready(self, request: Request) -> Answer:
        is_ready = self._service.is_ready()
        return Answer.of({"ready": is_ready}, 200 if is_ready else 503)

    async def server_metadata(self, request: Request, call: Call) -> Answer:
        return Answer.of(self._service.metadata)

    async def model_metadata(self, request: Request, call: Call) -> Answer:
        return Answer.of(await self._service.model_metadata(call, *_model(request)))

    async def model_ready(self, request: Request, call: Call) -> Answer:
        await self._service.model_metadata(call, *_model(request))
        return Answer.of({"name": request.path_params["name"], "ready": True})

    async def model_config(self, request: Request, call: Call) -> Answer:
        return Answer.of(await self._service.model_config(call, *_model(request)))

    async def model_statistics(self, request: Request, call: Call) -> Answer:
        return Answer.of(await self._service.model_statistics(call, *_model(request)))

    async def all_statistics(self, request: Request, call: Call) -> Answer:
        """Its path is also that of the metadata of a model named "stats"."""
        try:
            return Answer.of(await self._service.model_metadata(call, "stats", ""))
        except Refusal as refusal:
            if refusal.status != HTTPStatus.NOT_FOUND:
                raise
        return Answer.of(await self._service.model_statistics(call, "", ""))

    async def infer(self, request: Request, call: Call) -> Answer:
        given = await read_body(request, call)
        return await while_connected(request, self._infer(request, call, given))

    async def index(self, request: Request, call: Call) -> Answer:
        only_ready = checked(_IndexRequest, await _document(request, call)).ready
        return Answer.of(await self._service.index(call, only_ready))

    async def change(self, request: Request, call: Call, action: str) -> Answer:
        self._service.check_may_change(call)
        name, document = request.path_params["name"], await _document(request, call)
        await self._service.change(call, name, document, loads=action == "load")
        return Answer.of({"name": name, action: True})

    async def metrics(self, request: Request, call: Call) -> Answer:
        service = self._service
        statistics, networks = service.runtime.statistics(), [*service.repository.networks()]
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        text = encode(Reading(call.tenant, statistics, networks, service.desk.tally))
        return Answer.of_bytes(text, {"content-type": content_type})

    async def _infer(self, request: Request, call: Call, given: memoryview) -> Answer:
        json_length = request.headers.get(protocol.JSON_LENGTH_HEADER)
        inference = await call.do(protocol.decode_request(given, json_length))
        result = await self._service.infer(call, *_model(request), inference)
        body = Body(call.permit.hold_answer)
        if (length := await call.do(protocol.encode_response(body, *result))) is None:
            return Answer(body)
        kind = "application/octet-stream"
        return Answer(body, {protocol.JSON_LENGTH_HEADER: str(length), "content-type": kind})


def _model(request: Request) -> tuple[str, str]:
    return request.path_params["name"], request.path_params.get("version", "")


async def _document(request: Request, call: Call) -> Any:
    body = await read_body(request, call)
    return await call.do(large_json.parse(body)) if body else {}
