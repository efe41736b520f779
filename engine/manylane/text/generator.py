"""Text from a language model, token by token."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Self, TypedDict, Unpack

from manylane.errors import UsageError
from manylane.runtime import options
from manylane.runtime.network import Network
from manylane.runtime.options import LoadKeywords, Priority
from manylane.runtime.runtime import Runtime
from manylane.text.decoder import DecoderFiles, Feeder, not_a_decoder
from manylane.text.folder import FolderSource
from manylane.text.generation import Generation, Order
from manylane.text.loading import TextModel
from manylane.text.prefixes import Prefixes
from manylane.text.prompts import Prompt, PromptSource
from manylane.text.sampling import Sampler
from manylane.text.streams import BlockingStream, Stream
from manylane_workers import Errand


class StreamKeywords(TypedDict, total=False):
    max_tokens: int | None
    temperature: float
    top_p: float | None
    top_k: int | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool
    tenant: str | None
    priority: Priority
    timeout: float | None


class Generator(TextModel[DecoderFiles]):
    """A decoder with its tokenizer, from `load`. Any thread, task or event loop may use it."""

    def __init__(self, network: Network, files: DecoderFiles) -> None:
        super().__init__(network, files)
        self._prefixes = Prefixes(network)

    @classmethod
    async def load(
        cls,
        runtime: Runtime,
        source: FolderSource,
        *,
        file: FolderSource | None = None,
        **keywords: Unpack[LoadKeywords],
    ) -> Self:
        """Loads a folder or `hf://owner/repo`. `file` picks another model than the usual one.

        The other keywords are those of `Runtime.load`.
        """
        return await cls._load(runtime, partial(DecoderFiles, source, file), keywords)

    @classmethod
    def load_blocking(
        cls,
        runtime: Runtime,
        source: FolderSource,
        *,
        file: FolderSource | None = None,
        **keywords: Unpack[LoadKeywords],
    ) -> Self:
        with _needing_a_cache(keywords):
            return cls._load_blocking(runtime, partial(DecoderFiles, source, file), keywords)

    def stream(self, prompt: PromptSource, **keywords: Unpack[StreamKeywords]) -> Stream:
        """The tokens that follow a text, a list of chat messages or a list of token ids.

        Use it with `async for`. Leaving the loop ends the generation and frees its state.
        """
        return Stream(self._generation(prompt, keywords))

    def stream_blocking(
        self, prompt: PromptSource, **keywords: Unpack[StreamKeywords]
    ) -> BlockingStream:
        """`stream`, for a plain `for`."""
        return BlockingStream(self._generation(prompt, keywords))

    def _check(self) -> None:
        Feeder(self._network, self._files.tokenizer)

    @classmethod
    async def _load(
        cls, runtime: Runtime, read: Callable[[], DecoderFiles], keywords: LoadKeywords
    ) -> Self:
        with _needing_a_cache(keywords):
            return await super()._load(runtime, read, keywords)

    @classmethod
    def _begin_load(
        cls, runtime: Runtime, files: DecoderFiles, keywords: LoadKeywords
    ) -> Errand[Network]:
        keywords["state"] = keywords.get("state") or "auto"
        keywords["input_shapes"] = keywords.get("input_shapes") or files.cache_shapes or None
        return runtime._begin_load(files.model, keywords, last_position=True)

    def _generation(self, prompt: PromptSource, keywords: StreamKeywords) -> Generation:
        order = _read_order(prompt, keywords, self._network.properties.tenant)
        return Generation(self._network, self._files, self._prefixes, order)


@contextmanager
def _needing_a_cache(keywords: LoadKeywords) -> Iterator[None]:
    """The runtime's advice is for a caller who asked for state, and this one asked for text."""
    try:
        yield
    except UsageError as error:
        if str(error).startswith("state='auto' finds no state"):
            raise not_a_decoder(str(keywords["name"]), "it has no inputs for the cache") from error
        raise


def _read_order(prompt: PromptSource, given: StreamKeywords, owner: str) -> Order:
    known = StreamKeywords.__annotations__
    if unknown := [key for key in given if key not in known]:
        raise UsageError(f"stream has no keyword {unknown[0]!r}; it has {', '.join(known)}")
    max_tokens, tenant, timeout = given.get("max_tokens"), given.get("tenant"), given.get("timeout")
    if not isinstance(priority := given.get("priority", Priority.MEDIUM), Priority):
        raise UsageError(f"priority must be Priority.LOW, MEDIUM or HIGH, not {priority!r}")
    if not isinstance(ignore_eos := given.get("ignore_eos", False), bool):
        raise UsageError(f"ignore_eos must be True or False, not {ignore_eos!r}")
    return Order(
        Prompt(prompt),
        Sampler(given.get("temperature", 1), *map(given.get, ("top_p", "top_k", "seed"))),
        None if max_tokens is None else options.check_count("max_tokens", max_tokens),
        _read_stops(given.get("stop")),
        ignore_eos,
        owner if tenant is None else options.check_name("tenant", tenant),
        priority,
        None if timeout is None else options.check_timeout(timeout),
    )


def _read_stops(given: object) -> tuple[str, ...]:
    if given is None:
        return ()
    stops = given if isinstance(given, list | tuple | set | frozenset) else [given]
    return tuple(options.check_name("each stop", each) for each in stops)
