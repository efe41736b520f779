"""ONNX's standard Backend interface, for its test suite and for tools written against it.

outputs = manylane.onnx_backend.prepare(model).run(inputs)
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from typing import Any

from onnx import ModelProto
from onnx.backend.base import BackendRep, namedtupledict

from manylane import InputError, Network, Runtime, UnsupportedError

__all__ = ["PreparedModel", "prepare", "run_model", "supports_device"]

_runtime = Runtime()
_abandoned: deque[Network] = deque()
"""Unloading blocks, which a finalizer must not, so the next `prepare` does it."""


class PreparedModel(BackendRep):
    def __init__(self, network: Network) -> None:
        self._network = network
        self._abandon = weakref.finalize(self, _abandoned.append, network)
        self._result = namedtupledict("Outputs", [info.name for info in network.outputs])

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """`inputs` is a list in the model's order, a mapping by name, or one array."""
        if isinstance(inputs, Sequence):
            inputs = self._by_name(inputs)
        outputs = self._network.run(inputs, **options)
        return self._result(*(outputs[slot] for slot in range(len(self._network.outputs))))

    def close(self) -> None:
        """Unloads the model now, and not some time after its last use."""
        if self._abandon.detach():
            self._network.unload_blocking()

    def _by_name(self, values: Sequence[Any]) -> Mapping[str, Any]:
        names = [info.name for info in self._network.inputs]
        if len(values) != len(names):
            raise InputError(f"expected {len(names)} inputs, {names}, and got {len(values)}")
        return dict(zip(names, values, strict=True))


def supports_device(device: str) -> bool:
    return device.partition(":")[0] == "CPU"


def prepare(model: ModelProto, device: str = "CPU", **options: Any) -> PreparedModel:
    """`options` are the keywords of `Runtime.load`."""
    if not supports_device(device):
        raise UnsupportedError(f"device {device!r}: Manylane runs on the CPU")
    with suppress(IndexError):
        while True:
            _abandoned.pop().unload_blocking()
    return PreparedModel(_runtime.load_blocking(model, **options))


def run_model(
    model: ModelProto, inputs: Any, device: str = "CPU", **options: Any
) -> tuple[Any, ...]:
    with closing(prepare(model, device, **options)) as prepared:
        return prepared.run(inputs)
