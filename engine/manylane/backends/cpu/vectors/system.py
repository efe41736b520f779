"""What the routines need of the machine: atomics, clocks, locks, pipes and overflow."""

from __future__ import annotations

import time
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from manylane.backends.cpu.vectors.primitive import I32, TARGET, WORD, Typed, call, primitive

_VOID = ir.VoidType()


@primitive
def atomic_read(code: Any, word: Typed) -> Typed:
    return Typed(types.int64, code.load_atomic(word.ir, "seq_cst", 8))


@primitive
def atomic_write(code: Any, word: Typed, value: Typed) -> None:
    """Releases earlier writes. Use `atomic_add` where a later read must not overtake it."""
    code.store_atomic(value.ir, word.ir, "release", 8)


@primitive
def atomic_add(code: Any, word: Typed, amount: Typed) -> Typed:
    """Gives the value from before."""
    return Typed(types.int64, code.atomic_rmw("add", word.ir, amount.ir, "seq_cst"))


@primitive
def compare_and_swap(code: Any, word: Typed, old: Typed, new: Typed) -> Typed:
    return Typed(
        types.boolean, code.extract_value(code.cmpxchg(word.ir, old.ir, new.ir, "seq_cst"), 1)
    )


def _clock(number: int) -> Any:
    def emit(code: Any) -> Typed:
        timespec = cgutils.alloca_once(code, ir.ArrayType(WORD, 2))
        call(code, "clock_gettime", I32, I32(number), timespec)
        seconds, rest = (code.extract_value(code.load(timespec), field) for field in (0, 1))
        return Typed(types.int64, code.add(code.mul(seconds, WORD(10**9)), rest))

    return primitive(emit)


clock_ns = _clock(getattr(time, "CLOCK_UPTIME_RAW", time.CLOCK_MONOTONIC))  # `time.monotonic_ns`
thread_clock_ns = _clock(time.CLOCK_THREAD_CPUTIME_ID)


def _c_function(name: str) -> Any:
    """One that takes words and gives an `int`."""

    def emit(code: Any, *words: Typed) -> Typed:
        return Typed(types.int64, code.sext(call(code, name, I32, *[x.ir for x in words]), WORD))

    return primitive(emit)


# Python's own locks need no GIL, work wherever it does, and may be released by any thread.
acquire_lock = _c_function("PyThread_acquire_lock")
release_lock = _c_function("PyThread_release_lock")
advise = _c_function("madvise")
read_pipe, write_pipe = _c_function("read"), _c_function("write")


@primitive
def spin(code: Any) -> None:
    if TARGET.is_x86:
        call(code, "llvm.x86.sse2.pause", _VOID)
    else:  # Arm's `yield` does nothing on a core of one thread, and this waits about as long.
        call(code, "llvm.aarch64.isb", _VOID, I32(15))


@primitive
def yield_core(code: Any) -> None:
    call(code, "sched_yield", I32)


def _checked(method: str) -> Any:
    def emit(code: Any, a: Typed, b: Typed) -> Typed:
        """The result, wrapped around, and whether it overflowed."""
        return Typed(types.Tuple([types.int64, types.boolean]), getattr(code, method)(a.ir, b.ir))

    return primitive(emit)


checked_add = _checked("sadd_with_overflow")
checked_subtract = _checked("ssub_with_overflow")
checked_multiply = _checked("smul_with_overflow")
