"""The engines that Manylane is compared with, each held to the same threads and precision."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

Feed = Mapping[str, np.ndarray]
Engine = Callable[[Feed], list[Any]]


def onnxruntime(file: Path, threads: int) -> Engine:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = ort.InferenceSession(file, options)
    return lambda feed: session.run(None, feed)


def litert(file: Path, threads: int) -> Engine:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(file), num_threads=threads)
    interpreter.allocate_tensors()
    inputs = {each["name"]: each["index"] for each in interpreter.get_input_details()}
    outputs = [each["index"] for each in interpreter.get_output_details()]

    def run(feed: Feed) -> list[Any]:
        for name, value in feed.items():
            interpreter.set_tensor(inputs[name], value)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return run


def compile_openvino(file: Path, threads: int, precision: str = "float32", **settings: Any) -> Any:
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # no usage reports
    import openvino as ov

    # Left to itself, OpenVINO drops to bfloat16 wherever the CPU has it.
    hint = {"float32": "f32", "bfloat16": "bf16"}[precision]
    settings |= {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": hint}
    return ov.Core().compile_model(str(file), "CPU", settings)


def openvino(file: Path, threads: int, precision: str = "float32") -> Engine:
    request = compile_openvino(file, threads, precision).create_infer_request()
    return lambda feed: list(request.infer(feed).to_tuple())


def oracle(file: Path) -> Callable[[Path, int], Engine]:
    """The format's own engine, whose answers count as right."""
    with file.open("rb") as stream:
        return litert if stream.read(8)[4:] == b"TFL3" else onnxruntime
