"""Each opset's own meaning, restated in the newest one."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from manylane.errors import UnsupportedError
from manylane.formats.onnx.node import Node
from manylane.formats.onnx.values import declared_tensor
from manylane.graph import Tensor
from manylane.operators.arguments import is_float
from manylane.operators.arithmetic.reductions import REDUCERS

Upgrade: TypeAlias = Callable[[Node], None]

_UPGRADES: dict[str, list[tuple[float, Upgrade]]] = {}


def upgrades(op: str, version: int) -> list[Upgrade]:
    """The steps that a node of this opset needs, in order."""
    return [step for before, step in _UPGRADES.get(op, ()) if version < before]


def upgrade(*ops: str, before: float = math.inf) -> Callable[[Upgrade], Upgrade]:
    def register(step: Upgrade) -> Upgrade:
        for op in ops:
            _UPGRADES.setdefault(op, []).append((before, step))
        return step

    return register


@upgrade("Squeeze", "Unsqueeze", "ReduceSum", before=13)
@upgrade(*REDUCERS.keys() - {"ReduceSum"}, before=18)
def _axes(node: Node) -> None:
    if node.op == "Squeeze" and node.attributes.get("axes") == ():
        del node.attributes["axes"]
    node.move_to_input("axes", 1)


@upgrade("Split", before=13)
def _split(node: Node) -> None:
    node.move_to_input("split", 1)


@upgrade("TopK", before=10)
def _top_k(node: Node) -> None:
    node.inputs.append(node.constant([node.take("k")]))


@upgrade("Slice", before=10)
def _slice(node: Node) -> None:
    for slot, attribute in enumerate(("starts", "ends", "axes"), start=1):
        node.move_to_input(attribute, slot)


@upgrade("Pad", before=11)
def _pad(node: Node) -> None:
    node.move_to_input("pads", 1)
    node.move_to_input("value", 2, node.operand(0).dtype)


@upgrade("Clip", before=11)
def _clip(node: Node) -> None:
    """The bounds had defaults, which made an infinity finite."""
    dtype, largest = node.operand(0).dtype, float(np.finfo(np.float32).max)
    if is_float(dtype):
        node.attributes = {"min": -largest, "max": largest} | node.attributes
    node.move_to_input("min", 1, dtype)
    node.move_to_input("max", 2, dtype)


@upgrade("Scatter")
def _scatter(node: Node) -> None:
    node.op = "ScatterElements"


@upgrade("Gemm")
def _gemm(node: Node) -> None:
    if node.inputs and (a := node.operand(0)).shape is not None and a.rank != 2:
        node.op = "BatchedGemm"


@upgrade("Scan", before=9)
def _scan(node: Node) -> None:
    """Its batch axis is dealt with along with its subgraph."""
    node.attributes["scan_input_directions"] = node.attributes.pop("directions", None)


@upgrade("Dropout")
def _dropout(node: Node) -> None:
    x, training = node.operand(0), node.input(2)
    node.attributes.pop("ratio", None)  # before opset 12 it could not train
    trains = np.False_ if training is None else node.foresight.value(training)
    if len(node.outputs) == 1 and trains is not None and not trains.any():
        node.become("Identity", x)


@upgrade("Optional")
def _optional(node: Node) -> None:
    if "type" in node.attributes:
        element = declared_tensor(node.name, node.take("type"))
        node.attributes = {"dtype": element.dtype, "holds_sequence": element.kind == "sequence"}


@upgrade("Softmax", "LogSoftmax", "Hardmax", before=13)
def _softmax(node: Node) -> None:
    """These worked on all the axes from `axis` on, as one."""
    x, axis = node.operand(0), node.attributes.setdefault("axis", 1)
    if axis == -1 or (x.shape is not None and all(dim == 1 for dim in x.shape[axis:][1:])):
        return
    rows = node.add(node.op, node.add("Flatten", x, axis=axis), axis=-1)
    node.become("Reshape", rows, _shape_of(node, x), allowzero=1)


@upgrade("BatchNormalization", before=14)
def _batch_normalization(node: Node) -> None:
    if len(node.outputs) > 1:
        raise UnsupportedError("the training outputs of BatchNormalization before opset 14")
    x, scale, bias, mean, variance = map(node.operand, range(5))
    if not node.attributes.pop("spatial", 1) and len(scale.shape or ()) > 1:
        epsilon = node.constant(node.attributes.get("epsilon", 1e-5), x.dtype)
        factor = node.add("Div", scale, node.add("Sqrt", node.add("Add", variance, epsilon)))
        node.become("Add", node.add("Mul", node.add("Sub", x, mean), factor), bias)


@upgrade("GroupNormalization", before=21)
def _group_normalization(node: Node) -> None:
    """Scale and bias had one value per group, and now have one per channel."""
    x, groups = node.operand(0), node.constant([node.attribute("num_groups")])
    group_size = node.add("Div", node.add("Shape", x, start=1, end=2), groups)
    table = node.add("Concat", groups, group_size, axis=0)
    for slot in (1, 2):
        column = node.add("Reshape", node.operand(slot), [-1, 1])
        spread = node.add("Expand", column, table)
        node.inputs[slot] = node.add("Reshape", spread, [-1])


@upgrade("Upsample")
@upgrade("Resize", before=11)
def _upsample(node: Node) -> None:
    node.move_to_input("scales", 1, np.float32)
    x, scales, mode = node.operand(0), node.operand(1), node.attributes.get("mode", "nearest")
    settings = {"coordinate_transformation_mode": "asymmetric", "mode": mode.removeprefix("bi")}
    factors = node.foresight.value(scales)
    may_shrink = node.op == "Resize" and (factors is None or (factors < 1).any())
    if mode == "nearest" and may_shrink:
        # Positions were rounded up on axes that shrink, and down on axes that grow.
        shrinking, scales = node.add("Min", scales, 1.0), node.add("Max", scales, 1.0)
        x = node.add("Resize", x, None, shrinking, nearest_mode="ceil", **settings)
    node.become("Resize", x, None, scales, nearest_mode="floor", **settings)


@upgrade("Resize")
def _resize(node: Node) -> None:
    """Opset 11 wrote an empty tensor for an input that is left out, and exporters still do."""
    node.inputs[1:] = [None if not x or x.shape == (0,) else x for x in node.inputs[1:]]


@upgrade("RoiAlign", before=16)
def _roi_align(node: Node) -> None:
    node.attributes["coordinate_transformation_mode"] = "output_half_pixel"


@upgrade("GridSample", before=20)
def _grid_sample(node: Node) -> None:
    node.attributes["mode"] = node.attributes.get("mode", "bilinear").removeprefix("bi")


@upgrade("DFT", before=20)
def _dft(node: Node) -> None:
    node.attributes.setdefault("axis", 1)
    node.move_to_input("axis", 2)


@upgrade("HammingWindow", before=29)
def _hamming_window(node: Node) -> None:
    node.attributes.update(alpha=25 / 46, beta=21 / 46)


@upgrade("QuantizeLinear", before=23)
def _quantize(node: Node) -> None:
    """The division was not yet bound to the precision of a 16-bit scale."""
    if (scale := node.operand(1)).dtype.itemsize == 2:
        node.inputs[1] = node.add("Cast", scale, to=np.dtype(np.float32))


@upgrade("ai.onnx.ml.LabelEncoder", before=4)
def _label_encoder(node: Node) -> None:
    """Version 1 went between strings and their positions. In 2, the first of equal keys won."""
    if node.version > 1:
        lists = {key: value for key, value in node.attributes.items() if isinstance(value, tuple)}
        node.attributes |= {key: value[::-1] for key, value in lists.items()}
        return
    classes = node.take("classes_strings")
    named, numbered = ("keys", "values") if node.operand(0).dtype == object else ("values", "keys")
    node.attributes[f"{named}_strings"] = classes
    node.attributes[f"{numbered}_int64s"] = tuple(range(len(classes)))


def _shape_of(node: Node, x: Tensor) -> Tensor:
    fixed = x.shape is not None and all(isinstance(dim, int) for dim in x.shape)
    return node.constant(x.shape) if fixed else node.add("Shape", x)
