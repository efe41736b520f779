"""Programs: optimized graphs made ready to run."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from manylane.backends.cpu.machine.kernel import load_kernels
from manylane.backends.interface import Backend
from manylane.execution.assembly import Assembler, Keep
from manylane.execution.block import Observer
from manylane.execution.crew import load_routines
from manylane.execution.details import describe
from manylane.execution.run import Run
from manylane.execution.segment import Segment
from manylane.graph import Array, Graph, LayerInfo, Value


class Program:
    """Workloads, weights and kernels, without the graph. Any number of threads may run it at once.

    `keep` interns a weight: it gives an equal, C-contiguous array, aligned to 64 bytes, whose
    address never changes, because plans hold that address. Building a program may compile.
    """

    def __init__(
        self,
        graph: Graph,
        backends: Sequence[Backend],
        keep: Keep,
        observer: Observer | None = None,
    ) -> None:
        layers = [layer for each in graph.walk() for layer in each.layers]
        infos = {
            layer: LayerInfo(index, layer.name, layer.op, layer.backend or "")
            for index, layer in enumerate(layers)
        }
        self.inputs = tuple(tensor.info for tensor in graph.inputs)
        self.outputs = graph.output_infos
        self.layers = tuple(infos.values())
        self.metadata, self.aliases = graph.metadata, graph.aliases
        assembler = Assembler(infos, backends, keep, observer)
        with graph.profiler.phase("packing"):
            self.body = assembler.whole(graph)
        with graph.profiler.phase("kernels"):
            if assembler.kernels:
                load_routines()
            load_kernels(itertools.chain.from_iterable(assembler.kernels.values()))
        self.details = [
            describe(
                layer, info, assembler.kernels.get(layer, ()), assembler.weight_bytes.get(layer, 0)
            )
            for layer, info in infos.items()
        ]

    @property
    def is_native(self) -> bool:
        """Whether kernels do all the work. Only they can pause at any moment."""
        return isinstance(self.body, Segment) or all(each.backend == "cpu" for each in self.layers)

    def start(
        self, inputs: Sequence[Value], out: Mapping[int, Array] | None = None, timed: bool = False
    ) -> Run:
        """`inputs` and `out` are used in place: C-contiguous, native, and of the right types."""
        return Run(self, inputs, out, timed)
