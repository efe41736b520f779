"""Loading one version of a model for one tenant: as a network, or as a model of text."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from manylane import Network, Runtime
from manylane.errors import ModelError, UsageError
from manylane.runtime.options import read_properties
from manylane.serving.access import matches
from manylane.serving.folder import Source
from manylane.sources.files import File, is_within
from manylane.text import Embedder, Generator, Reranker
from manylane.text.decoder import DecoderFiles
from manylane.text.embedder import EmbedderFiles
from manylane.text.encoder import EncoderFiles
from manylane.text.folder import Folder, WrongKindError
from manylane.text.pooling import check_mode

Loaded: TypeAlias = Network | Embedder | Reranker | Generator
Kind: TypeAlias = type[Loaded]
Options: TypeAlias = Mapping[str, Any]

_OF_TEXT = ("file", "pooling")
_OURS = ("name", "tenant")


class Loader:
    """`options` are keywords for every load, and `by_model` more for the names that match."""

    def __init__(
        self, runtime: Runtime, folder: Path, options: Options, by_model: Mapping[str, Options]
    ) -> None:
        self._runtime, self._folder, self._options = runtime, folder, [("*", options)]
        for pattern, own in by_model.items():
            try:
                _check({**options, **own}, own)
            except UsageError as error:
                raise UsageError(f"the options of model {pattern!r}: {error}") from None
            self._options.append((pattern, own))

    async def load(
        self, name: str, source: Source, tenant: str, kind: Kind, others: Sequence[Loaded]
    ) -> Loaded:
        """`others` are loads of the same version. What they have read is not read again."""
        options: Any = {
            key: x
            for pattern, own in self._options
            if matches(name, pattern)
            for key, x in own.items()
        }
        file, pooling = (options.pop(key, None) for key in _OF_TEXT)
        options |= {"name": name, "tenant": tenant}
        alike = [x for x in others if isinstance(x, Generator) == (kind is Generator)]
        twin = network_of(alike[0])._twin() if alike else None
        path = source.text / file if source.text and file else source.file
        if not is_within(self._folder, path):
            raise ModelError(f"{path.name!r} leads out of the folder")
        if issubclass(kind, Network):
            return await self._runtime.load(twin or path, **options)
        if (text := source.text) is None:
            raise WrongKindError(f"{name!r} is not a model of text: it has no tokenizer.json")
        known = next((x._files for x in others if isinstance(x, kind)), None)

        def read() -> Any:
            folder, model = _Within(text, self._folder), path.relative_to(text)
            files: Any = copy.copy(known) or (
                EmbedderFiles(folder, model, check_mode(pooling))
                if kind is Embedder
                else (DecoderFiles if kind is Generator else EncoderFiles)(folder, model)
            )
            files.model = twin or path
            return files

        return await kind._load(self._runtime, read, options)

    def likely_kind(self, source: Source) -> Kind:
        """By the files beside it. It reads, so it belongs on a thread."""
        if source.text is None:
            return Network
        folder = _Within(source.text, self._folder)
        names = str(folder.settings("config.json").get("architectures"))
        if "ForSequenceClassification" in names:
            return Reranker
        generates = "ForCausalLM" in names or "LMHeadModel" in names
        if generates or folder.settings("genai_config.json"):
            return Embedder if folder.parsed("modules.json", list) else Generator
        return Embedder


def network_of(loaded: Loaded) -> Network:
    return loaded if isinstance(loaded, Network) else loaded.network


class _Within(Folder):
    """It follows no link out of the folder that is served."""

    def __init__(self, source: Path, served: Path) -> None:
        super().__init__(source)
        self._served = served

    def _find(self, name: str) -> File | None:
        if isinstance(file := super()._find(name), Path) and not is_within(self._served, file):
            raise ModelError(f"{self.label(name)} is a link that leads out of the folder")
        return file


def _check(options: Options, own: Options) -> None:
    if taken := [key for key in _OURS if key in own]:
        raise UsageError(f"the server chooses a load's {taken[0]}")
    if not isinstance(options.get("file", ""), str):
        raise UsageError(f"file must be the name of a file, not {options['file']!r}")
    check_mode(options.get("pooling"))
    if not read_properties({k: x for k, x in options.items() if k not in _OF_TEXT}).async_enabled:
        raise UsageError("a server needs async_enabled=True")
