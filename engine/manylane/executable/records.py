"""The records that an executable is made of. They hold numbers, text, arrays and each other."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from manylane.graph import Array, DType, LayerInfo, StateSlot, TensorInfo


@dataclass(frozen=True, slots=True)
class Message:
    """A format string, and the registers whose values fill it. `reals` says which hold floats."""

    text: str
    registers: tuple[int, ...] = ()
    reals: tuple[bool, ...] = ()


@dataclass(frozen=True, slots=True)
class Output:
    """A tensor whose dimensions are in registers.

    If it `extends` an input, its bytes begin with that input's, and may be given the same memory.
    Then the input's bytes stay as they are, however the run ends.
    """

    dtype: DType
    shape: tuple[int, ...]
    extends: int | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Blueprint:
    """How to plan a segment for any shapes that pass its guards. `layout` describes the tables.

    Its arguments are the dimensions of each input, and then the values of each keyed one.

    lengths: how many arguments each of those gives.
    argument_types: a `struct` format for all of them.
    messages: for each check, what it means to fail it, or None for a guard.
    faults: by step, what it means if its kernel reports a value, which fills the field `value`.
    costs: a row for each layer: its id, and the registers of its operations and of its bytes.
    parallel: the register that says whether a second thread would help.
    burden_ns: the register of a high estimate of a run's time, or of zero if no convoy would help.
    """

    lengths: tuple[int, ...]
    argument_types: str
    constants: Array
    operations: Array
    checks: Array
    buffers: Array
    neighbours: Array
    words: Array
    patches: Array
    pointers: Array
    steps: Array
    kernels: list[str]
    weights: list[Array]
    outputs: list[Output]
    messages: list[Message | None]
    faults: dict[int, Message]
    costs: Array
    parallel: int
    burden_ns: int


@dataclass(frozen=True, slots=True, eq=False)
class Segment:
    """Layers that one call of machine code plans, and another runs.

    linker: the module whose `link(names)` gives the addresses of kernels and of `ROUTINES`.
    keyed: the inputs whose values, and not only shapes, a plan depends on.
    blueprints: they cover all requests. An *open* segment has none, and needs the compiler at hand.
    """

    linker: str
    inputs: list[TensorInfo]
    keyed: list[int]
    blueprints: list[Blueprint]


@dataclass(frozen=True, slots=True, eq=False)
class Call:
    """A layer that Python runs: by its backend's workload, or by its meaning if it has `blocks`."""

    layer: LayerInfo
    attributes: dict[str, Any]
    blocks: dict[str, Block]


@dataclass(frozen=True, slots=True, eq=False)
class Stage:
    """An instruction, with its values as positions in a list. `spent` are not needed afterwards.

    `layer` is the first that it runs, and `names` are those of its outputs.
    """

    instruction: Segment | Call
    layer: LayerInfo
    names: list[str]
    inputs: list[int]
    outputs: list[int]
    spent: list[int]


@dataclass(frozen=True, slots=True, eq=False)
class Block:
    """A graph. `values` starts with room for the inputs, and holds the constants."""

    stages: list[Stage]
    values: list[Array | None]
    outputs: list[int]


@dataclass(frozen=True, slots=True, eq=False)
class Executable:
    """
    state: further inputs of `body`, and as many further outputs.
    has_independent_rows: whether requests may be joined along their first axis.
    encoder: a call that turns the inputs `encoded` into numbers for `body`.
    wrappers: the calls that turn some outputs of `body` into Python values.
    is_native: whether kernels do all the work. Only they can pause at any moment.
    details: each layer as the log describes it.
    """

    name: str
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    state: tuple[StateSlot, ...]
    has_independent_rows: bool
    aliases: dict[str, str]
    metadata: dict[str, bytes]
    layers: tuple[LayerInfo, ...]
    body: Segment | Block
    encoder: Call | None
    encoded: tuple[int, ...]
    wrappers: dict[int, Call]
    is_native: bool
    details: list[dict[str, Any]]
