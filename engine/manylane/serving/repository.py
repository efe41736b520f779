"""The models of a folder, each loaded when it is first used.

Guarantees:

- Each tenant has its own network of a model, so that its budget and statistics are its own. Only
  the first reads the file, and the others are its twins: all get the same bytes, stored once.
- A load belongs to no request: one that gives up does not stop it.
- A request keeps the model that it began with, through any reload or unload.
- A request that loads nothing leaves nothing behind.

All of it runs on one asyncio event loop, so nothing changes between two awaits.
"""

from __future__ import annotations

import asyncio
import os
from collections import defaultdict
from collections.abc import AsyncIterator, Coroutine, Iterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from manylane import Network, Runtime
from manylane.errors import InternalError, ManylaneError, UsageError
from manylane.serving.access import Tenant
from manylane.serving.folder import Listing, Source
from manylane.serving.journal import Journal
from manylane.serving.loader import Kind, Loaded, Loader, Options, network_of
from manylane.serving.refusals import MESSAGE_CHARACTERS, Refusal, internal, quote
from manylane.text.folder import WrongKindError

T = TypeVar("T")
L = TypeVar("L", bound=Loaded)

RETRY_SECONDS = 5
"""How long a failed load is remembered, so that requests for a bad file do not keep parsing it."""


class Use(NamedTuple):
    tenant: str
    version: str
    kind: Kind


@dataclass(eq=False)
class Model:
    """A model's versions as they were when it was found, and their loads."""

    name: str
    sources: dict[str, Source]
    loads: dict[Use, asyncio.Task[Loaded | Refusal]] = field(default_factory=dict)
    """A load that fails gives the reason."""
    turns: dict[str, asyncio.Lock] = field(default_factory=lambda: defaultdict(asyncio.Lock))
    """The loads of one version take turns."""
    users: int = 0
    unused: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def latest(self) -> str:
        return next(reversed(self.sources))

    def check_version(self, version: str) -> str:
        if version not in self.sources:
            message = f"model {self.name!r} has no version {quote(version)}"
            raise Refusal(HTTPStatus.NOT_FOUND, f"{message}: it has {', '.join(self.sources)}")
        return version

    def loaded(self) -> Iterator[tuple[Use, Loaded]]:
        for use, load in self.loads.items():
            if load.done() and not isinstance(outcome := load.result(), Refusal):
                yield use, outcome


class Repository:
    def __init__(
        self, runtime: Runtime, folder: Path, options: Options, by_model: Mapping[str, Options]
    ) -> None:
        self.folder = Path(os.path.realpath(folder))
        if not self.folder.is_dir():
            raise UsageError(f"{folder} is not a folder: name the one that holds the models")
        self.runtime, self.journal = runtime, Journal(runtime)
        self._loader = Loader(runtime, self.folder, options, by_model)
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
        model.users += 1
        model.unused.clear()
        try:
            yield model
        finally:
            model.users -= 1
            if not model.users:
                model.unused.set()
                self._forget_if_empty(model)

    async def load(self, model: Model, tenant: str, version: str, kind: type[L]) -> L:
        """`model` must be in use."""
        model.check_version(version)
        if (load := model.loads.get(use := Use(tenant, version, cast("Kind", kind)))) is None:
            load = model.loads[use] = self._spawn(self._load(model, use))
        outcome = load.result() if load.done() else await asyncio.shield(load)
        if isinstance(outcome, Refusal):
            raise Refusal(outcome.status, str(outcome))  # One shared would gather every traceback.
        await self._touch(model.name)
        return cast("L", outcome)

    async def load_as_likely(self, model: Model, tenant: str) -> Loaded:
        """Its latest version, as the kind that its files suggest, or else as a plain network."""
        version = model.latest
        try:
            kind = await asyncio.to_thread(self._loader.likely_kind, model.sources[version])
        except ManylaneError as error:
            raise self._failure(model, Use(tenant, version, Network), error) from None
        try:
            return await self.load(model, tenant, version, kind)
        except Refusal as refusal:
            if refusal.status != HTTPStatus.BAD_REQUEST:
                raise
        return await self.load(model, tenant, version, Network)

    async def reload(self, tenant: Tenant, name: str) -> None:
        """Reads the files again, for all who use the model, and switches only if all goes well."""
        async with self._changing:
            new, old, wanted = await self._find(tenant, name), self._models.get(name), []
            for use, _ in old.loaded() if old else ():
                is_kept = old and use.version != old.latest and use.version in new.sources
                wanted.append(use if is_kept else use._replace(version=new.latest))
            kinds = [use.kind for use in wanted if use.version == new.latest]
            try:
                if not kinds:
                    await self.load_as_likely(new, tenant.name)
                for use in [*[Use(tenant.name, new.latest, kind) for kind in kinds[:1]], *wanted]:
                    await self.load(new, *use)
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

    async def listed(self, near: str = "") -> dict[str, dict[str, Source]]:
        listing = await asyncio.to_thread(Listing, self.folder, near)
        self.journal.note_ignored(listing.ignored)
        return listing.models

    async def served(self, tenant: Tenant) -> dict[str, dict[str, Source]]:
        """What a tenant's requests would get."""
        found = await self.listed() | {name: x.sources for name, x in self._models.items()}
        names = sorted(filter(tenant.may_use, found.keys() - self._withdrawn))
        return {name: found[name] for name in names}

    async def index(self, tenant: Tenant) -> list[dict[str, str]]:
        found = await self.listed()
        for name, model in self._models.items():  # These may have outlived their files.
            found[name] = found.get(name, {}) | model.sources
        return [
            {"name": name, "version": version, **self._state(tenant, name, version)}
            for name in sorted(filter(tenant.may_use, found))
            for version in sorted(found[name], key=int)
        ]

    def networks(self) -> Iterator[tuple[str, Use, Network]]:
        """Each loaded network, with its model's name."""
        for model in self._models.values():
            for use, loaded in model.loaded():
                yield model.name, use, network_of(loaded)

    async def _touch(self, name: str) -> None:
        """Called at each use of a loaded model, for a subclass that keeps track of them."""

    async def _find(self, tenant: Tenant, name: str) -> Model:
        """Another tenant's model gets the same answer as one that does not exist."""
        if tenant.may_use(name) and name in (found := await self.listed(name)):
            return Model(name, found[name])
        message = f"unknown model {quote(name)}: POST /v2/repository/index lists the models"
        raise Refusal(HTTPStatus.NOT_FOUND, message)

    async def _load(self, model: Model, use: Use) -> Loaded | Refusal:
        tenant, version, kind = use
        try:
            async with model.turns[version]:
                others = [each for other, each in model.loaded() if other.version == version]
                source = model.sources[version]
                return await self._loader.load(model.name, source, tenant, kind, others)
        except Exception as error:  # One tenant's file must not break the index and metrics of all.
            asyncio.get_running_loop().call_later(RETRY_SECONDS, self._forget_failure, model, use)
            return self._failure(model, use, error)

    def _failure(self, model: Model, use: Use, error: Exception) -> Refusal:
        reason = str(error).replace(f"{self.folder}{os.sep}", "")[:MESSAGE_CHARACTERS]
        if isinstance(error, WrongKindError):
            return Refusal(HTTPStatus.BAD_REQUEST, reason)
        about = {"model": model.name, "version": use.version, "tenant": use.tenant}
        cause = {"error_type": type(error).__name__, "error": reason}
        self.journal.note("load_failed", "warning", **about, **cause)
        refusal = Refusal(HTTPStatus.SERVICE_UNAVAILABLE, reason)
        if isinstance(error, InternalError) or not isinstance(error, ManylaneError):
            refusal = internal(f"loading {model.name!r}")
        return Refusal(refusal.status, f"model {model.name!r} cannot be loaded: {refusal}")

    def _forget_failure(self, model: Model, use: Use) -> None:
        del model.loads[use]
        self._forget_if_empty(model)  # The cure may be a new version, or another file.

    def _forget_if_empty(self, model: Model) -> None:
        if not (model.loads or model.users) and self._models.get(model.name) is model:
            del self._models[model.name]

    async def _drain(self, model: Model | None) -> None:
        if model is None:
            return
        if model.users:
            await model.unused.wait()
        await asyncio.gather(*model.loads.values())  # A twin needs its original until it is made.
        for _, loaded in [*model.loaded()]:
            await network_of(loaded).unload()

    def _state(self, tenant: Tenant, name: str, version: str) -> dict[str, str]:
        if name in self._withdrawn:
            return {"state": "UNAVAILABLE", "reason": "unloaded"}
        model = self._models.get(name)
        if model is not None and version not in model.sources:
            return {"state": "UNAVAILABLE", "reason": "added since the model was loaded"}
        loads = [
            load
            for use, load in (model.loads if model else {}).items()
            if use.version == version and (tenant.admin or use.tenant == tenant.name)
        ]
        outcomes = [load.result() for load in loads if load.done()]
        if not all(isinstance(outcome, Refusal) for outcome in outcomes):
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
