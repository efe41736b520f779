"""The ASGI application: its routes, its errors and its lifespan."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from manylane import Runtime
from manylane.errors import InternalError, ManylaneError, UsageError
from manylane.limits import DEFAULT_BODY_BYTES, DEFAULT_HTTP_PENDING
from manylane.serving.access import Access, Tenant, configure
from manylane.serving.endpoints import Endpoints
from manylane.serving.refusals import INTERNAL, internal, status_of
from manylane.serving.repository import Repository

_CLIENT_LEFT = 499
_MESSAGE_CHARACTERS = 4096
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
) -> Starlette:
    """An application for asyncio that serves the models in `folder`.

    Without a `runtime` it makes one, and closes it at the end of its lifespan. `keys` is the file
    of API keys. `load_options` are keywords for every `Runtime.load`.
    """
    is_ours, runtime = runtime is None, runtime or Runtime()
    repository = Repository(runtime, Path(folder), load_options or {})
    return assemble(runtime, repository, keys, max_pending, max_body_bytes, closes_runtime=is_ours)


def assemble(
    runtime: Runtime,
    repository: Repository,
    keys: str | os.PathLike[str] | None,
    max_pending: int,
    max_body_bytes: int,
    *,
    closes_runtime: bool,
) -> Starlette:
    if not isinstance(max_body_bytes, int) or max_body_bytes < 1:
        raise UsageError(f"the limit on a body must be 1 byte or more, not {max_body_bytes!r}")
    access = configure(runtime, None if keys is None else Path(keys), max_pending)

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        yield
        if closes_runtime:
            await runtime.aclose()

    return Starlette(
        routes=_routes(Endpoints(runtime, repository, access, max_body_bytes), access),
        exception_handlers={HTTPException: _no_such_call, Exception: _fault},
        lifespan=lifespan,
    )


def _routes(endpoints: Endpoints, access: Access) -> list[Route]:
    def route(
        method: str, path: str, call: Callable[[Request, Tenant], Awaitable[Response]]
    ) -> Route:
        async def respond(request: Request) -> Response:
            tenant = None
            try:
                tenant = access.identify(request.headers)
                response = await call(request, tenant)
            except InternalError:
                refusal = internal(f"{method} {path}")
                response = _error(refusal.status, str(refusal))
            except ManylaneError as error:
                status = status_of(error)
                response = _error(status, str(error), _ERROR_HEADERS.get(status))
            except ClientDisconnect:
                response = Response(status_code=_CLIENT_LEFT)
            endpoints.responses[tenant.name if tenant else "", int(response.status_code)] += 1
            return response

        return Route(path, respond, methods=[method])

    models = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
    return [
        *(route("POST", f"{model}/infer", endpoints.infer) for model in models),
        *(route("GET", f"{model}/ready", endpoints.model_ready) for model in models),
        *(route("GET", model, endpoints.model_metadata) for model in models),
        route("GET", "/v2", endpoints.server_metadata),
        route("POST", "/v2/repository/index", endpoints.index),
        route("POST", "/v2/repository/models/{name}/load", endpoints.load),
        route("POST", "/v2/repository/models/{name}/unload", endpoints.unload),
        route("GET", "/metrics", endpoints.metrics),
        Route("/v2/health/live", _live),
        Route("/v2/health/ready", _ready),
    ]


async def _live(request: Request) -> Response:
    return JSONResponse({"live": True})


async def _ready(request: Request) -> Response:
    """Models load on first use, so a server that answers is ready."""
    return JSONResponse({"ready": True})


async def _no_such_call(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{error.detail}: {request.method} {request.scope['path']}"
    return _error(error.status_code, message, error.headers)


async def _fault(request: Request, error: Exception) -> Response:
    """Starlette raises the error again afterwards, for the server to log."""
    return _error(HTTPStatus.INTERNAL_SERVER_ERROR, INTERNAL)


def _error(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    return JSONResponse({"error": message[:_MESSAGE_CHARACTERS]}, status, headers)
