"""Reading past layers, which then go if nothing else needs them."""

from __future__ import annotations

from collections.abc import Container, Sequence

from manylane.graph import Layer, Links, Tensor


def keeps_last(order: Sequence[int] | None) -> bool:
    return bool(order and order[-1] == len(order) - 1)


def untransposed(
    tensor: Tensor, order: tuple[int, ...], links: Links, *, any_order: bool
) -> tuple[Tensor, tuple[int, ...]]:
    """What was transposed to give `tensor`, and the order that stands for `order` there."""
    layer = links.producer(tensor, "Transpose")
    perm = layer and layer.attributes["perm"]
    if layer and perm and len(perm) == len(order) and (any_order or keeps_last(perm)):
        return layer.operand(0), tuple(perm[axis] for axis in order)
    return tensor, order


def needed_only_by(last: Layer, inputs: Container[Tensor | None], links: Links) -> list[Layer]:
    """`last`, and before it in running order the layers that are idle once it reads `inputs`."""
    part, waiting = {last: None}, last.operands
    while waiting:
        layer = links.producer(waiting.pop())
        if (
            layer
            and layer not in part
            and all(
                y not in inputs and y not in links.outputs and part.keys() >= {*links.consumers[y]}
                for y in layer.outputs
            )
        ):
            part[layer] = None
            waiting += layer.operands
    return [*reversed(part)]
