"""The ASGI application: its routes, its errors and its lifespan."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from manylane import Runtime
from manylane.limits import DEFAULT_BODY_BYTES, DEFAULT_HTTP_PENDING, DEFAULT_SEQUENCE_IDLE_SECONDS
from manylane.serving.answers import Answer, Body
from manylane.serving.calls import CLIENT_LEFT, Call, Desk
from manylane.serving.endpoints import Endpoints
from manylane.serving.intake import while_connected
from manylane.serving.refusals import Refusal
from manylane.serving.repository import Repository
from manylane.serving.service import Service, Settings
from manylane.serving.v1 import completions, encoders, errors, models

CLOSING_SECONDS = 4
"""After which a log that is stuck no longer keeps the application from ending."""
_ERROR_HEADERS = {
    HTTPStatus.UNAUTHORIZED: {"www-authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: {"retry-after": "1"},
}


def create_app(
    folder: str | os.PathLike[str],
    *,
    runtime: Runtime | None = None,
    keys: str | os.PathLike[str] | None = None,
    max_pending: int = DEFAULT_HTTP_PENDING,
    max_body_bytes: int = DEFAULT_BODY_BYTES,
    load_options: Mapping[str, Any] | None = None,
    model_options: Mapping[str, Mapping[str, Any]] | None = None,
    preload: Sequence[str] = (),
    access_log: bool = False,
    sequence_idle_seconds: float = DEFAULT_SEQUENCE_IDLE_SECONDS,
) -> Starlette:
    """An application for asyncio that serves the models in `folder`.

    Without a `runtime` it makes one, and closes it at the end of its lifespan. `keys` is the file
    of API keys. `load_options` are keywords for every `Runtime.load`, and `model_options` has more
    of them by a model's name or pattern. `preload` has names or patterns too.
    """
    is_ours, runtime = runtime is None, runtime or Runtime()
    repository = Repository(runtime, Path(folder), load_options or {}, model_options or {})
    file, names = (
        None if keys is None else Path(keys),
        [preload] if isinstance(preload, str) else preload,
    )
    settings = Settings(file, max_pending, max_body_bytes, names, access_log, sequence_idle_seconds)
    return assemble(Service(repository, settings), closes_runtime=is_ours)


def assemble(service: Service, *, closes_runtime: bool) -> Starlette:
    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        service.preloading.begin()
        yield
        service.preloading.stop()
        if closes_runtime:
            with suppress(TimeoutError):
                await asyncio.wait_for(service.runtime.aclose(), CLOSING_SECONDS)

    async def no_such_call(request: Request, error: Exception) -> Any:
        return _Handler(service.desk, "(unknown)", partial(_refuse, error), needs_key=False)

    handlers = {HTTPException: no_such_call}
    return Starlette(routes=_routes(service), exception_handlers=handlers, lifespan=lifespan)


def _routes(service: Service) -> list[Route]:
    def route(method: str, path: str, endpoint: Callable[..., Awaitable[Answer]]) -> Route:
        return Route(path, _Handler(service.desk, f"{method} {path}", endpoint), methods=[method])

    v2, one = Endpoints(service), ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
    return [
        *(route("POST", f"{model}/infer", v2.infer) for model in one),
        route("POST", "/v1/embeddings", partial(encoders.embeddings, service)),
        route("POST", "/v1/rerank", partial(encoders.rerank, service)),
        route("POST", "/v2/rerank", partial(encoders.rerank, service)),
        route("POST", "/v1/chat/completions", partial(completions.chat, service)),
        route("POST", "/v1/completions", partial(completions.complete, service)),
        Route("/v2/health/live", _Probe(v2.live), methods=["GET"]),
        Route("/v2/health/ready", _Probe(v2.ready), methods=["GET"]),
        route("GET", "/v2/models/stats", v2.all_statistics),
        *(route("GET", f"{model}/ready", v2.model_ready) for model in one),
        *(route("GET", f"{model}/config", v2.model_config) for model in one),
        *(route("GET", f"{model}/stats", v2.model_statistics) for model in one),
        *(route("GET", model, v2.model_metadata) for model in one),
        route("GET", "/v2", v2.server_metadata),
        route("POST", "/v2/repository/index", v2.index),
        route("POST", "/v2/repository/models/{name}/load", partial(v2.change, action="load")),
        route("POST", "/v2/repository/models/{name}/unload", partial(v2.change, action="unload")),
        route("GET", "/v1/models", partial(models.list_all, service)),
        route("GET", "/v1/models/{name}", partial(models.describe, service)),
        route("GET", "/metrics", v2.metrics),
    ]


@dataclass(frozen=True)
class _Probe:
    """It needs no key, and is neither counted nor logged."""

    endpoint: Callable[[Request], Awaitable[Answer]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (await self.endpoint(Request(scope))).send(send)


@dataclass(frozen=True)
class _Handler:
    desk: Desk
    route: str
    endpoint: Callable[[Request, Call], Awaitable[Answer]]
    needs_key: bool = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, path = Request(scope, receive), f"{scope['method']} {scope['path']}"
        client = (scope.get("client") or ("",))[0]
        async with Call(self.desk, "http", self.route, path, request.headers, client) as call:
            answer = await self._answer(request, call)
            try:
                sending = answer.send(send)
                is_whole = isinstance(answer.body, Body)
                await (sending if is_whole else while_connected(request, sending))
            except ClientDisconnect:
                call.status = CLIENT_LEFT
            except TimeoutError:
                call.refuse(Refusal(HTTPStatus.REQUEST_TIMEOUT, "the answer was not read in time"))

    async def _answer(self, request: Request, call: Call) -> Answer:
        try:
            if self.needs_key:
                call.identify()
            return await self.endpoint(request, call)
        except ClientDisconnect:
            call.status = CLIENT_LEFT
            return Answer(Body(), {}, CLIENT_LEFT)
        except Exception as error:
            refusal = call.refuse(error)
            path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
            is_v1 = path.startswith(("/v1/", "/v2/rerank"))
            body = errors.describe(refusal, error) if is_v1 else {"error": str(refusal)}
            headers = getattr(error.__cause__, "headers", None) or _ERROR_HEADERS.get(
                refusal.status
            )
            return Answer.of(body, call.status, headers or {})


async def _refuse(error: Exception, request: Request, call: Call) -> Answer:
    assert isinstance(error, HTTPException)
    message = f"{error.detail}: {request.method} {request.scope['path']}"
    raise Refusal(HTTPStatus(error.status_code), message) from error
