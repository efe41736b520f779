"""Custom operators: LiteRT's detection post-processing, and MediaPipe's."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from manylane.errors import ModelError, UnsupportedError
from manylane.formats.tflite.emitter import Emitter, translates
from manylane.formats.tflite.spatial import SAME, auto_pad, transpose_conv
from manylane.graph import Tensor
from manylane.operators import OPERATORS

_MAX_OPTIONS = 64
"""More than any operator has, so that a longer map is refused for an option it does not know."""


@translates("CUSTOM:TFLite_Detection_PostProcess")
def detection_postprocess(
    emit: Emitter, boxes: Tensor, scores: Tensor, anchors: Tensor
) -> list[Tensor]:
    op, inputs = "tflite.DetectionPostProcess", (boxes, scores, anchors)
    return emit.several(op, 4, *map(emit.real, inputs), **_attributes(emit, op))


@translates("CUSTOM:Convolution2DTransposeBias")
def transpose_conv_bias(emit: Emitter, x: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    padding, stride_w, stride_h = _c_struct(emit, 3)
    size = emit("Mul", emit.dims(x, 1, 3), [stride_h, stride_w])
    if padding != SAME:
        size = emit("Add", size, emit("Sub", emit.dims(weights, 1, 3), [stride_h, stride_w]))
    shape = emit.vector(emit.dim(x, 0), size, emit.dim(weights, 0))
    options = {"padding": padding, "stride_h": stride_h, "stride_w": stride_w}
    return transpose_conv(emit, shape, weights, x, bias, **options)


@translates("CUSTOM:MaxPoolingWithArgmax2D")
def max_pool_with_argmax(emit: Emitter, x: Tensor) -> list[Tensor]:
    padding, stride_w, stride_h, width, height, activation = _c_struct(emit, 6)
    window = {"kernel_shape": (height, width), "strides": (stride_h, stride_w)}
    y, places = emit.several("tflite.MaxPoolWithArgmax", 2, x, auto_pad=auto_pad(padding), **window)
    return [emit.activate(y, activation), places]


@translates("CUSTOM:MaxUnpooling2D")
def max_unpool(emit: Emitter, x: Tensor, places: Tensor) -> Tensor:
    _, stride_w, stride_h, width, height = _c_struct(emit, 5)
    if (stride_h, stride_w) != (height, width):
        raise UnsupportedError("strides that differ from the window")
    return emit("tflite.MaxUnpool", x, places, kernel_shape=(height, width))


@translates("CUSTOM:Landmarks2TransformMatrix")
def landmarks_to_matrix(emit: Emitter, landmarks: Tensor) -> Tensor:
    _require_second_version(emit)
    op = "tflite.LandmarksToTransformMatrix"
    return emit(op, landmarks, **_attributes(emit, op))


@translates("CUSTOM:TransformTensorBilinear")
def transform_tensor(emit: Emitter, x: Tensor, matrix: Tensor) -> Tensor:
    _require_second_version(emit)
    op = "tflite.TransformTensorBilinear"
    return emit(op, x, matrix, **_attributes(emit, op))


@translates("CUSTOM:TransformLandmarks")
def transform_landmarks(emit: Emitter, landmarks: Tensor, matrix: Tensor) -> Tensor:
    """Moves x and y by the top two rows of a 4 by 4 matrix. A third coordinate stays."""
    _require_second_version(emit)
    rows = emit("Slice", matrix, [0], [2], [1])
    linear, shift = (
        emit.transpose(emit("Slice", rows, [start], [stop], [2]), 0, 2, 1)
        for start, stop in ((0, 2), (3, 4))
    )
    moved = emit("Add", emit("MatMul", emit("Slice", landmarks, [0], [2], [2]), linear), shift)
    if emit.extent(landmarks, 2) == 2:
        return moved
    return emit("Concat", moved, emit("Slice", landmarks, [2], [3], [2]), axis=2)


def _require_second_version(emit: Emitter) -> None:
    if emit.operation.version != 2:
        raise UnsupportedError(f"version {emit.operation.version}")


def _c_struct(emit: Emitter, count: int) -> list[int]:
    """Options that are a C structure of ints. The first, the padding, counts from 1."""
    options = emit.operation.custom_options
    if len(options) < 4 * count:
        raise ModelError("its options are cut short")
    padding, *rest = struct.unpack_from(f"<{count}i", options)
    return [SAME + padding - 1, *rest]


def _attributes(emit: Emitter, op: str) -> dict[str, Any]:
    """Options that are a FlexBuffers map, read as the types of the attributes of `op`.

    Keys that start with an underscore are the converter's notes to itself.
    """
    from flatbuffers import flexbuffers

    def read(name: str, value: Any) -> Any:
        if name not in OPERATORS[op].defaults:
            raise UnsupportedError(f"option {name}")
        if (kind := OPERATORS[op].compute.__annotations__[name]) in ("int", "float"):
            return float(np.float32(value.AsFloat)) if kind == "float" else int(value.AsInt)
        vector = value.AsTypedVector if value.IsTypedVector else value.AsVector
        return tuple(vector[i].AsInt for i in range(min(len(vector), len(data))))

    data = bytes(emit.operation.custom_options)
    try:
        options = flexbuffers.GetRoot(data).AsMap
        names = [options.Keys[i].AsKey for i in range(min(len(options), _MAX_OPTIONS))]
        return {name: read(name, options[name]) for name in names if not name.startswith("_")}
    except (
        struct.error,
        AssertionError,
        LookupError,
        OverflowError,
        TypeError,
        ValueError,
    ) as error:
        raise ModelError("its options are damaged") from error
