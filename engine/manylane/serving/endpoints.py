"""What each of the protocol's calls does, once its tenant is known."""

from __future__ import annotations

import asyncio
import importlib.metadata
from collections import Counter
from http import HTTPStatus

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from structlog.contextvars import bound_contextvars

from manylane import Runtime
from manylane.errors import DeadlineError
from manylane.serving import protocol, tensors
from manylane.serving.access import Access, Tenant
from manylane.serving.intake import Intake, while_connected
from manylane.serving.metrics import Reading
from manylane.serving.refusals import Refusal
from manylane.serving.repository import Repository


class _IndexRequest(protocol.Message):
    ready: bool = False


class _ChangeParameters(protocol.Message):
    unload_dependents: bool = False
    """Triton's clients always send it. No model here depends on another."""


class _ChangeRequest(protocol.Message):
    parameters: _ChangeParameters | None = None


class Endpoints:
    def __init__(
        self, runtime: Runtime, repository: Repository, access: Access, max_body_bytes: int
    ) -> None:
        self.responses: Counter[tuple[str, int]] = Counter()
        """By tenant and HTTP status."""
        self._runtime = runtime
        self._repository = repository
        self._intakes = {tenant: Intake(tenant, max_body_bytes) for tenant in access.tenants}
        self._version = importlib.metadata.version("manylane")

    async def server_metadata(self, request: Request, tenant: Tenant) -> Response:
        extensions = ["binary_tensor_data", "model_repository", "schedule_policy"]
        return JSONResponse(
            {"name": "manylane", "version": self._version, "extensions": extensions}
        )

    async def model_metadata(self, request: Request, tenant: Tenant) -> Response:
        async with self._repository.use(tenant, request.path_params["name"]) as model:
            version = request.path_params.get("version", model.latest)
            network = await self._repository.network(model, tenant.name, version)
        is_tflite = model.files[version].suffix.lower() == ".tflite"
        return JSONResponse(
            {
                "name": model.name,
                "versions": list(model.files),
                "platform": "tensorflow_lite" if is_tflite else "onnx_onnxv1",
                "inputs": list(map(tensors.describe, network.inputs)),
                "outputs": list(map(tensors.describe, network.outputs)),
            }
        )

    async def model_ready(self, request: Request, tenant: Tenant) -> Response:
        """Asking is a use, so it loads the model."""
        await self.model_metadata(request, tenant)
        return JSONResponse({"name": request.path_params["name"], "ready": True})

    async def infer(self, request: Request, tenant: Tenant) -> Response:
        async with self._intakes[tenant].admit(request) as body:
            json_length = request.headers.get(protocol.JSON_LENGTH_HEADER)
            inference = protocol.decode_request(body, json_length)
            with bound_contextvars(**({"request_id": inference.id} if inference.id else {})):
                return await while_connected(request, self._answer(request, tenant, inference))

    async def index(self, request: Request, tenant: Tenant) -> Response:
        async with self._intakes[tenant].admit(request) as body:
            only_ready = protocol.parse(_IndexRequest, body or b"{}").ready
            index = await self._repository.index(tenant)
        return JSONResponse([row for row in index if row["state"] == "READY" or not only_ready])

    async def load(self, request: Request, tenant: Tenant) -> Response:
        await self._check_change(request, tenant)
        await self._repository.reload(tenant, request.path_params["name"])
        return JSONResponse({"name": request.path_params["name"], "load": True})

    async def unload(self, request: Request, tenant: Tenant) -> Response:
        await self._check_change(request, tenant)
        await self._repository.withdraw(tenant, request.path_params["name"])
        return JSONResponse({"name": request.path_params["name"], "unload": True})

    async def metrics(self, request: Request, tenant: Tenant) -> Response:
        reading = Reading(tenant, self._runtime.statistics(), self._repository, self.responses)
        return Response(reading.render(), media_type=CONTENT_TYPE_LATEST)

    async def _answer(
        self, request: Request, tenant: Tenant, inference: protocol.Inference
    ) -> Response:
        name, timeout = request.path_params["name"], inference.timeout
        loop = asyncio.get_running_loop()
        start = loop.time()
        async with self._repository.use(tenant, name) as model:
            version = request.path_params.get("version", model.latest)
            try:
                async with asyncio.timeout(timeout):
                    network = await self._repository.network(model, tenant.name, version)
            except TimeoutError:
                message = f"the timeout of {timeout:g} s passed while {name!r} was loading"
                raise DeadlineError(message) from None
            wanted = inference.select_outputs([info.name for info in network.outputs])
            outputs = await network.infer(
                inference.inputs,
                priority=inference.priority,
                timeout=None if timeout is None else timeout - (loop.time() - start),
            )
        fields = {"model_name": name, "model_version": version}
        if inference.id is not None:
            fields["id"] = inference.id
        body, json_length = protocol.encode_response(fields, outputs, wanted)
        if json_length is None:
            return Response(body, media_type="application/json")
        headers = {protocol.JSON_LENGTH_HEADER: str(json_length)}
        return Response(body, headers=headers, media_type="application/octet-stream")

    async def _check_change(self, request: Request, tenant: Tenant) -> None:
        if not tenant.admin:
            raise Refusal(HTTPStatus.FORBIDDEN, "only an administrator's key may load or unload")
        async with self._intakes[tenant].admit(request) as body:
            protocol.parse(_ChangeRequest, body or b"{}")
