"""A Ray Serve application, from the extra `ray`. See `docs/scaling.md`.

Each replica is a whole server with a runtime of its own. Ray's multiplexing sends a request to a
replica that holds its model, and says which model a full replica should let go of.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, ValidationError
from ray import serve
from starlette.applications import Starlette

from manylane import Runtime
from manylane.errors import UsageError
from manylane.limits import DEFAULT_BODY_BYTES, DEFAULT_HTTP_PENDING, DEFAULT_SEQUENCE_IDLE_SECONDS
from manylane.serving.access import Tenant
from manylane.serving.app import assemble
from manylane.serving.refusals import Refusal, explain
from manylane.serving.repository import Repository
from manylane.serving.service import Service, Settings
from manylane.serving.sizes import Size

__all__ = ["application"]


class _Settings(BaseModel):
    model_config = ConfigDict(extra="forbid")

    folder: Path
    keys: Path | None = None
    replicas: PositiveInt = 1
    threads: PositiveInt = 1
    models_per_replica: PositiveInt = 64
    memory_budget: Size | None = None
    network_cache: Path | None = None
    max_pending: PositiveInt = DEFAULT_HTTP_PENDING
    max_body_bytes: Size = DEFAULT_BODY_BYTES
    load_options: dict[str, Any] = {}
    model_options: dict[str, dict[str, Any]] = {}
    preload: list[str] = []
    access_log: bool = False
    sequence_idle_seconds: PositiveFloat = DEFAULT_SEQUENCE_IDLE_SECONDS


def application(arguments: dict[str, Any]) -> serve.Application:
    """An application builder, as `serve run` and Serve's configuration files call it."""
    try:
        settings = _Settings.model_validate(arguments)
    except ValidationError as error:
        known = ", ".join(_Settings.model_fields)
        raise UsageError(f"{explain(error)}. The arguments are {known}") from None
    settings.folder = settings.folder.absolute()
    settings.keys = settings.keys and settings.keys.absolute()
    settings.network_cache = settings.network_cache and settings.network_cache.absolute()

    class Replica:
        def __serve_build_asgi_app__(self) -> Starlette:
            runtime = Runtime(
                threads=settings.threads,
                memory_budget=settings.memory_budget,
                network_cache=settings.network_cache,
            )
            self._repository = _MultiplexedRepository(runtime, settings, self._hold)
            own = Settings(
                settings.keys,
                settings.max_pending,
                settings.max_body_bytes,
                settings.preload,
                settings.access_log,
                settings.sequence_idle_seconds,
            )
            return assemble(Service(self._repository, own), closes_runtime=True)

        @serve.multiplexed(max_num_models_per_replica=settings.models_per_replica)  # type: ignore[untyped-decorator]
        async def _hold(self, name: str) -> _Hold:
            return _Hold(self._repository, name)

    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="manylane",
        num_replicas=settings.replicas,
        ray_actor_options={"num_cpus": settings.threads},
        # Ray's queue knows nothing of tenants, so one tenant alone must not make others wait in it.
        max_ongoing_requests=4 * settings.max_pending,
        max_queued_requests=settings.max_pending,
    )
    return deployment.bind()


class _MultiplexedRepository(Repository):
    def __init__(
        self, runtime: Runtime, settings: _Settings, hold: Callable[[str], Awaitable[object]]
    ) -> None:
        super().__init__(runtime, settings.folder, settings.load_options, settings.model_options)
        self._hold = hold

    async def reload(self, tenant: Tenant, name: str) -> None:
        message = "this call would reach only one replica: deploy the application again instead"
        raise Refusal(HTTPStatus.NOT_IMPLEMENTED, message)

    withdraw = reload

    async def _touch(self, name: str) -> None:
        await self._hold(name)


class _Hold:
    """What Ray takes for the model. It evicts by calling `__del__`, on any thread, idle or not."""

    def __init__(self, repository: Repository, name: str) -> None:
        self._repository, self._name = repository, name
        self._loop: asyncio.AbstractEventLoop | None = asyncio.get_running_loop()

    def __del__(self) -> None:
        loop, self._loop = self._loop, None  # Python calls this a second time.
        if loop is not None:
            with suppress(RuntimeError):  # The loop has closed, and the runtime with it.
                loop.call_soon_threadsafe(self._repository.release, self._name)
