"""Encoders: what their folders say of texts, and the inputs that a text becomes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from manylane.errors import InputError, ModelError, UsageError
from manylane.graph import Array
from manylane.limits import MAX_TEXT_CHARACTERS
from manylane.runtime.network import Network
from manylane.text.folder import Folder, FolderSource, WrongKindError
from manylane.text.tokenizer import Tokenizer

_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_OWN_SETTINGS = "sentence_bert_config.json"


class TextTooLongError(InputError):
    """A text is past the model's length, and was not to be truncated."""


class EncoderFiles:
    """Reading them may download, so it belongs on a thread."""

    def __init__(self, source: FolderSource | Folder, file: FolderSource | None) -> None:
        self.folder = folder = Folder.of(source)
        self.name, self.tokenizer = folder.name, Tokenizer(folder)
        own, self.config = folder.settings(_OWN_SETTINGS), folder.settings("config.json")
        lengths = (
            folder.length("tokenizer_config.json", self.tokenizer.settings, "model_max_length"),
            self._positions(),
        )
        self.length = folder.length(_OWN_SETTINGS, own, "max_seq_length") or min(
            filter(None, lengths), default=None
        )
        """The most tokens of a text, if the folder tells."""
        self.lowers = bool(own.get("do_lower_case"))
        self.model = folder.model(file)

    def _positions(self) -> int | None:
        """RoBERTa and its kin number their positions from just after the id of padding."""
        count = self.folder.length("config.json", self.config, "max_position_embeddings")
        kind = str(self.config.get("model_type"))
        return count and count - 2 * (kind.endswith("roberta") or kind in ("camembert", "mpnet"))


class Feeds:
    """The inputs for each of one call's texts. It counts their `tokens`."""

    def __init__(self, network: Network, files: EncoderFiles, truncate: bool) -> None:
        if not isinstance(truncate, bool):
            raise UsageError(f"truncate must be True or False, not {truncate!r}")
        self._types = {info.name: info.dtype for info in network.inputs}
        self._files, self._truncate, self.tokens = files, truncate, 0

    def of(self, label: str, *texts: str) -> tuple[dict[str, Array], int] | None:
        """For a text or a pair. None if it has no tokens at all."""
        try:
            encoding = self._encode(texts)
        except InputError as error:
            raise type(error)(f"{label}: {error}") from None
        self.tokens += (count := len(encoding))
        rows = encoding.ids, [1] * count, encoding.type_ids, range(count)
        inputs = {
            name: np.array([row], self._types[name])
            for name, row in zip(_INPUTS, rows, strict=True)
            if name in self._types
        }
        return (inputs, count) if count else None

    def _encode(self, texts: Sequence[str]) -> Any:
        files, most = self._files, MAX_TEXT_CHARACTERS
        if not self._truncate and (longest := max(map(len, texts))) > most:
            raise TextTooLongError(f"it has {longest:,} characters, and the limit is {most:,}")
        texts = [x[-most:] if files.tokenizer.cuts_the_start else x[:most] for x in texts]
        texts = [x.lower() for x in texts] if files.lowers else texts
        encoding = files.tokenizer.encode(*texts, most=files.length if self._truncate else None)
        if files.length and len(encoding) > files.length:
            raise TextTooLongError(
                f"it has {len(encoding):,} tokens, and the model's length is {files.length:,}"
            )
        return encoding


def check_inputs(network: Network) -> None:
    """Refuses a network that cannot take one text, of any length."""
    shapes = {info.name: info.shape for info in network.inputs}
    if network.properties.state:
        raise UsageError("an encoder takes no state: each text is a run of its own")
    if "input_ids" not in shapes:
        raise not_an_encoder(network, "it has no input named 'input_ids'")
    if others := [name for name in shapes if name not in _INPUTS]:
        raise not_an_encoder(network, f"it also needs {', '.join(map(repr, others[:4]))}")
    match shapes["input_ids"]:
        case (int(batch), _) if batch != 1:
            raise not_an_encoder(network, f"it takes exactly {batch} texts at a time")
        case (_, int(length)):
            raise not_an_encoder(network, f"it takes exactly {length} tokens, and not any number")


def not_an_encoder(network: Network, why: str) -> ModelError:
    return WrongKindError(
        f"{network.name!r} is not an encoder of text, as optimum exports one: {why}"
    )


def listed_texts(what: str, given: Iterable[str]) -> list[str]:
    """A copy, which the caller cannot change meanwhile."""
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise InputError(f"the {what}s must be a list of strings, not {type(given).__name__}")
    texts = list(given)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise InputError(f"{what} {index} must be a string, not {type(text).__name__}")
    return texts
