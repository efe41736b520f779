"""The compiler's process: reads the names of kernels, and writes their object code.

Numba types and lowers a kernel; the result is inlined into one function, optimized once, and
emitted as a plain object file that needs neither Numba nor Python to run.
"""

from __future__ import annotations

import gc
import importlib
import json
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import Any

from llvmlite import binding, ir
from numba.core import codegen, types

from manylane.backends.cpu.toolchain.cache import MODULES
from manylane.backends.cpu.vectors.entry import Entry
from manylane.backends.cpu.vectors.primitive import TARGET, WORD

_SYMBOL = "manylane_kernel"
_LLVM_OPTIONS = (
    # A tile stays in registers only if every loop over it is unrolled whole...
    "-unroll-threshold=3000",
    "-unroll-max-iteration-count-to-analyze=0",
    # ...and other loops are already as wide as their authors wanted.
    "-unroll-runtime=false",
    "-unroll-allow-partial=false",
    "-enable-nontrivial-unswitch=false",
)


def build(name: str, options: dict[str, Any]) -> bytes:
    module, _, function = name.partition(".")
    found = getattr(importlib.import_module(MODULES[module]), function)
    entry: Entry = found if isinstance(found, Entry) else found(**options)
    machine = binding.Target.from_triple(TARGET.triple).create_target_machine(
        cpu=TARGET.cpu, features=TARGET.features, opt=3, jit=True
    )
    code = _optimize(_lower(entry), machine)
    if listings := os.environ.get("MANYLANE_LISTINGS"):
        label = "-".join([name, *map(str, options.values())])
        Path(listings, f"{label}.s").write_text(machine.emit_assembly(code))
    return json.dumps(entry.parameters).encode() + b"\n" + machine.emit_object(code)


def _lower(entry: Entry) -> Any:
    """The entry and all it calls, behind a function of four words with C's calling convention."""
    arguments = (types.int64,) * 4
    entry.function.compile(arguments)
    result = entry.function.overloads[arguments]
    context = result.target_context
    shim = context.create_module("shim")
    outer = ir.Function(shim, ir.FunctionType(WORD, [WORD] * 4), _SYMBOL)
    code = ir.IRBuilder(outer.append_basic_block())
    inner = context.declare_function(shim, result.fndesc)
    status, value = context.call_conv.call_function(code, inner, types.int64, arguments, outer.args)
    code.ret(code.select(status.is_error, WORD(-1), value))
    module = binding.parse_assembly(str(shim))
    module.link_in(binding.parse_assembly(result.library.get_llvm_str()))
    return module


def _optimize(module: Any, machine: Any) -> Any:
    for function in module.functions:
        if not function.is_declaration and function.name != _SYMBOL:
            function.linkage = "internal"
            function.add_function_attribute("alwaysinline")
    for variable in module.global_variables:
        if not variable.is_declaration and not variable.name.startswith("llvm."):
            variable.linkage = "internal"
    tuning = binding.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module


def main() -> None:
    # Numba would also generate code to run each function here, which doubles the time.
    codegen.JITCodeLibrary._finalize_specific = lambda _: None
    codegen.JITCPUCodegen.set_env = lambda *_: None
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # if the application has gone, leave quietly
    gc.set_threshold(100_000)  # typing makes millions of objects, nearly all of which stay
    for option in _LLVM_OPTIONS:
        binding.set_option("manylane", option)
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    for request in sys.stdin:
        try:
            succeeded, answer = True, build(*json.loads(request))
        except Exception:
            succeeded, answer = False, traceback.format_exc().encode()
        answers.write(json.dumps([succeeded, len(answer)]).encode() + b"\n" + answer)
        answers.flush()


if __name__ == "__main__":
    main()
