"""A vector for each text."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Self, Unpack

import numpy as np

from manylane.errors import ModelError
from manylane.graph import Array
from manylane.runtime.network import Network
from manylane.runtime.options import LoadKeywords, Priority
from manylane.runtime.outputs import Outputs
from manylane.runtime.runtime import Runtime
from manylane.text.encoder import EncoderFiles, Feeds, check_inputs, listed_texts, not_an_encoder
from manylane.text.folder import Folder, FolderSource
from manylane.text.loading import TextModel
from manylane.text.pooling import Pooling, check_mode, of_length_one

_POOLED, _BY_TOKEN = "sentence_embedding", ("last_hidden_state", "token_embeddings")


class EmbedderFiles(EncoderFiles):
    def __init__(
        self, source: FolderSource | Folder, file: FolderSource | None, mode: str | None
    ) -> None:
        super().__init__(source, file)
        self.pooling = Pooling(self.folder, self.tokenizer, mode)


class Embedder(TextModel[EmbedderFiles]):
    """An encoder with its tokenizer and its pooling, from `load`."""

    @classmethod
    async def load(
        cls,
        runtime: Runtime,
        source: FolderSource,
        *,
        file: FolderSource | None = None,
        pooling: str | None = None,
        **keywords: Unpack[LoadKeywords],
    ) -> Self:
        """Loads a folder or `hf://owner/repo`. `file` picks another model than the usual one.

        `pooling`, such as "mean" or "cls", overrides the folder's. The other keywords are those
        of `Runtime.load`.
        """
        read = partial(EmbedderFiles, source, file, check_mode(pooling))
        return await cls._load(runtime, read, keywords)

    @classmethod
    def load_blocking(
        cls,
        runtime: Runtime,
        source: FolderSource,
        *,
        file: FolderSource | None = None,
        pooling: str | None = None,
        **keywords: Unpack[LoadKeywords],
    ) -> Self:
        read = partial(EmbedderFiles, source, file, check_mode(pooling))
        return cls._load_blocking(runtime, read, keywords)

    async def embed(
        self,
        texts: Iterable[str],
        *,
        truncate: bool = True,
        tenant: str | None = None,
        priority: Priority = Priority.MEDIUM,
        timeout: float | None = None,
    ) -> Array:
        """Float32 vectors of length 1, as [texts, width]. `timeout` is for all of them."""
        work = self._work(texts, truncate)
        await self._network._run_series(work, tenant, priority, timeout)
        return work.vectors

    def embed_blocking(
        self,
        texts: Iterable[str],
        *,
        truncate: bool = True,
        tenant: str | None = None,
        priority: Priority = Priority.MEDIUM,
        timeout: float | None = None,
    ) -> Array:
        work = self._work(texts, truncate)
        self._network._run_series_blocking(work, tenant, priority, timeout)
        return work.vectors

    def _work(self, texts: Iterable[str], truncate: bool) -> Embedding:
        return Embedding(self._network, self._files, listed_texts("text", texts), truncate)

    def _check(self) -> None:
        check_inputs(self._network)
        _choose_output(self._network, self._files)


class Embedding:
    """One call's work."""

    def __init__(
        self, network: Network, files: EmbedderFiles, texts: list[str], truncate: bool
    ) -> None:
        self._output, width = _choose_output(network, files)  # It may have been replaced.
        self._texts, self._pooling, self.count = texts, files.pooling, len(texts)
        self.feeds = Feeds(network, files, truncate)
        self.vectors = np.zeros((len(texts), width), np.float32)

    def inputs(self, index: int) -> tuple[Mapping[str, Array], int] | None:
        return self.feeds.of(f"text {index}", self._pooling.prompt + self._texts[index])

    def take(self, index: int, outputs: Outputs) -> None:
        values = outputs[self._output][0].astype(np.float32, copy=False)
        self.vectors[index] = of_length_one(self._pooling(values) if values.ndim > 1 else values)


def _choose_output(network: Network, files: EmbedderFiles) -> tuple[str, int]:
    """Its name, and the width of a text's vector. A model's own pooling goes before ours."""
    pooling, shapes = files.pooling, {each.name: each.shape or () for each in network.outputs}
    names = [*_BY_TOKEN, *[name for name in shapes if len(shapes[name]) == 3]]
    if not pooling.is_chosen:
        names = [_POOLED, *names, *[name for name in shapes if len(shapes[name]) == 2]]
    name = next((each for each in names if each in shapes and each != "logits"), None)
    if name is None:
        advice = ". One that gives logits may be for a Reranker" * ("logits" in shapes)
        raise not_an_encoder(network, f"it has no output with a vector for each token{advice}")
    sizes = *shapes[name][-1:], files.config.get("hidden_size")
    if (width := next((each for each in sizes if type(each) is int), None)) is None:
        raise not_an_encoder(network, f"neither it nor config.json tells the width of {name!r}")
    if name == _POOLED or len(shapes[name]) == 2:
        return name, width
    if pooling.unknown:
        raise ModelError(
            f"{files.folder.label('modules.json')} has {pooling.unknown[0]}: export the model "
            "with optimum's --library-name sentence_transformers, which builds that in"
        )
    return name, pooling.width(width)
