"""A score for each passage, as an answer to one question."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Self, Unpack

import numpy as np

from manylane.errors import InputError
from manylane.graph import Array
from manylane.runtime.network import Network
from manylane.runtime.options import LoadKeywords, Priority
from manylane.runtime.outputs import Outputs
from manylane.runtime.runtime import Runtime
from manylane.text.encoder import EncoderFiles, Feeds, check_inputs, listed_texts, not_an_encoder
from manylane.text.folder import FolderSource
from manylane.text.loading import TextModel


class Reranker(TextModel[EncoderFiles]):
    """A cross-encoder with its tokenizer, from `load`."""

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
        return await cls._load(runtime, partial(EncoderFiles, source, file), keywords)

    @classmethod
    def load_blocking(
        cls,
        runtime: Runtime,
        source: FolderSource,
        *,
        file: FolderSource | None = None,
        **keywords: Unpack[LoadKeywords],
    ) -> Self:
        return cls._load_blocking(runtime, partial(EncoderFiles, source, file), keywords)

    async def score(
        self,
        query: str,
        passages: Iterable[str],
        *,
        truncate: bool = True,
        tenant: str | None = None,
        priority: Priority = Priority.MEDIUM,
        timeout: float | None = None,
    ) -> Array:
        """The model's logits, in the passages' order. With several labels, each has a row."""
        work = self._work(query, passages, truncate)
        await self._network._run_series(work, tenant, priority, timeout)
        return work.scores

    def score_blocking(
        self,
        query: str,
        passages: Iterable[str],
        *,
        truncate: bool = True,
        tenant: str | None = None,
        priority: Priority = Priority.MEDIUM,
        timeout: float | None = None,
    ) -> Array:
        work = self._work(query, passages, truncate)
        self._network._run_series_blocking(work, tenant, priority, timeout)
        return work.scores

    def _work(self, query: str, passages: Iterable[str], truncate: bool) -> Scoring:
        if not isinstance(query, str):
            raise InputError(f"the query must be a string, not {type(query).__name__}")
        texts = listed_texts("passage", passages)
        return Scoring(self._network, self._files, query, texts, truncate)

    def _check(self) -> None:
        check_inputs(self._network)
        _choose_output(self._network)


class Scoring:
    """One call's work."""

    def __init__(
        self, network: Network, files: EncoderFiles, query: str, texts: list[str], truncate: bool
    ) -> None:
        self._output, labels = _choose_output(network)
        self._query, self._texts, self.count = query, texts, len(texts)
        self.feeds = Feeds(network, files, truncate)
        self.scores = np.zeros((len(texts), labels) if labels > 1 else len(texts), np.float32)

    def inputs(self, index: int) -> tuple[Mapping[str, Array], int]:
        label = f"passage {index}, with the query"
        if not (made := self.feeds.of(label, self._query, self._texts[index])):
            raise InputError(f"{label}: it has no tokens")
        return made

    def take(self, index: int, outputs: Outputs) -> None:
        self.scores[index] = outputs[self._output].reshape(self.scores.shape[1:])


def _choose_output(network: Network) -> tuple[str, int]:
    """Its name, and how many labels it has."""
    info = next((each for each in network.outputs if each.name == "logits"), network.outputs[0])
    if len(shape := info.shape or ()) > 2:
        why = f"its output {info.name!r} is not one score for a pair, and may be for an Embedder"
        raise not_an_encoder(network, why)
    return info.name, shape[1] if len(shape) == 2 and isinstance(shape[1], int) else 1
