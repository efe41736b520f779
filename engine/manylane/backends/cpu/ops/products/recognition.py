"""Recognising a product with constant weights, and all that its kernel can do on the way out."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from manylane.backends.cpu.ops.elementwise.bounds import UNBOUNDED, bounds_of
from manylane.graph import Array, Layer, Links, Tensor, scalar
from manylane.graph.dims import broadcast
from manylane.operators import evaluate

_BYTES = (np.dtype(np.int8), np.dtype(np.uint8))
_SMOOTH = {"HardSwish": "hard_swish", "Sigmoid": "sigmoid", "Swish": "swish", "Tanh": "tanh"}
_SLIDING = ("strides", "dilations", "pads", "auto_pad")
_DEEPEST_INTEGER_SUM = 2**31 // 255**2
_EXACT_IN_FLOAT32 = 2**24


@dataclass
class Linear:
    """y = activation(bounds(scale * ((x - zero) . weights) + bias + residual)).

    For real weights, `scale` is None. Integer weights have had their zero point subtracted, and
    `scale` has one value or one per output channel. An input that is quantized at run time comes
    with `input_scale` and perhaps `input_zero`, as tensors. For a quantized `y`, its scale and
    zero point are folded into `scale`, `bias` and `bounds`. If it `is_gated`, the residual is not
    added, but multiplies all that comes before it. An int32 `y` is the sums as they are.
    """

    anchor: Layer
    x: Tensor
    stored: Tensor
    weights: Array
    y: Tensor
    part: list[Layer]
    bias: Array = field(default_factory=lambda: np.zeros(()))
    scale: Array | None = None
    zero: int = 0
    input_scale: Tensor | None = None
    input_zero: Tensor | None = None
    residual: Tensor | None = None
    is_gated: bool = False
    bounds: tuple[float, float] = UNBOUNDED
    activation: str = "none"
    slope: Array = field(default_factory=lambda: np.zeros(()))

    @property
    def is_convolution(self) -> bool:
        return self.anchor.op.startswith("Conv")

    @property
    def channels(self) -> int:
        if self.anchor.op == "ConvTranspose":
            return self.weights.shape[1] * self.anchor.attributes["group"]
        return self.weights.shape[0 if self.is_convolution else -1]

    @property
    def is_matrix(self) -> bool:
        """Whether each row or pixel of `y` is made from the same one of `x`, and no other."""
        if not self.is_convolution:
            return True
        attributes = self.anchor.attributes
        sizes = {*self.weights.shape[2:], *(attributes["strides"] or ())}
        return sizes == {1} and not any(attributes["pads"] or ())

    @functools.cached_property
    def is_depthwise(self) -> bool:
        """Whether it is, and float32 lanes can hold its sums. Ask once the weights are centred."""
        shape, groups = self.weights.shape, self.anchor.attributes.get("group", 1)
        if self.anchor.op == "ConvTranspose" or groups <= 1 or shape[:2] != (groups, 1):
            return False
        if self.weights.dtype.kind == "f":
            return True
        reach = np.abs(self.weights.reshape(groups, -1), dtype=np.int64).sum(1).max()
        return self.y.dtype != np.int32 and bool(255 * reach < _EXACT_IN_FLOAT32)

    @property
    def across(self) -> tuple[int, int]:
        """The stride and the dilation of a convolution's last axis."""
        strides, dilations = (self.anchor.attributes[x] or (1,) for x in ("strides", "dilations"))
        return strides[-1], dilations[-1]

    @property
    def sliding(self) -> dict[str, Any]:
        return {key: x for key, x in self.anchor.attributes.items() if key in _SLIDING}

    def absorb(self, layer: Layer) -> None:
        self.part.append(layer)
        self.y = layer.output

    def per_channel(self, tensor: Tensor | None) -> Array | None:
        """A constant that varies along the last axis alone, and would not reshape `y`."""
        if tensor is None or tensor.value is None:
            return None
        least_rank = self.weights.ndim if self.is_convolution else len(self.y.shape or (1,))
        fits = tensor.value.shape[-1:] == (self.channels,) == (tensor.value.size,)
        if tensor.value.ndim > least_rank or not (fits or tensor.value.size == 1):
            return None
        return tensor.value.reshape(-1).astype(np.float64)


def find_linear(layer: Layer, links: Links) -> Linear | None:
    if layer.op in ("ConvInteger", "MatMulInteger"):
        if (linear := _dynamically_quantized(layer, links)) is None:
            return _bare_sums(layer)
    elif layer.op in ("Conv", "ConvTranspose", "MatMul") and layer.output.dtype == np.float32:
        linear = _statically_quantized(layer, links) or _real(layer, links)
    else:
        return None
    if linear:
        _absorb_bias(linear, links)
        if linear.scale is None or linear.input_scale or not _absorb_quantizer(linear, links):
            _absorb_residual(linear, links)
            _absorb_activation(linear, links)
    return linear


def _start(layer: Layer, x: Tensor, stored: Tensor) -> Linear | None:
    weights = stored.value
    if weights is None or not weights.size:
        return None
    if layer.op.startswith("Conv"):
        usable = layer.attributes["channels_last"] and 3 <= weights.ndim <= 5
        usable &= layer.attributes["group"] > 0 and len(weights) % layer.attributes["group"] == 0
    else:
        usable = weights.ndim == 2
    return Linear(layer, x, stored, weights, layer.output, [layer]) if usable else None


def _real(layer: Layer, links: Links) -> Linear | None:
    stored = _constant(layer.operand(1), links)
    linear = stored and _start(layer, layer.operand(0), stored)
    if not linear or not _take_own_bias(linear, links):
        return None
    _take_dequantizer(linear, layer.operand(1), links)
    return linear


def _statically_quantized(layer: Layer, links: Links) -> Linear | None:
    inputs, weights = (_dequantizer(layer.operand(slot), links) for slot in (0, 1))
    if not inputs or not weights or layer.op == "ConvTranspose":
        return None
    quantization = _per_tensor(inputs)
    linear = _start(layer, inputs.operand(0), weights.operand(0))
    if not linear or not quantization or not _take_own_bias(linear, links):
        return None
    scales, axis = weights.operand(1).value, 0 if linear.is_convolution else 1
    if scales is None or weights.attributes["block_size"]:
        return None
    if scales.size != 1 and weights.attributes["axis"] % linear.weights.ndim != axis:
        return None
    if not _centre_weights(linear, weights.input(2)):
        return None
    linear.scale, linear.zero = (
        scales.reshape(-1).astype(np.float64) * quantization[0],
        quantization[1],
    )
    _take_dequantizer(linear, layer.operand(0), links)
    _take_dequantizer(linear, layer.operand(1), links)
    return linear


def _dynamically_quantized(layer: Layer, links: Links) -> Linear | None:
    """Integer sums, cast to float and multiplied by the input's scale times the weights'."""
    linear = _start(layer, layer.operand(0), layer.operand(1))
    cast = links.sole_consumer(layer.output, "Cast")
    multiply = cast and links.sole_consumer(cast.output, "Mul")
    if not linear or not cast or not multiply or cast.output.dtype != np.float32:
        return None
    scales = _other(multiply, cast.output)
    if scales is None or not _centre_weights(linear, layer.input(3)):
        return None
    linear.input_scale, linear.input_zero, linear.scale = scales, layer.input(2), np.ones(1)
    if (product := links.producer(scales, "Mul")) and links.sole_consumer(scales):
        for ours, theirs in (product.operands, product.operands[::-1]):
            if (values := linear.per_channel(theirs)) is not None:
                linear.input_scale, linear.scale = ours, values
                linear.part.insert(0, product)
                break
    if not all(
        _is_per_row(each, linear, links) for each in (linear.input_scale, linear.input_zero)
    ):
        return None
    linear.absorb(cast)
    linear.absorb(multiply)
    return linear


def _bare_sums(layer: Layer) -> Linear | None:
    """Integer sums that something else rescales, as when a bias is added to them first."""
    linear, zero = _start(layer, layer.operand(0), layer.operand(1)), layer.input(2)
    if not linear or (zero and zero.shape not in ((), (1,))):
        return None
    # Kernels read a zero point only beside a scale.
    one = Tensor.constant(np.ones((), np.float32))
    linear.input_scale, linear.input_zero, linear.scale = one, zero, np.ones(1)
    return linear if _centre_weights(linear, layer.input(3)) else None


def _is_per_row(tensor: Tensor | None, linear: Linear, links: Links) -> bool:
    """Whether there is one value, or one for each row or image of the input."""
    if tensor is None or tensor.shape in ((), (1,)):
        return True
    quantizer = links.producer(tensor, "tflite.QuantizeRows")
    axis = 1 if linear.is_convolution else -1
    return bool(quantizer and quantizer.output is linear.x and quantizer.attributes["axis"] == axis)


def _centre_weights(linear: Linear, zero: Tensor | None) -> bool:
    """Subtracts the weights' zero point, and keeps them in bytes if they still fit."""
    weights = linear.weights
    if weights.dtype not in _BYTES or linear.x.dtype not in _BYTES:
        return False
    if weights.size // linear.channels > _DEEPEST_INTEGER_SUM:
        return False
    zeros = np.zeros(1, weights.dtype) if zero is None else zero.value
    if zeros is None or zeros.size not in (1, linear.channels):
        return False
    if weights.dtype == np.uint8 or zeros.any():
        shape = (-1, *[1] * (weights.ndim - 1)) if linear.is_convolution else (-1,)
        weights = weights.astype(np.int16) - zeros.reshape(shape)
        fits = weights.min() >= -128 and weights.max() <= 127
        linear.weights = weights.astype(np.int8) if fits else weights
    return True


def _dequantizer(tensor: Tensor, links: Links) -> Layer | None:
    """The layer that dequantizes `tensor`, even if another fusion reads it too."""
    return links.producer(tensor, "DequantizeLinear") if tensor.dtype == np.float32 else None


def _take_dequantizer(linear: Linear, tensor: Tensor, links: Links) -> None:
    layer = _dequantizer(tensor, links)
    if layer and links.sole_consumer(tensor) and layer not in linear.part:
        linear.part.insert(0, layer)


def _constant(tensor: Tensor, links: Links) -> Tensor | None:
    """The tensor as a constant, dequantized now if need be."""
    layer = _dequantizer(tensor, links)
    if layer and all(each.value is not None for each in layer.operands):
        values = [each and each.value for each in layer.inputs]
        return Tensor.constant(evaluate(layer.op, values, layer.attributes)[0], tensor.name)
    return tensor if tensor.value is not None else None


def _per_tensor(quantizer: Layer) -> tuple[float, int] | None:
    scale, zero = scalar(quantizer.input(1)), scalar(quantizer.input(2), 0)
    if scale is None or zero is None or not 0 < scale < math.inf:
        return None
    return scale, int(zero)


def _other(layer: Layer, tensor: Tensor) -> Tensor | None:
    others = [each for each in layer.operands if each is not tensor]
    return others[0] if len(others) == 1 else None


def _take_own_bias(linear: Linear, links: Links) -> bool:
    if (tensor := linear.anchor.input(2)) is None:
        return True
    bias = _constant(tensor, links)
    if bias is None or bias.shape != (linear.channels,):
        return False
    linear.bias = bias.array.astype(np.float64)
    _take_dequantizer(linear, tensor, links)
    return True


def _absorb_bias(linear: Linear, links: Links) -> None:
    add = links.sole_consumer(linear.y, "Add")
    tensor = add and _other(add, linear.y)
    if add and tensor and (bias := linear.per_channel(_constant(tensor, links))) is not None:
        linear.bias = linear.bias + bias
        _take_dequantizer(linear, tensor, links)
        linear.absorb(add)


def _absorb_residual(linear: Linear, links: Links) -> None:
    join = links.sole_consumer(linear.y, *(["Add"] if linear.is_convolution else ["Add", "Mul"]))
    other = join and _other(join, linear.y)
    if not join or not other or linear.is_depthwise or linear.anchor.op == "ConvTranspose":
        return
    ours, theirs = linear.y.shape, other.shape
    if ours is None or theirs is None or len(ours) != len(theirs):
        return
    stretched = any(size == 1 != own for own, size in zip(ours, theirs, strict=True))
    if not stretched and broadcast(ours, theirs) == ours:
        linear.residual, linear.is_gated = other, join.op == "Mul"
        linear.absorb(join)


def smooth_activation(layer: Layer) -> str | None:
    """Which of the `ACTIVATIONS` without slopes it is."""
    if layer.op == "Gelu":
        return "gelu_tanh" if layer.attributes["approximate"] == "tanh" else "gelu"
    return _SMOOTH.get(layer.op) if layer.attributes.get("alpha", 1) == 1 else None


def _absorb_activation(linear: Linear, links: Links) -> None:
    layer = links.sole_consumer(linear.y)
    if layer is None or layer.inputs[0] is not linear.y:
        return
    if bounds := bounds_of(layer):
        linear.bounds = bounds
    elif function := smooth_activation(layer):
        linear.activation = function
    elif layer.op == "LeakyRelu":
        linear.activation, linear.slope = "leaky", np.array(layer.attributes["alpha"])
    elif layer.op == "PRelu" and (slope := linear.per_channel(layer.operand(1))) is not None:
        linear.activation, linear.slope = "leaky", slope
    else:
        return
    linear.absorb(layer)


def _absorb_quantizer(linear: Linear, links: Links) -> bool:
    clip = links.sole_consumer(linear.y)
    bounds = bounds_of(clip) if clip else None
    last = clip.output if clip and bounds else linear.y
    quantizer = links.sole_consumer(last, "QuantizeLinear")
    if not quantizer or quantizer.inputs[0] is not last or quantizer.output.dtype not in _BYTES:
        return False
    if not (quantization := _per_tensor(quantizer)) or linear.scale is None:
        return False
    (scale, zero), limits = quantization, np.iinfo(quantizer.output.dtype)
    low, high = np.clip(
        np.rint(np.divide(bounds or linear.bounds, scale)) + zero, limits.min, limits.max
    )
    linear.scale, linear.bias = linear.scale / scale, linear.bias / scale + zero
    linear.bounds = float(low), float(high)
    if clip and bounds:
        linear.absorb(clip)
    linear.absorb(quantizer)
    return True
