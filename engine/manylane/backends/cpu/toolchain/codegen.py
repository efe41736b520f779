"""The compiler's process: reads the names of kernels, and writes their images.

Numba types and lowers a kernel; the result is inlined into one function, optimized once, and
emitted as plain machine code that needs neither Numba nor Python to run.
"""

from __future__ import annotations

import gc
import importlib
import json
import os
from pathlib import Path
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.core.compiler_lock import global_compiler_lock

from manylane.backends.cpu.isa import Target
from manylane.backends.cpu.toolchain.cache import MODULES, level_for
from manylane.backends.cpu.toolchain.relocation import relocate
from manylane.backends.cpu.vectors.entry import Entry
from manylane.backends.cpu.vectors.primitive import TARGET, WORD
from manylane.backends.cpu.vectors.translation import CONTEXT, translate
from manylane.backends.native.compilers import serve

_SYMBOL = "manylane_kernel"
_LLVM_OPTIONS = (
    # A tile stays in registers only if every loop over it is unrolled whole...
    "-unroll-threshold=3000",
    "-unroll-max-iteration-count-to-analyze=0",
    # ...and other loops are already as wide as their authors wanted.
    "-unroll-runtime=false",
    "-unroll-allow-partial=false",
    "-enable-nontrivial-unswitch=false",
    # Arm's tiles have no register to spare for loads that are moved ahead. Its cores reorder.
    *["-enable-misched=false"] * TARGET.is_neon,
)


def build(symbol: str) -> bytes:
    name, options = json.loads(symbol)
    module, _, function = name.partition(".")
    found = getattr(importlib.import_module(MODULES[module]), function)
    entry: Entry = found if isinstance(found, Entry) else found(**options)
    machine = _machine(level_for(TARGET, module))
    with global_compiler_lock:
        code = _optimize(_lower(entry), machine)
    if listings := os.environ.get("MANYLANE_LISTINGS"):
        label = "-".join([name, *map(str, options.values())])
        Path(listings, f"{label}.s").write_text(machine.emit_assembly(code))
    return relocate(machine.emit_object(code), _SYMBOL, entry.record).to_bytes()


def _machine(level: Target) -> Any:
    """It writes ELF on any system, since only `relocate` reads it. Apple keeps x18 to itself."""
    features = [f"+{each}" for each in level.features.split()]
    features.append("-prefer-256-bit" if level.is_x86 else "+reserve-x18")
    if level.has("i8mm"):  # Beside `smmla`, Neoverse V2 has no slot for the third part of `ldp`.
        features.append("+slow-paired-128")
    return binding.Target.from_triple(f"{level.machine}-unknown-linux-gnu").create_target_machine(
        level.cpu, ",".join(features), opt=3, reloc="pic", codemodel="small"
    )


def _lower(entry: Entry) -> Any:
    """The entry and all it calls, behind a function of words with C's calling convention."""
    arguments = (types.UniTuple(types.int64, entry.words),)
    result, shim = translate(entry.function, arguments), ir.Module("shim")
    outer = ir.Function(shim, ir.FunctionType(WORD, [WORD] * entry.words), _SYMBOL)
    outer.attributes.add("nounwind")
    code = ir.IRBuilder(outer.append_basic_block())
    inner = CONTEXT.declare_function(shim, result.description)
    words = [cgutils.pack_array(code, outer.args)]
    status, value = CONTEXT.call_conv.call_function(code, inner, types.int64, arguments, words)
    code.ret(code.select(status.is_error, WORD(-1), value))
    module = binding.parse_assembly(str(shim))
    result.link_into(module)
    return module


def _optimize(module: Any, machine: Any) -> Any:
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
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
    gc.set_threshold(100_000)  # typing makes millions of objects, nearly all of which stay
    for option in _LLVM_OPTIONS:
        binding.set_option("manylane", option)
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    serve(build)


if __name__ == "__main__":
    main()
