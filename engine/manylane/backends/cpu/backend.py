"""The `cpu` backend's side of the backend interface."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence

from manylane.backends.cpu.isa import cache_bytes, current_target
from manylane.backends.cpu.ops.bands.recognition import fuse_bands
from manylane.backends.cpu.ops.blocks import products as blocks
from manylane.backends.cpu.ops.blocks.tables import BlockTable
from manylane.backends.cpu.ops.catalogue import FUSERS, WORKLOADS
from manylane.backends.cpu.ops.movement.records import CopyStep
from manylane.backends.cpu.ops.products.fusion import grant_winograd
from manylane.backends.cpu.toolchain import linker
from manylane.backends.cpu.toolchain.kernel import Kernel, find_kernel, load_kernels
from manylane.backends.cpu.workload import CpuWorkload, Settings
from manylane.backends.interface import Failure, OptimizationViews, Subgraph, Substitution
from manylane.backends.native.operands import Operand
from manylane.backends.native.tape import Tape, split
from manylane.backends.native.workload import Fusion, NativeBackend
from manylane.executable.layout import ROUTINES
from manylane.graph import Layer, Links, TensorInfo
from manylane.operators.traits import SHAPE_READERS

FUSED_ONLY = frozenset({"Conv", "ConvInteger", "ConvTranspose", "MatMulInteger"})
_NO_KERNEL = "its kernel needs float32 weights of a fixed shape, or constant 8-bit ones"

SUPPORTED_OPERATORS = frozenset({*WORKLOADS, *FUSED_ONLY, blocks.OP, *SHAPE_READERS, "If"})


class CpuBackend(NativeBackend):
    name = "cpu"
    linker = linker.__name__

    def __init__(self, precision: str = "float32") -> None:
        target = current_target()
        bfloat16 = precision == "bfloat16" and target.bfloat_dot
        self._settings = Settings(target, bfloat16, cache_bytes())
        self._copy = find_kernel(target, "copy.copy")
        self._always = [*linker.routines(ROUTINES).values(), self._copy]
        for kernel in self._always:
            kernel.prepare()  # so that compilers start while the model is being read

    def supports(self, layer: Layer) -> bool:
        if layer.op == blocks.OP:
            return blocks.has_kernel(layer)
        tensors = (*layer.operands, *layer.outputs)
        is_plain = all(x.kind == "tensor" and x.dtype.kind in "biuf" for x in tensors)
        if not is_plain and layer.op not in BlockTable.ops:
            return False
        return layer.op in FUSED_ONLY or _stands_alone(layer)

    def optimize(self, subgraph: Subgraph) -> OptimizationViews:
        free, found = dict.fromkeys(subgraph.layers), list[tuple[Layer, Fusion]]()
        links = Links(subgraph.layers, subgraph.outputs)
        for fuse in FUSERS:
            for layer in list(free):
                fusion = fuse(layer, links) if layer in free else None
                if fusion and all(each in free for each in fusion.part):
                    found.append((layer, fusion))
                    _hide(fusion, links)
                    for taken in fusion.part:
                        del free[taken]
        grant_winograd([fusion for _, fusion in found], self._settings)
        parts = {_fused(layer, fusion): fusion.part for layer, fusion in found}
        self._join_in_bands(subgraph, parts, free)
        return OptimizationViews(
            [Substitution(part, [layer]) for layer, part in parts.items()],
            [Failure([layer], _NO_KERNEL) for layer in free if not _stands_alone(layer)],
            [layer for layer in free if _stands_alone(layer)],
        )

    def _join_in_bands(
        self, subgraph: Subgraph, parts: dict[Layer, Sequence[Layer]], free: dict[Layer, None]
    ) -> None:
        """Moves chains of fused and of `free` layers into larger `parts`."""
        writers = {x: layer for layer in (*parts, *free) for x in layer.outputs[:1]}
        layers = [writers[x.output] for x in subgraph.layers if x.output in writers]
        links = Links([*parts, *free], subgraph.outputs)
        for fusion in fuse_bands(layers, links, _builder, self._settings):
            part = [each for layer in fusion.part for each in parts.pop(layer, [layer])]
            parts[_fused(fusion.part[0], dataclasses.replace(fusion, part=part))] = part
            for layer in fusion.part:
                free.pop(layer, None)

    def create_workload(
        self, layer: Layer, inputs: Sequence[TensorInfo | None], outputs: Sequence[TensorInfo]
    ) -> CpuWorkload:
        build = _builder(layer)
        assert build
        return build(layer, self._settings)

    def load(self, kernels: Iterable[Kernel]) -> None:
        load_kernels([*self._always, *kernels])

    def copy(self, tape: Tape, x: Operand, y: Operand) -> None:
        items, chunk = split(x.nbytes, 0.05, multiple=64)
        tape.emit(self._copy, items, CopyStep(x, y, x.nbytes, chunk))


def _stands_alone(layer: Layer) -> bool:
    return layer.op == "If" or layer.op in SHAPE_READERS or _workload_type(layer) is not None


def _builder(layer: Layer) -> Callable[..., CpuWorkload] | None:
    return layer.payload.build if layer.payload else _workload_type(layer)


def _workload_type(layer: Layer) -> type[CpuWorkload] | None:
    return next((each for each in WORKLOADS.get(layer.op, ()) if each.accepts(layer)), None)


def _fused(anchor: Layer, fusion: Fusion) -> Layer:
    inputs, outputs = list(fusion.inputs), list(fusion.outputs)
    return Layer(fusion.op, inputs, outputs, fusion.attributes, anchor.name, payload=fusion)


def _hide(fusion: Fusion, links: Links) -> None:
    """From here on the fusion counts as outside: it writes nothing, and what it reads must stay."""
    links.outputs.update(filter(None, fusion.inputs))
    for layer in fusion.part:
        for tensor in layer.outputs:
            del links.producers[tensor]
        for tensor in dict.fromkeys(layer.operands):
            links.consumers[tensor].remove(layer)
