"""The models of a folder, each loaded when it is first used.

Guarantees:

- Each tenant has its own network of a model, so that its budget and statistics are its own. The
  runtime stores the weights once.
- A load belongs to no request: one that gives up does not stop it.
- A request keeps the model that it began with, through any reload or unload.

All of it runs on one asyncio event loop, so nothing changes between two awaits.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Coroutine, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

from manylane import Network, Runtime
from manylane.errors import InternalError, ManylaneError, UsageError
from manylane.serving.access import Tenant
from manylane.serving.folder import find_models
from manylane.serving.refusals import Refusal, internal, quote

T = TypeVar("T")

RETRY_SECONDS = 5
"""How long a failed load is remembered, so that requests for a bad file do not keep parsing it."""


@dataclass(eq=False)
class Model:
    """A model's versions as they were when it was found, and their loads by tenant and version."""

    name: str
    files: dict[str, Path]
    loads: dict[tuple[str, str], asyncio.Task[Network | Refusal]] = field(default_factory=dict)
    """A load that fails gives the reason."""
    users: int = 0
    unused: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def latest(self) -> str:
        return next(reversed(self.files))

    @contextmanager
    def pinned(self) -> Iterator[None]:
        self.users += 1
        self.unused.clear()
        try:
            yield
        finally:
            self.users -= 1
            if not self.users:
                self.unused.set()


class Repository:
    def __init__(self, runtime: Runtime, folder: Path, load_options: Mapping[str, Any]) -> None:
        self.folder = Path(os.path.realpath(folder))
        if not self.folder.is_dir():
            raise UsageError(f"{folder} is not a folder: name the one that holds the models")
        self._runtime = runtime
        self._load_options = load_options
        self._models: dict[str, Model] = {}
        self._withdrawn: set[str] = set()
        self._changing = asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()

    @asynccontextmanager
    async def use(self, tenant: Tenant, name: str) -> AsyncIterator[Model]:
        """A model that stays loaded until the block ends."""
        model = self._models.get(name) if tenant.may_use(name) else None
        if model is None:
            found = await self._find(tenant, name)
            if name in self._withdrawn:
                message = f"model {name!r} has been unloaded by an administrator"
                raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, message)
            model = self._models.setdefault(name, found)
        with model.pinned():
            await self._touch(name)
            yield model

    async def network(self, model: Model, tenant: str, version: str) -> Network:
        """`model` must be pinned."""
        if version not in model.files:
            message = f"model {model.name!r} has no version {quote(version)}"
            raise Refusal(HTTPStatus.NOT_FOUND, f"{message}: it has {', '.join(model.files)}")
        load = model.loads.get((tenant, version))
        if load is None:
            load = model.loads[tenant, version] = self._spawn(self._load(model, tenant, version))
        outcome = load.result() if load.done() else await asyncio.shield(load)
        if isinstance(outcome, Refusal):
            raise Refusal(outcome.status, str(outcome))  # One shared would gather every traceback.
        return outcome

    async def reload(self, tenant: Tenant, name: str) -> None:
        """Reads the files again, for all who use the model, and switches only if all goes well."""
        async with self._changing:
            new = await self._find(tenant, name)
            wanted = {(tenant.name, new.latest)}
            for model, user, version, _ in self.networks():
                if model.name == name:
                    kept = version != model.latest and version in new.files
                    wanted.add((user, version if kept else new.latest))
            try:
                for user, version in wanted:
                    await self.network(new, user, version)
            except BaseException:
                self._spawn(self._drain(new))
                raise
            drained = self.release(name)
            self._models[name] = new
            self._withdrawn.discard(name)
        await asyncio.shield(drained)

    async def withdraw(self, tenant: Tenant, name: str) -> None:
        """Unloads a model, and keeps requests from loading it again until `reload`."""
        async with self._changing:
            if name not in self._models or not tenant.may_use(name):
                await self._find(tenant, name)
            self._withdrawn.add(name)
            drained = self.release(name)
        await asyncio.shield(drained)

    def release(self, name: str) -> asyncio.Task[None]:
        """Unloads a model once its requests have ended. The next request loads it afresh."""
        return self._spawn(self._drain(self._models.pop(name, None)))

    async def index(self, tenant: Tenant) -> list[dict[str, str]]:
        found = await asyncio.to_thread(find_models, self.folder)
        for name, model in self._models.items():  # These may have outlived their files.
            found[name] = found.get(name, {}) | model.files
        return [
            {"name": name, "version": version, **self._state(tenant, name, version)}
            for name in sorted(filter(tenant.may_use, found))
            for version in sorted(found[name], key=int)
        ]

    def networks(self) -> Iterator[tuple[Model, str, str, Network]]:
        """Each loaded network, with its tenant and version."""
        for model in self._models.values():
            for (tenant, version), load in model.loads.items():
                if load.done() and isinstance(network := load.result(), Network):
                    yield model, tenant, version, network

    async def _touch(self, name: str) -> None:
        """Called at each use of a model, for a subclass that keeps track of them."""

    async def _find(self, tenant: Tenant, name: str) -> Model:
        """Another tenant's model gets the same answer as one that does not exist."""
        if tenant.may_use(name):
            found = await asyncio.to_thread(find_models, self.folder, name)
            if name in found:
                return Model(name, found[name])
        message = f"unknown model {quote(name)}: POST /v2/repository/index lists the models"
        raise Refusal(HTTPStatus.NOT_FOUND, message)

    async def _load(self, model: Model, tenant: str, version: str) -> Network | Refusal:
        options = {**self._load_options, "name": model.name, "tenant": tenant}
        try:
            return await self._runtime.load(model.files[version], **options)
        except Exception as error:  # One tenant's file must not break the index and metrics of all.
            if isinstance(error, ManylaneError) and not isinstance(error, InternalError):
                reason = str(error).replace(f"{self.folder}{os.sep}", "")
                refusal = Refusal(HTTPStatus.SERVICE_UNAVAILABLE, reason)
            else:
                refusal = internal(f"loading {model.name!r}")
        forget = partial(self._forget_failure, model, tenant, version)
        asyncio.get_running_loop().call_later(RETRY_SECONDS, forget)
        return Refusal(refusal.status, f"model {model.name!r} cannot be loaded: {refusal}")

    def _forget_failure(self, model: Model, tenant: str, version: str) -> None:
        del model.loads[tenant, version]
        if not model.loads and self._models.get(model.name) is model:
            self.release(model.name)  # The cure may be a new version, or another file.

    async def _drain(self, model: Model | None) -> None:
        if model is None:
            return
        if model.users:
            await model.unused.wait()
        for load in list(model.loads.values()):
            if isinstance(network := await load, Network):
                await network.unload()

    def _state(self, tenant: Tenant, name: str, version: str) -> dict[str, str]:
        if name in self._withdrawn:
            return {"state": "UNAVAILABLE", "reason": "unloaded"}
        model = self._models.get(name)
        if model is not None and version not in model.files:
            return {"state": "UNAVAILABLE", "reason": "added since the model was loaded"}
        loads = [
            load
            for (user, loaded), load in (model.loads if model else {}).items()
            if loaded == version and (tenant.admin or user == tenant.name)
        ]
        outcomes = [load.result() for load in loads if load.done()]
        if any(isinstance(outcome, Network) for outcome in outcomes):
            return {"state": "READY", "reason": ""}
        if outcomes:
            return {"state": "UNAVAILABLE", "reason": str(outcomes[0])}
        if loads:
            return {"state": "LOADING", "reason": ""}
        return {"state": "UNAVAILABLE", "reason": "loads on first use"}

    def _spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)  # The loop's own reference is weak.
        task.add_done_callback(self._tasks.discard)
        return task
