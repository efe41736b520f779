"""The calls of gRPC, on grpcio's asyncio server.

All requests are read as streams, which is the same on the wire. So a call is identified and
admitted before its message is read. It holds its permit until its answer has been taken.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

import grpc

from manylane.errors import InputError, ManylaneError
from manylane.serving import intake
from manylane.serving.allowance import Permit
from manylane.serving.calls import Call
from manylane.serving.connection import HEAD_BYTES, HEAD_SECONDS
from manylane.serving.grpc import tensors
from manylane.serving.grpc.messages import CLASSES, DATA_TYPES, SERVICE
from manylane.serving.refusals import GRPC_CODES, Refusal
from manylane.serving.service import Service

MOST_STREAMS, AHEAD_BYTES = 256, 1 << 20
RETIRING_SECONDS, GRACE_SECONDS = 600, 3000
"""The library cannot drop one call whose answer is not read. Only closing its connection does."""
_ERROR_BYTES = 2000
"""An error travels in a header, where a byte may take three, and clients allow 8 KB of those."""


async def start(
    service: Service, host: str, port: int, certificate: tuple[Path, Path] | None
) -> tuple[Any, int]:
    """Gives the server and its port."""
    options = {
        "max_receive_message_length": min(service.desk.max_body_bytes, 2**31 - 1),
        "max_metadata_size": HEAD_BYTES,
        "absolute_max_metadata_size": HEAD_BYTES,
        "max_concurrent_streams": MOST_STREAMS,
        "server_handshake_timeout_ms": 1000 * HEAD_SECONDS,
        "max_connection_idle_ms": 1000 * HEAD_SECONDS,
        "keepalive_time_ms": 1000 * HEAD_SECONDS,
        "max_connection_age_ms": 1000 * RETIRING_SECONDS,
        "max_connection_age_grace_ms": 1000 * GRACE_SECONDS,
        "so_reuseport": 0,
        # What a stream may send before it has been admitted. The library would let that grow.
        "http2.bdp_probe": 0,
        "http2.lookahead_bytes": AHEAD_BYTES,
        "http2.max_frame_size": AHEAD_BYTES,
    }
    server = grpc.aio.server(options=[(f"grpc.{name}", x) for name, x in options.items()])
    handlers = _Calls(service).handlers()
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    try:
        if certificate:
            chain, key = (file.read_bytes() for file in certificate)
            port = server.add_secure_port(address, grpc.ssl_server_credentials([(key, chain)]))
        else:
            port = server.add_insecure_port(address)
    except RuntimeError:
        raise ManylaneError(f"gRPC cannot listen at {address}: it may be in use") from None
    await server.start()
    return server, port


class _Calls:
    def __init__(self, service: Service) -> None:
        self._service = service

    def handlers(self) -> dict[str, Any]:
        endpoints: dict[str, tuple[str, Callable[[Call, Any], Awaitable[bytes]]]] = {
            "ModelInfer": ("InferRequest", self._infer),
            "ModelReady": ("ModelName", self._model_ready),
            "ModelMetadata": ("ModelName", self._model_metadata),
            "ModelConfig": ("ModelName", self._model_config),
            "ModelStatistics": ("ModelName", self._model_statistics),
            "ServerMetadata": ("Empty", self._server_metadata),
            "RepositoryIndex": ("IndexRequest", self._index),
            "RepositoryModelLoad": ("ChangeRequest", partial(self._change, loads=True)),
            "RepositoryModelUnload": ("ChangeRequest", partial(self._change, loads=False)),
        }
        unary = {name: partial(self._unary, name, *each) for name, each in endpoints.items()} | {
            "ServerLive": partial(_probe, lambda: True),
            "ServerReady": partial(_probe, self._service.is_ready),
        }
        return {name: grpc.stream_unary_rpc_method_handler(x) for name, x in unary.items()} | {
            "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(self._stream)
        }

    def _call(self, method: str, context: Any) -> Call:
        headers = {k: x for k, x in context.invocation_metadata() if isinstance(x, str)}
        return Call(
            self._service.desk, "grpc", f"{SERVICE}/{method}", method, headers, context.peer()
        )

    async def _unary(self, method: str, kind: str, endpoint: Any, _: Any, context: Any) -> bytes:
        answer = b""
        async with self._call(method, context) as call:
            try:
                call.identify()
                permit = call.admit()
                if (data := await _read(context, intake.UPLOAD_SECONDS)) is None:
                    raise InputError("the message is missing, or is past the limit on a body")
                permit.hold_body(len(data))
                request = tensors.parse(kind, data)
                answer = await endpoint(
                    call, request if kind == "InferRequest" else request.message
                )
                _hold_until_sent(permit.hand_over())
            except Exception as error:
                await _fail(context, call.refuse(error))
        return answer

    async def _stream(self, _: Any, context: Any) -> None:
        """Its requests run in order. It holds a permit of its own, so idle ones are bounded too."""
        async with self._call("ModelStreamInfer", context) as stream:
            try:
                stream.identify()
                stream.admit()
                patience = max(self._service.sequences.idle_seconds, intake.UPLOAD_SECONDS)
                while (data := await _read(context, patience)) is not None:
                    async with self._call("ModelStreamInfer", context) as call:
                        await _write(context, await self._streamed(call, data))
            except Exception as error:
                await _fail(context, stream.refuse(error))

    async def _streamed(self, call: Call, data: bytes) -> bytes:
        request_id = ""
        try:
            call.identify()  # The key may have been withdrawn.
            call.admit(is_part=True).hold_body(len(data))
            request_id = (request := tensors.parse("InferRequest", data)).message.id[:1024]
            return _message("StreamResponse", infer_response=await self._infer(call, request))
        except Exception as error:
            message, about = str(call.refuse(error)), _message("InferResponse", id=request_id)
            return _message("StreamResponse", error_message=message, infer_response=about)

    async def _infer(self, call: Call, request: tensors.Parsed) -> bytes:
        inference = await call.do(tensors.decode_request(*request))
        name, version = request.message.model_name, request.message.model_version
        result = await self._service.infer(call, name, version, inference)
        return await call.do(tensors.encode_response(result, call.permit))

    async def _model_ready(self, call: Call, request: Any) -> bytes:
        with suppress(Refusal):
            await self._service.model_metadata(call, request.name, request.version)
            return _message("Flag", value=True)
        return _message("Flag", value=False)

    async def _model_metadata(self, call: Call, request: Any) -> bytes:
        metadata = await self._service.model_metadata(call, request.name, request.version)
        return _message("ModelMetadata", **metadata)

    async def _model_config(self, call: Call, request: Any) -> bytes:
        config = await self._service.model_config(call, request.name, request.version)
        for port in (*config["input"], *config["output"]):
            port["data_type"] = DATA_TYPES[port["data_type"]]
        return _message("ConfigResponse", config=config)

    async def _model_statistics(self, call: Call, request: Any) -> bytes:
        statistics = await self._service.model_statistics(call, request.name, request.version)
        return _message("StatisticsResponse", **statistics)

    async def _server_metadata(self, call: Call, request: Any) -> bytes:
        return _message("ServerMetadata", **self._service.metadata)

    async def _index(self, call: Call, request: Any) -> bytes:
        return _message("IndexResponse", models=await self._service.index(call, request.ready))

    async def _change(self, call: Call, request: Any, loads: bool) -> bytes:
        document = {"parameters": tensors.parameters(request.parameters)}
        await self._service.change(call, request.model_name, document, loads=loads)
        return _message("Empty")


async def _probe(answer: Callable[[], bool], *_: Any) -> bytes:
    return _message("Flag", value=answer())


def _hold_until_sent(permit: Permit) -> None:
    """The library sends a unary answer after its handler has returned, but in the same task."""
    task = asyncio.current_task()
    assert task is not None
    task.add_done_callback(lambda _: permit.release())


def _message(kind: str, /, **fields: Any) -> bytes:
    return CLASSES[kind](**fields).SerializeToString()


async def _read(context: Any, seconds: float) -> bytes | None:
    try:
        async with asyncio.timeout(seconds):
            data = await context.read()
    except TimeoutError:
        raise Refusal(HTTPStatus.REQUEST_TIMEOUT, f"no message came within {seconds:g} s") from None
    return None if data is grpc.aio.EOF else data


async def _write(context: Any, data: bytes) -> None:
    try:
        await context.write(data)
    except (grpc.aio.InternalError, asyncio.InvalidStateError):  # The client has left.
        raise asyncio.CancelledError from None


async def _fail(context: Any, refusal: Refusal) -> None:
    text = str(refusal).encode(errors="replace")[:_ERROR_BYTES].decode(errors="ignore")
    await context.abort(grpc.StatusCode[GRPC_CODES[refusal.status]], text)
