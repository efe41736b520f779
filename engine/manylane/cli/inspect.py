"""`manylane inspect`."""

from __future__ import annotations

import dataclasses
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from manylane.cli import options, tensors, terminal
from manylane.cli.dot import to_dot
from manylane.errors import InputError, ModelError, UnsupportedError, UsageError
from manylane.graph import Array, Graph, TensorInfo
from manylane.profiling.report.totals import Row
from manylane.profiling.text import Table, counted, size

if TYPE_CHECKING:
    from manylane.vm import Program

_RUN_SECONDS = 10


def inspect(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A file or an hf:// name.")],
    shapes: options.Shapes = None,
    backends: options.Backends = options.DEFAULT_BACKENDS,
    precision: options.Precision = "float32",
    signature: options.Signature = None,
    dot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the optimized graph for Graphviz; - prints it."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show a model's inputs, outputs, layers, backends and memory."""
    prints_dot = str(dot) == "-"
    if prints_dot and as_json:
        raise UsageError("--dot - and --json both need standard output")
    options.refuse_overwriting([dot], [model])
    inspection = Inspection(model, options.parse_shapes(shapes))
    with terminal.working_on(f"Loading {model}"):
        inspection.load(options.backend_names(backends), precision, signature)
    if dot is not None and inspection.graph is not None:
        if prints_dot:
            print(to_dot(inspection.graph), end="")
        else:
            dot.write_text(to_dot(inspection.graph), encoding="utf-8")
    if as_json:
        terminal.show_json(inspection.result)
    elif not prints_dot:
        _show(inspection.result)
    if inspection.result["error"]:
        terminal.say(f"Error: this model cannot be loaded: {inspection.result['error']}")
        raise typer.Exit(terminal.ExitCode.FAILED)


class Inspection:
    """Takes a model through the stages of a load, and keeps what each stage showed."""

    def __init__(self, model: str, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.graph: Graph | None = None
        self.result: Row = {"model": model, "error": None, "memory": None}
        self.result |= {
            key: [] for key in ("inputs", "outputs", "operators", "layers", "fallbacks")
        }
        self._model = model
        self._shapes = shapes
        self._weight_bytes = 0

    def load(self, backend_names: Sequence[str], precision: str, signature: str | None) -> None:
        from manylane.assembly import assemble
        from manylane.backends.registry import create_backends
        from manylane.formats import read_model
        from manylane.formats.outline import outline
        from manylane.optimizer import optimize
        from manylane.sources import fetch
        from manylane.vm import Program

        backends = create_backends(backend_names, precision)
        fetched = None
        try:
            fetched = fetch(self._model)
            graph = read_model(fetched, signature=signature)
            fallbacks = optimize(graph, backends)
            self.graph = graph
            program = Program(*assemble(graph, backends, self._keep))
        except (ModelError, UnsupportedError) as error:
            self.result["error"] = str(error)
            if fetched is not None and (found := outline(fetched)):
                self._note(found.inputs, found.outputs, [(op, None) for op in found.operators])
            return
        self._note(program.inputs, program.outputs, [(x.op, x.backend) for x in program.layers])
        self.result["layers"] = program.details
        self.result["fallbacks"] = [dataclasses.asdict(fallback) for fallback in fallbacks]
        tensors.refuse_unknown_names(list(self._shapes), program.inputs, "--shape")
        self.result["memory"] = {"weight_bytes": self._weight_bytes} | self._working_memory(program)

    def _keep(self, array: Array) -> Array:
        from manylane.vm import keep_aligned

        self._weight_bytes += array.nbytes
        return keep_aligned(array)

    def _note(
        self,
        inputs: Sequence[TensorInfo],
        outputs: Sequence[TensorInfo],
        operators: Sequence[tuple[str, str | None]],
    ) -> None:
        self.result["inputs"] = [_tensor(info) for info in inputs]
        self.result["outputs"] = [_tensor(info) for info in outputs]
        self.result["operators"] = [
            {"op": op, "backend": backend, "count": count}
            for (op, backend), count in Counter(operators).most_common()
        ]

    def _working_memory(self, program: Program) -> Row:
        """Measured by a run, since some sizes depend on data."""
        from manylane.vm import Crew
        from manylane.vm.standalone import PlainArena

        class MeasuredArena(PlainArena):
            most = 0

            def require(self, nbytes: int) -> int:
                self.most = max(self.most, nbytes)
                return super().require(nbytes)

        arena = MeasuredArena()
        try:
            inputs = tensors.complete_inputs(program.inputs, {}, self._shapes)
            deadline = time.monotonic_ns() + _RUN_SECONDS * 10**9
            if not program.start(list(inputs.values())).advance(Crew(1).lanes[0], arena, deadline):
                raise InputError(f"a run took over {_RUN_SECONDS} s")
        except (InputError, UsageError) as error:
            if self._shapes:
                raise
            return {"working_bytes": None, "problem": str(error)}
        shapes = {name: list(array.shape) for name, array in inputs.items()}
        return {"working_bytes": arena.most, "input_shapes": shapes}


def _tensor(info: TensorInfo) -> Row:
    return {
        "name": info.name,
        "kind": info.kind,
        "dtype": "string" if info.dtype.kind == "O" else info.dtype.name,
        "shape": None if info.shape is None else list(info.shape),
        "quantization": info.quantization and dataclasses.asdict(info.quantization),
    }


def _show(result: Row) -> None:
    for role in ("inputs", "outputs"):
        rows = [(row["name"], _type(row), _shape(row)) for row in result[role]]
        terminal.show_table(Table(role.capitalize(), ("Name", "Type", "Shape"), rows))
    terminal.show_table(_layers(result["layers"]))
    rows = [(row["op"], row["backend"] or "", row["count"]) for row in result["operators"]]
    terminal.show_table(Table("Operators", ("Op", "Backend", ">Count"), rows))
    rows = [
        (counted(len(row["layers"]), "layer"), f"{row['backend']} to {row['to']}", row["reason"])
        for row in result["fallbacks"]
    ]
    terminal.show_table(Table("Fallbacks", ("Layers", "Went from", "Reason"), rows))
    if memory := result["memory"]:
        terminal.show()
        terminal.show(f"Weights: {size(memory['weight_bytes'])}")
        if memory["working_bytes"] is None:
            terminal.show(f"Working memory: unknown; try --shape ({memory['problem']})")
        else:
            shapes = ", ".join(f"{name} {dims}" for name, dims in memory["input_shapes"].items())
            terminal.show(f"Working memory: {size(memory['working_bytes'])} for {shapes}")


def _layers(details: Sequence[Row]) -> Table:
    rows = [
        (
            layer["id"],
            layer["name"],
            layer["op"],
            layer["backend"],
            " ".join(map(_shape, layer["outputs"])),
            size(sum(weight["bytes"] for weight in layer["weights"])) if layer["weights"] else "",
        )
        for layer in details
    ]
    return Table("Layers", (">Id", "Layer", "Op", "Backend", "Output", ">Weights"), rows)


def _type(tensor: Row) -> str:
    text = (
        tensor["dtype"] if tensor["kind"] == "tensor" else f"{tensor['kind']} of {tensor['dtype']}"
    )
    quantization = tensor["quantization"]
    if quantization is None:
        return text
    if quantization["axis"] is not None:
        return f"{text}, quantized along axis {quantization['axis']}"
    return f"{text}, scale {quantization['scale']:.6g}, zero point {quantization['zero_point']}"


def _shape(tensor: Row) -> str:
    if tensor["shape"] is None:
        return "?"
    return f"[{', '.join('?' if dim is None else str(dim) for dim in tensor['shape'])}]"
