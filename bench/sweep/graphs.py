"""Small ONNX graphs with seeded weights, written a layer at a time, that count their own work."""

import math

import numpy as np
from onnx import TensorProto, helper, numpy_helper


class Graph:
    """`operations` are multiplications and additions, as the plainest method would do them."""

    def __init__(self, *shape):
        self._random, self._nodes, self._constants = np.random.default_rng(0), [], []
        self.feed, self.operations, self.weight_bytes = {}, 0, 0
        self.x = self.input(*shape)

    def input(self, *shape):
        name = f"x{len(self.feed)}"
        self.feed[name] = self._random.standard_normal(shape, np.float32)
        return name

    def constant(self, value, dtype=None):
        array = np.asarray(value, dtype or (np.float32 if isinstance(value, float) else None))
        self._constants.append(numpy_helper.from_array(array, f"c{len(self._constants)}"))
        self.weight_bytes += array.nbytes
        return self._constants[-1].name

    def weights(self, *shape, fan_in=1):
        return self.constant(self._random.standard_normal(shape, np.float32) / math.sqrt(fan_in))

    def indices(self, below, *shape):
        return self.constant(self._random.integers(0, below, shape))

    def __call__(self, op, *inputs, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self._nodes.append(helper.make_node(op, names, [f"t{len(self._nodes)}"], **attributes))
        return self._nodes[-1].output[0]

    def rounded(self, x, scale=0.03):
        """As a statically quantized model has each activation."""
        grid = self.constant(scale), self.constant(128, np.uint8)
        return self("DequantizeLinear", self("QuantizeLinear", x, *grid), *grid)

    def kernel(self, *shape, fan_in, integers):
        """Integers have seven bits, since without VNNI the peers saturate on eight."""
        if not integers:
            return self.weights(*shape, fan_in=fan_in)
        codes = self.constant(self._random.integers(-63, 64, shape), np.int8)
        return self("DequantizeLinear", codes, 0.03 / math.sqrt(fan_in), np.int8(0))

    def conv(self, x, size, channels, filters, taps, stride=1, groups=1, gap=1, integers=False):
        """`size` is the input's, with a length for each of its spatial axes."""
        taps = taps if isinstance(taps, tuple) else (taps,) * len(size)
        fan_in = channels // groups * math.prod(taps)
        self.operations += 2 * fan_in * filters * math.prod(-(-n // stride) for n in size)
        weights = self.kernel(filters, channels // groups, *taps, fan_in=fan_in, integers=integers)
        pads = [0 if n == stride else (n - 1) * gap // 2 for n in taps]
        sliding = {
            "strides": [stride] * len(size),
            "dilations": [gap] * len(size),
            "pads": 2 * pads,
        }
        if integers:
            return self.rounded(self("Conv", x, weights, group=groups, **sliding))
        return self("Conv", x, weights, self.weights(filters), group=groups, **sliding)

    def dense(self, x, rows, depth, columns, integers=False):
        self.operations += 2 * rows * depth * columns
        y = self("MatMul", x, self.kernel(depth, columns, fan_in=depth, integers=integers))
        return self.rounded(y) if integers else self("Add", y, self.weights(columns))

    def save(self, y, file):
        inputs = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, value.shape)
            for name, value in self.feed.items()
        ]
        output = helper.make_tensor_value_info(y, TensorProto.FLOAT, None)
        graph = helper.make_graph(self._nodes, "case", inputs, [output], self._constants)
        opsets = [helper.make_opsetid("", 20)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
        file.write_bytes(model.SerializeToString())
