"""A small backend for pruned networks: it skips the inputs whose weights are all zero.

It substitutes the products that gain from that, fails the others so that the next backend gets
them, and leaves Relu untouched. `docs/backends.md` explains each step.
"""

from collections.abc import Sequence

import numpy as np

import manylane as ml
from manylane.backends import (
    Backend,
    Failure,
    Layer,
    OptimizationViews,
    Subgraph,
    Substitution,
    Tensor,
    TensorInfo,
    Workload,
)


class PruningBackend(Backend):
    name = "pruning"

    def supports(self, layer: Layer) -> bool:
        if layer.op == "MatMul":
            weights = layer.operand(1).value
            return weights is not None and weights.ndim == 2
        return layer.op == "Relu"

    def optimize(self, subgraph: Subgraph) -> OptimizationViews:
        views = OptimizationViews()
        for layer in subgraph.layers:
            if layer.op == "Relu":
                views.untouched.append(layer)
                continue
            weights = layer.operand(1).array
            rows = np.flatnonzero(weights.any(axis=1))
            if len(rows) > len(weights) // 2:
                views.failed.append(Failure([layer], "most of its weights are in use"))
                continue
            inputs = [layer.input(0), Tensor.constant(weights[rows])]
            pruned = Layer("PrunedMatMul", inputs, layer.outputs, payload=rows)
            views.substitutions.append(Substitution([layer], [pruned]))
        return views

    def create_workload(
        self, layer: Layer, inputs: Sequence[TensorInfo | None], outputs: Sequence[TensorInfo]
    ) -> Workload:
        if layer.op == "Relu":
            return lambda x: [np.maximum(x, 0)]
        rows = layer.payload
        return lambda x, weights: [x[..., rows] @ weights]


def build_network() -> ml.Graph:
    """Two products with a Relu between them. Three quarters of the first one are pruned."""
    random = np.random.default_rng(0)
    pruned = random.normal(size=(16, 8)).astype(np.float32)
    pruned[4:] = 0
    builder = ml.GraphBuilder("pruned")
    x = builder.input("x", np.float32, ("batch", 16))
    hidden = builder.add("Relu", builder.add("MatMul", x, pruned, name="first"), name="relu")
    y = builder.add("MatMul", hidden, random.normal(size=(8, 2)).astype(np.float32), name="second")
    return builder.build({"y": y})


def main() -> None:
    with ml.Runtime() as runtime:
        network = runtime.load_blocking(build_network(), backends=[PruningBackend(), "reference"])
        for layer in network.layers:
            print(f"{layer.name:8}{layer.op:14}{layer.backend}")
        print(network.run(np.ones((1, 16), np.float32))["y"])


if __name__ == "__main__":
    main()
