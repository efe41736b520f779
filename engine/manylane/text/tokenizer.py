"""A folder's tokenizer. The `tokenizers` library stops here."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tokenizers

from manylane.errors import InputError
from manylane.runtime.pages import trim_heap
from manylane.text.folder import Folder

_FILE = "tokenizer.json"
_SCRATCH_PER_CHARACTER = 8
"""About how many bytes parsing the file takes, and frees again."""


class Tokenizer:
    """Any thread may use it. It never pads, whatever its file says."""

    def __init__(self, folder: Folder) -> None:
        if (text := folder.text(_FILE)) is None:
            raise folder.lacks(_FILE)
        try:
            self._compiled = tokenizers.Tokenizer.from_str(text).compile()
        except ValueError as error:
            raise folder.unreadable(_FILE, text, error) from None
        trim_heap(_SCRATCH_PER_CHARACTER * len(text))
        self.settings = folder.settings("tokenizer_config.json")
        self.cuts_the_start = self.settings.get("truncation_side") == "left"
        self.size = self._compiled.get_vocab_size()
        named = folder.settings("special_tokens_map.json") | {
            role: token for role, token in self.settings.items() if token is not None
        }
        spellings = {
            role: token.get("content") if isinstance(token, dict) else token
            for role, token in named.items()
            if role.endswith("_token")
        }
        self.special = {role: text for role, text in spellings.items() if isinstance(text, str)}
        """The spellings of `bos_token`, `eos_token` and the like."""
        added = self._compiled.added_tokens
        self.textless = {token.content: at for at, token in added.items() if token.special}
        """The ids of the tokens that `decode` leaves out, by their spellings."""

    def encode(
        self, *texts: str, add_special_tokens: bool = True, most: int | None = None
    ) -> tokenizers.Encoding:
        """A text or a pair. Past `most` tokens, the longer of a pair is cut first."""
        side: Any = "left" if self.cuts_the_start else "right"
        try:
            for text in texts:
                text.encode()
            return self._compiled.encode(
                texts if len(texts) > 1 else texts[0],
                add_special_tokens=add_special_tokens,
                padding=None,
                truncation=tokenizers.Truncation(most, direction=side) if most else None,
            )
        except ValueError as error:
            raise InputError(f"the text cannot be tokenized: {error}") from None

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens have no text. Bytes that make no character become U+FFFD."""
        return self._compiled.decode(ids, skip_special_tokens=True)

    def id_of(self, token: str) -> int | None:
        return self._compiled.token_to_id(token)
