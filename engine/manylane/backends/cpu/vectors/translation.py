"""Python to LLVM IR, by only those of Numba's passes that kernels need.

Numba would also link, optimize and generate code for each helper again inside each of its callers.
Here a function stays text until the compiler links a whole kernel, once.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba.core import (
    callconv,
    codegen,
    compiler,
    cpu,
    funcdesc,
    lowering,
    registry,
    ssa,
    targetconfig,
    typed_passes,
    types,
    typing,
)
from numba.core.analysis import dead_branch_prune
from numba.core.rewrites import static_binop, static_getitem


def _load_scalars(context: Any) -> None:
    """What Numba knows of arrays and containers is left out: it is slow to load and to try."""
    for name in ("builtins", "iterators", "numbers", "rangeobj", "slicing", "tupleobj"):
        importlib.import_module(f"numba.cpython.{name}")


def _call_type(function: Any, context: Any, arguments: Any, keywords: Any) -> Any:
    """Numba would try every overload again for each call, in each round of its inference."""
    key = function, *arguments, *dict(keywords).items()
    if key not in _CALL_TYPES:
        _CALL_TYPES[key] = types.BaseFunction.get_call_type(function, context, arguments, keywords)
    return _CALL_TYPES[key]


_CALL_TYPES: dict[tuple[Any, ...], Any] = {}
types.Function.get_call_type = _call_type
cpu.CPUContext.load_additional_registries = typing.Context.load_additional_registries = (
    _load_scalars
)
# Numba compiles some built-ins itself. It would count references, and make code to run here.
cpu.CPUContext.post_lowering = codegen.JITCPUCodegen.set_env = lambda *_: None
codegen.JITCodeLibrary._finalize_specific = lambda _: None
_TYPING, _PLAIN = registry.cpu_target.typing_context, registry.cpu_target.target_context
CONTEXT = _PLAIN.subtarget(
    error_model=callconv.create_error_model("numpy", _PLAIN), enable_nrt=False
)
_FLAGS = compiler.Flags()
_REWRITES = (
    static_getitem.RewriteConstGetitems,
    static_getitem.RewriteConstSetitems,
    static_binop.DetectStaticBinops,
)


class Translation:
    """A function for one list of argument types. To Numba's lowering it is a code library."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self.codegen, self.callees = CONTEXT.codegen(), dict[Any, None]()
        self._modules: list[Any] = []
        code = compiler.run_frontend(function)
        dead_branch_prune(code, arguments)
        for rewrite in (each() for each in _REWRITES):
            for label, block in code.blocks.items():
                if rewrite.match(code, block, None, None):
                    code.blocks[label] = rewrite.apply()
        code = ssa.reconstruct_ssa(code)
        _TYPING.refresh()
        CONTEXT.refresh()
        typed = typed_passes.type_inference_stage(_TYPING, CONTEXT, code, arguments, None)
        code = typed_passes.PreLowerStripPhis()._strip_phi_nodes(code)
        self.description = funcdesc.PythonFunctionDescriptor.from_specialized_function(
            code, typed.typemap, typed.return_type, typed.calltypes, CONTEXT.mangler,
            inline=False, noalias=False, abi_tags=(),
        )  # fmt: skip
        with CONTEXT.push_code_library(self), targetconfig.ConfigStack().enter(_FLAGS):
            lowering.Lower(CONTEXT, self, self.description, code).lower()

    def create_ir_module(self, name: str) -> Any:
        return ir.Module(name)

    def add_ir_module(self, module: Any) -> None:
        self._modules.append(binding.parse_assembly(str(module)))

    def add_linking_library(self, library: Any) -> None:
        self.callees[library] = None

    def link_into(self, module: Any) -> None:
        """With all that it calls, some of which are Numba's own libraries, such as `min`'s."""
        found = [self]
        for library in found:
            if isinstance(library, Translation):
                found += [each for each in library.callees if each not in found]
                for each in library._modules:
                    module.link_in(each, preserve=True)
            else:
                module.link_in(library._get_module_for_linking(), preserve=True)


translate = functools.cache(Translation)
