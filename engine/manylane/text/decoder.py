"""What a language model's folder says of it, and what its network must be given."""

from __future__ import annotations

from typing import Any

import numpy as np

from manylane.errors import ModelError
from manylane.graph import Array
from manylane.runtime.network import Network
from manylane.text.chat_template import ChatTemplate
from manylane.text.folder import USUAL_MODELS, Folder, FolderSource, WrongKindError
from manylane.text.tokenizer import Tokenizer

_INPUTS = ("input_ids", "attention_mask", "position_ids", "use_cache_branch")
_CACHE_KEYS = {"past_key_names", "past_value_names"}
_MOST_LAYERS = 10_000
_CONTEXT_KEYS = {
    "genai_config.json": ["context_length"],
    "config.json": ["max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "n_ctx"],
    "tokenizer_config.json": ["model_max_length"],
}


class DecoderFiles:
    """All but the network. Making one reads and downloads."""

    def __init__(self, source: FolderSource | Folder, file: FolderSource | None) -> None:
        folder = Folder.of(source)
        self.name, self.tokenizer = folder.name, Tokenizer(folder)
        self.template = ChatTemplate(folder, self.tokenizer)
        genai = _section(folder.settings("genai_config.json"), "model")
        config = folder.settings("config.json")
        configs = {
            "generation_config.json": folder.settings("generation_config.json"),
            "genai_config.json": genai,
            "config.json": _section(config, "text_config") | config,
        }
        if config.get("is_encoder_decoder"):
            raise ModelError(
                f"{folder.label('config.json')} describes an encoder with a decoder, "
                "and Generator runs models that are a decoder alone"
            )
        self.end_ids = _end_ids(folder, configs) | self._end_of_tokenizer()
        self.context = _context(
            folder, configs | {"tokenizer_config.json": self.tokenizer.settings}
        )
        """The most tokens of a prompt and its answer together, if the folder tells."""
        decoder = _section(genai, "decoder")
        self.cache_shapes, named = _cache_shapes(decoder), decoder.get("filename")
        self.model = folder.model(file, [named] if isinstance(named, str) else USUAL_MODELS)

    def _end_of_tokenizer(self) -> frozenset[int]:
        token = self.tokenizer.special.get("eos_token")
        found = self.tokenizer.id_of(token) if token else None
        return frozenset(() if found is None else [found])


class Feeder:
    """Makes the inputs for one generation's runs. It refuses a network that is no decoder."""

    def __init__(self, network: Network, tokenizer: Tokenizer) -> None:
        self._types = {info.name: info.dtype for info in network.inputs}
        logits = next((info for info in network.outputs if info.name == "logits"), None)
        if logits is None:
            raise not_a_decoder(network.name, "it has no output named 'logits'")
        if "input_ids" not in self._types:
            raise not_a_decoder(network.name, "it has no input named 'input_ids'")
        if others := [name for name in self._types if name not in _INPUTS]:
            raise not_a_decoder(network.name, f"it also needs {', '.join(map(repr, others[:4]))}")
        width = logits.shape[-1] if logits.shape else None
        self.vocabulary = width if isinstance(width, int) else tokenizer.size
        self._token, self._room = np.empty((1, 1), self._types["input_ids"]), 0

    def piece(self, ids: Array, start: int) -> dict[str, Array]:
        """For `ids` that follow the `start` tokens of the cache."""
        return self._around(ids[None].astype(self._token.dtype), start, start + len(ids))

    def token(self, token_id: int, start: int) -> dict[str, Array]:
        """Valid until the next call. A run leaves the CPU's caches cold, and then making an array
        takes several times as long as making a view.
        """
        self._token[0, 0] = token_id
        return self._around(self._token, start, start + 1)

    def _around(self, ids: Array, start: int, end: int) -> dict[str, Array]:
        types, inputs = self._types, {"input_ids": ids}
        if end > self._room:
            self._room = 2 * end
            self._ones = np.ones((1, self._room), types.get("attention_mask"))
            self._positions = np.arange(self._room, dtype=types.get("position_ids"))[None]
        if "attention_mask" in types:
            inputs["attention_mask"] = self._ones[:, :end]
        if "position_ids" in types:
            inputs["position_ids"] = self._positions[:, start:end]
        if "use_cache_branch" in types:
            inputs["use_cache_branch"] = np.array([start > 0], types["use_cache_branch"])
        return inputs


def not_a_decoder(name: str, why: str) -> ModelError:
    return WrongKindError(
        f"{name!r} is not a decoder with a key-value cache, as optimum's task "
        f"text-generation-with-past and onnxruntime-genai export one: {why}"
    )


def _section(settings: dict[str, Any], key: str) -> dict[str, Any]:
    return section if isinstance(section := settings.get(key), dict) else {}


def _cache_shapes(decoder: dict[str, Any]) -> dict[str, tuple[int | None, ...]]:
    """onnxruntime-genai leaves a head's size open in the model, and gives it in its own file."""
    size, layers = decoder.get("head_size"), decoder.get("num_hidden_layers")
    patterns = {key: x for key, x in _section(decoder, "inputs").items() if key.startswith("past")}
    # With other kinds of state, nothing tells which of the layers have a cache.
    if not (type(size) is type(layers) is int and patterns.keys() == _CACHE_KEYS):
        return {}
    return {
        str(pattern).replace("%d", str(layer)): (None, None, None, size)
        for layer in range(min(layers, _MOST_LAYERS))
        for pattern in patterns.values()
    }


def _context(folder: Folder, configs: dict[str, dict[str, Any]]) -> int | None:
    for name, keys in _CONTEXT_KEYS.items():
        for key in keys:
            if length := folder.length(name, configs[name], key):
                return length
    return None


def _end_ids(folder: Folder, configs: dict[str, dict[str, Any]]) -> frozenset[int]:
    """Chat models often name the end of a text in one file, and the end of a turn in another."""
    found = set[int]()
    for name, config in configs.items():
        if (value := config.get("eos_token_id")) is not None:
            ids = value if isinstance(value, list) else [value]
            if not all(type(each) is int for each in ids):
                raise ModelError(
                    f"the eos_token_id of {folder.label(name)} must be an id or a list of ids, "
                    f"not {value!r}"
                )
            found.update(ids)
    return frozenset(found)
