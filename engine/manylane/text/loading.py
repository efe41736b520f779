"""What the classes of text models share: a network, and the files that were read beside it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, Protocol, Self, TypeVar

import anyio.to_thread

from manylane.errors import UsageError
from manylane.runtime import options
from manylane.runtime.network import Network
from manylane.runtime.options import LoadKeywords
from manylane.runtime.runtime import Runtime
from manylane_workers import Errand


class Files(Protocol):
    name: str
    model: Any


F = TypeVar("F", bound=Files)


class TextModel(Generic[F]):
    """Any thread, task or event loop may use one."""

    def __init__(self, network: Network, files: F) -> None:
        self._network, self._files = network, files
        try:
            self._check()
        except BaseException:
            network._begin_unload()
            raise

    @property
    def network(self) -> Network:
        return self._network

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self._network!r}>"

    def _check(self) -> None:
        """Refuses a network of another kind."""
        raise NotImplementedError

    @classmethod
    def _begin_load(cls, runtime: Runtime, files: F, keywords: LoadKeywords) -> Errand[Network]:
        return runtime._begin_load(files.model, keywords)

    @classmethod
    async def _load(cls, runtime: Runtime, read: Callable[[], F], keywords: LoadKeywords) -> Self:
        cls._check_load(runtime, keywords)
        files = await anyio.to_thread.run_sync(read, abandon_on_cancel=True)
        keywords["name"] = keywords.get("name") or files.name
        return cls(await cls._begin_load(runtime, files, keywords).outcome(), files)

    @classmethod
    def _load_blocking(
        cls, runtime: Runtime, read: Callable[[], F], keywords: LoadKeywords
    ) -> Self:
        cls._check_load(runtime, keywords)
        runtime._core.check_may_block("load_blocking")
        files = read()
        keywords["name"] = keywords.get("name") or files.name
        return cls(cls._begin_load(runtime, files, keywords).outcome_blocking(), files)

    @classmethod
    def _check_load(cls, runtime: object, keywords: LoadKeywords) -> None:
        """Mistakes that need no download to be found."""
        if not isinstance(runtime, Runtime):
            raise UsageError(f"the first argument must be a Runtime, not {type(runtime).__name__}")
        runtime._core.check_open()
        if not options.read_properties(keywords).async_enabled:
            raise UsageError(f"{cls.__name__} needs async_enabled=True: its runs overlap")
