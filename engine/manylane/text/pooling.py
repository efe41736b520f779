"""From the vectors of a text's tokens to its own, as sentence-transformers' files describe it."""

from __future__ import annotations

import posixpath
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy

from manylane.errors import ModelError, UsageError
from manylane.graph import Array
from manylane.text.folder import Folder, Settings
from manylane.text.tokenizer import Tokenizer

MODES: dict[str, Callable[[Array, int], Array]] = {
    "cls": lambda x, _: x[0],
    "max": lambda x, _: x.max(0),
    "mean": lambda x, _: x.mean(0),
    "mean_sqrt_len_tokens": lambda x, _: x.sum(0) / len(x) ** 0.5,
    "weightedmean": lambda x, skip: np.average(x, 0, np.arange(len(x)) + skip + 1),
    "lasttoken": lambda x, _: x[-1],
}
"""Of the tokens after so many that are skipped. Several are joined in this order."""
_FLAGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens")
_OTHER_NAMES = {"first": "cls", "last": "lasttoken"}
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "Identity": lambda x: x,
    "ReLU": lambda x: np.maximum(x, 0),
    "Tanh": np.tanh,
}
_PROMPTS = "config_sentence_transformers.json"


@dataclass(frozen=True)
class _Dense:
    weights: Array
    bias: Any
    activation: Callable[[Array], Array]

    def __call__(self, x: Array) -> Array:
        return self.activation(np.einsum("ij,j", self.weights, x) + self.bias)


class Pooling:
    """`chosen` takes the place of the folder's modes."""

    def __init__(self, folder: Folder, tokenizer: Tokenizer, chosen: str | None) -> None:
        self.is_chosen, self._folder = chosen is not None, folder
        self._steps: list[Callable[[Array], Array]] = []
        self.unknown: list[str] = []
        """What the folder asks for that only a model which has it built in can do."""
        path = "1_Pooling"
        for module in folder.parsed("modules.json", list):
            kind, own_path = _module(folder, module)
            if kind == "Pooling":
                path = own_path
            elif kind == "Dense":
                self._add_dense(own_path)
            elif kind == "Normalize":
                self._steps.append(of_length_one)
            elif kind not in ("Transformer", "Dropout"):
                self.unknown.append(f"a module of the kind {kind!r}")
        config = folder.settings(name := posixpath.join(path, "config.json"))
        self._modes = [chosen] if chosen else _modes(config, folder.label(name))
        self.prompt = _default_prompt(folder)
        """What goes before every text."""
        self._skip = 0
        if self.prompt and not config.get("include_prompt", True):
            ids = tokenizer.encode(self.prompt).ids
            self._skip = len(ids) - any(last in tokenizer.textless.values() for last in ids[-1:])

    def __call__(self, tokens: Array) -> Array:
        skip = min(self._skip, len(tokens) - 1)
        vector = np.concatenate([MODES[mode](tokens[skip:], skip) for mode in self._modes])
        for step in self._steps:
            vector = step(vector)
        return vector

    def width(self, token_width: int) -> int:
        width = token_width * len(self._modes)
        for step in self._steps:
            if isinstance(step, _Dense):
                if step.weights.shape[1] != width:
                    raise ModelError(
                        f"a Dense module of {self._folder.name!r} takes "
                        f"{step.weights.shape[1]} values, and is given {width}"
                    )
                width = len(step.weights)
        return width

    def _add_dense(self, path: str) -> None:
        config = self._folder.settings(f"{path}/config.json")
        activation = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
        data = self._folder.data(name := f"{path}/model.safetensors")
        if data is None or activation not in _ACTIVATIONS or config.get("use_residual"):
            self.unknown.append(f"{path}, which is not a plain layer in a model.safetensors")
            return
        try:
            arrays = safetensors.numpy.load(data)
            weights, bias = arrays["linear.weight"], arrays.get("linear.bias", 0)
            np.broadcast_to(bias, weights[:, 0].shape)
        except (safetensors.SafetensorError, LookupError, ValueError) as error:
            raise ModelError(f"{self._folder.label(name)} cannot be read: {error!r}") from None
        self._steps.append(_Dense(weights.astype(np.float32), bias, _ACTIVATIONS[activation]))


def check_mode(given: object) -> str | None:
    mode = _OTHER_NAMES.get(given, given) if isinstance(given, str) else None
    if given is not None and mode not in MODES:
        raise UsageError(f"pooling must be one of {', '.join(MODES)}, not {given!r}")
    return mode


def of_length_one(vector: Array) -> Array:
    return vector / max(np.sqrt(np.square(vector).sum()), 1e-12)


def _module(folder: Folder, module: object) -> tuple[str, str]:
    match module:
        case {"type": str(kind), "path": str(path)} if ".." not in path and path[:1] != "/":
            return kind.rpartition(".")[2], path
    raise ModelError(
        f"each module of {folder.label('modules.json')} needs a type, and a path within the folder"
    )


def _modes(config: Settings, label: str) -> list[str]:
    flags = zip(MODES, (*_FLAGS, "lasttoken"), strict=True)
    named = config.get("pooling_mode") or [m for m, f in flags if config.get(f"pooling_mode_{f}")]
    modes = named if isinstance(named, list) else [named]
    if not all(isinstance(mode, str) and mode in MODES for mode in modes):
        raise ModelError(
            f"the pooling_mode of {label} must be of {', '.join(MODES)}, not {named!r}"
        )
    return modes or ["mean"]


def _default_prompt(folder: Folder) -> str:
    match folder.settings(_PROMPTS):
        case {"default_prompt_name": str(name), "prompts": dict(prompts)}:
            if not isinstance(prompt := prompts.get(name), str):
                raise ModelError(f"{folder.label(_PROMPTS)} lacks its default prompt, {name!r}")
            return prompt
    return ""
