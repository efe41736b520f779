"""A model's metadata, configuration and statistics, in the forms that Triton gives them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from manylane import Network, TensorInfo
from manylane.serving import tensors
from manylane.serving.repository import Model
from manylane.serving.tally import Durations, ModelTally

_UNTIMED = ("compute_input", "compute_output", "cache_hit", "cache_miss")


def metadata(model: Model, version: str, network: Network) -> dict[str, Any]:
    return {
        "name": model.name,
        "versions": list(model.sources),
        "platform": _platform(model, version),
        "inputs": list(map(tensors.describe, network.inputs)),
        "outputs": list(map(tensors.describe, network.outputs)),
    }


def config(model: Model, version: str, network: Network, idle_seconds: float) -> dict[str, Any]:
    """To Triton's clients, a `max_batch_size` of zero says that shapes are given whole."""
    sequences = {"max_sequence_idle_microseconds": round(idle_seconds * 1e6)}
    return {
        "name": model.name,
        "platform": _platform(model, version),
        "backend": "manylane",
        "max_batch_size": 0,
        "input": list(map(_port, network.inputs)),
        "output": list(map(_port, network.outputs)),
        **({"sequence_batching": sequences} if network.properties.state else {}),
    }


def statistics(
    wanted: Sequence[tuple[str, ...]], tallies: Mapping[tuple[str, str, str], ModelTally]
) -> list[dict[str, Any]]:
    """For each name and version, added up over the tenants."""
    by_model = defaultdict[tuple[str, ...], list[ModelTally]](list)
    for (_, *model), tally in tallies.items():
        by_model[*model].append(tally)
    return [_statistics(name, version, by_model[name, version]) for name, version in wanted]


def _statistics(name: str, version: str, tallies: Sequence[ModelTally]) -> dict[str, Any]:
    successes = _total([each.request for each in tallies])
    return {
        "name": name,
        "version": version,
        "last_inference": round(1e3 * max((each.last_time for each in tallies), default=0)),
        "inference_count": successes["count"],
        "execution_count": successes["count"],
        "inference_stats": {
            "success": successes,
            "fail": _total([each.failure for each in tallies]),
            "queue": _total([each.queue for each in tallies]),
            "compute_infer": _total([each.run for each in tallies]),
            **dict.fromkeys(_UNTIMED, _total([])),
        },
        "batch_stats": [],
    }


def _total(parts: Sequence[Durations]) -> dict[str, int]:
    return {"count": sum(x.count for x in parts), "ns": round(1e9 * sum(x.seconds for x in parts))}


def _platform(model: Model, version: str) -> str:
    is_tflite = model.sources[version].file.suffix.lower() == ".tflite"
    return "tensorflow_lite" if is_tflite else "onnx_onnxv1"


def _port(info: TensorInfo) -> dict[str, Any]:
    name, datatype, shape = tensors.describe(info).values()
    known = datatype if datatype in tensors.DTYPES else "INVALID"
    return {"name": name, "data_type": f"TYPE_{known.replace('BYTES', 'STRING')}", "dims": shape}
