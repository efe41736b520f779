"""Loading and warming models before the server says that it is ready."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from manylane import Network, TensorInfo
from manylane.errors import ManylaneError, UsageError
from manylane.graph import Array
from manylane.serving.access import Tenant, matches
from manylane.serving.folder import Listing
from manylane.serving.loader import Loaded
from manylane.serving.repository import Repository
from manylane.text import Embedder, Generator, Reranker

RETRY_SECONDS = 15
_WARMING_SECONDS = 30
_MOST_ELEMENTS = 1 << 26


class Preloading:
    """A model that fails keeps the server from being ready, so that a rollout stops there."""

    def __init__(
        self, repository: Repository, patterns: Sequence[str], tenants: Callable[[], list[Tenant]]
    ) -> None:
        self._repository, self._tenants = repository, tenants
        self._task: asyncio.Task[None] | None = None
        self.waiting: dict[str, None] = {}
        names = [*Listing(repository.folder).models] if patterns else []
        for pattern in patterns:
            is_all = pattern == "*" or (pattern == "all" and pattern not in names)
            found = [name for name in names if is_all or matches(name, pattern)]
            if not (found or is_all):
                raise UsageError(f"there is no model {pattern!r} to preload")
            self.waiting |= dict.fromkeys(found)

    def begin(self) -> None:
        """It may be called again."""
        self._task = self._task or asyncio.create_task(self._load_all())

    def stop(self) -> None:
        if self._task:
            self._task.cancel()

    async def _load_all(self) -> None:
        await self._repository.listed()  # which logs what it ignores
        while True:
            for name in [*self.waiting]:
                with suppress(ManylaneError):  # The repository has logged why.
                    await self._load(name)
                    del self.waiting[name]
            if not self.waiting:
                break
            await asyncio.sleep(RETRY_SECONDS)
        self._repository.journal.note("ready")

    async def _load(self, name: str) -> None:
        """For one tenant. The loads of the others take no time."""
        users = [tenant for tenant in self._tenants() if tenant.may_use(name)]
        if users and name in await self._repository.served(tenant := max(users, key=_is_admin)):
            async with self._repository.use(tenant, name) as model:
                loaded = await self._repository.load_as_likely(model, tenant.name)
                with suppress(ManylaneError):  # Made-up inputs may not suit it.
                    await _warm(loaded)


def _is_admin(tenant: Tenant) -> bool:
    return tenant.admin


async def _warm(loaded: Loaded) -> None:
    match loaded:
        case Embedder():
            await loaded.embed(["a"], timeout=_WARMING_SECONDS)
        case Reranker():
            await loaded.score("a", ["a"], timeout=_WARMING_SECONDS)
        case Generator():
            async for _ in loaded.stream("a", max_tokens=2, timeout=_WARMING_SECONDS):
                pass
        case Network():
            inputs = {info.name: _made_up(info) for info in loaded.inputs}
            await loaded.infer(inputs, timeout=_WARMING_SECONDS)


def _made_up(info: TensorInfo) -> Array:
    shape = [size if isinstance(size, int) else 1 for size in info.shape or ()]
    if np.prod(shape, dtype=float) > _MOST_ELEMENTS:
        raise UsageError("it is too large to warm")
    return np.full(shape, "a" if info.dtype.hasobject else 1, info.dtype)
