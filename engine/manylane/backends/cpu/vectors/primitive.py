"""The types of the vector layer, and the means to define an operation on them in LLVM IR."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.datamodel import default_manager
from numba.core.typing import signature, templates
from numba.extending import lower_builtin, models, register_model

from manylane.backends.cpu.isa import Target, current_target
from manylane.backends.cpu.vectors.translation import translate

_DESCRIPTION = os.environ.get("MANYLANE_TARGET")
TARGET = Target(*json.loads(_DESCRIPTION)) if _DESCRIPTION else current_target()
LANES = TARGET.lanes
WORD, I32, BYTE = ir.IntType(64), ir.IntType(32), ir.IntType(8)


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any, lanes: int = LANES) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"Vector({element}, {lanes})")


class PointerType(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"Pointer({element})")


@functools.cache
def llvm_type(kind: Any) -> Any:
    return default_manager[kind].get_value_type()


def _represent(kind: Any, as_llvm: Callable[[Any], Any]) -> None:
    register_model(kind)(
        type(
            f"{kind.__name__}Model",
            (models.PrimitiveModel,),
            {
                "__init__": lambda self, *args: models.PrimitiveModel.__init__(
                    self, *args, as_llvm(args[1])
                )
            },
        )
    )


_represent(VectorType, lambda kind: ir.VectorType(llvm_type(kind.element), kind.lanes))
_represent(PointerType, lambda kind: llvm_type(kind.element).as_pointer())


class Typed(NamedTuple):
    """An LLVM value with its Numba type, which knows of signs and of compile-time constants."""

    type: Any
    ir: Any


def primitive(emit: Callable[..., Typed | None], *operators: Any) -> Any:
    """Makes `emit(builder, *typed_arguments)` callable from kernels, without the builder.

    With `operators`, it defines those Python operators for vectors and pointers; `emit` raises
    `NotImplementedError` for operands that are not its own. The type of a call is found by
    emitting it once into a function that is thrown away, so an operation is written only once.
    """

    @functools.cache
    def result_type(arguments: tuple[Any, ...]) -> Any:
        function = ir.Function(ir.Module(), ir.FunctionType(WORD, map(llvm_type, arguments)), "_")
        builder = ir.IRBuilder(function.append_basic_block())
        result = emit(builder, *map(Typed, arguments, function.args))
        return types.none if result is None else result.type

    def generic(_: Any, arguments: tuple[Any, ...], keywords: Any) -> Any:
        if operators and not any(isinstance(a, VectorType | PointerType) for a in arguments):
            return None
        try:
            return signature(result_type(tuple(arguments)), *arguments)
        except NotImplementedError:
            return None

    def lower(context: Any, builder: Any, call: Any, values: Sequence[Any]) -> Any:
        result = emit(builder, *map(Typed, call.args, values))
        return context.get_dummy_value() if result is None else result.ir

    for key in operators or [emit]:
        declare(key, generic, prefer_literal=not operators)
    if not operators:
        lower_builtin(emit, types.VarArg(types.Any))(lower)
    return lower if operators else emit


def overloads(*operators: Any, on: Sequence[tuple[Any, ...]]) -> Callable[[Any], None]:
    """Defines Python `operators` for the operand classes listed in `on`."""

    def define(emit: Callable[..., Typed | None]) -> None:
        def checked(builder: Any, *operands: Typed) -> Typed | None:
            kinds = [operand.type for operand in operands]
            if not any(all(map(_is_a, kinds, classes)) for classes in on):
                raise NotImplementedError
            return emit(builder, *operands)

        lower = primitive(checked, *operators)
        for key in operators:
            for classes in on:
                lower_builtin(key, *classes)(lower)

    return define


def _is_a(kind: Any, expected: Any) -> bool:
    return expected is types.Any or isinstance(kind, expected)


@functools.cache
def inline(function: Callable[..., Any]) -> Any:
    """A helper for kernels. It is inlined, so loops over its constant arguments are unrolled."""

    def generic(_: Any, arguments: tuple[Any, ...], keywords: Any) -> Any:
        arguments = tuple(map(types.unliteral, arguments))
        return signature(translate(function, arguments).description.restype, *arguments)

    def lower(context: Any, builder: Any, call: Any, values: Sequence[Any]) -> Any:
        callee = translate(function, call.args)
        context.add_linking_libs([callee])
        return context.call_internal(builder, callee.description, call, values)

    declare(function, generic, prefer_literal=False)
    lower_builtin(function, types.VarArg(types.Any))(lower)
    return function


def declare(key: Any, generic: Callable[..., Any], prefer_literal: bool) -> None:
    members = {"key": staticmethod(key), "generic": generic, "prefer_literal": prefer_literal}
    template = type(key.__name__, (templates.AbstractTemplate,), members)
    templates.infer_global(key, types.Function(template))


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Calls an LLVM intrinsic or a function of the C library."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def suffix(kind: Any) -> str:
    """How the names of LLVM's intrinsics spell a type."""
    if isinstance(kind, VectorType):
        return f"v{kind.lanes}{suffix(kind.element)}"
    return "i1" if kind == types.boolean else f"{'f' if is_float(kind) else 'i'}{kind.bitwidth}"


def element_of(kind: Any) -> Any:
    return types.unliteral(getattr(kind, "element", kind))


def is_float(kind: Any) -> bool:
    return isinstance(element_of(kind), types.Float)


def is_signed(kind: Any) -> bool:
    return bool(getattr(element_of(kind), "signed", False))


def shuffle(builder: Any, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    indices = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
    return builder.shuffle_vector(first, second, indices)


def coerce(builder: Any, value: Typed, kind: Any) -> Any:
    """`value` as a `kind`: converted as C would, and spread over the lanes if it is a scalar."""
    if isinstance(kind, VectorType) and not isinstance(value.type, VectorType):
        empty = ir.Constant(llvm_type(kind), ir.Undefined)
        first = builder.insert_element(empty, coerce(builder, value, kind.element), I32(0))
        return shuffle(builder, first, empty, [0] * kind.lanes)
    source, target, result = element_of(value.type), element_of(kind), llvm_type(kind)
    if value.ir.type == result:
        return value.ir
    if target == types.boolean:
        compare = builder.fcmp_unordered if is_float(source) else builder.icmp_unsigned
        return compare("!=", value.ir, ir.Constant(value.ir.type, None))
    widens = getattr(source, "bitwidth", 1) < target.bitwidth
    if is_float(source) and is_float(target):
        convert = builder.fpext if widens else builder.fptrunc
    elif is_float(source):
        # Freezing turns the undefined result of an overflow into an arbitrary number.
        convert = builder.fptosi if is_signed(target) else builder.fptoui
        return _freeze(builder, convert(value.ir, result))
    elif is_float(target):
        convert = builder.sitofp if is_signed(source) else builder.uitofp
    else:
        convert = (builder.sext if is_signed(source) else builder.zext) if widens else builder.trunc
    return convert(value.ir, result)


def _freeze(builder: Any, value: Any) -> Any:
    frozen = ir.Instruction(builder.block, value.type, "freeze", [value])
    builder._insert(frozen)
    return frozen
