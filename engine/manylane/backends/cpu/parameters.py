"""The pointers among a kernel's parameters.

In the lowering each is an operand, a table (a sequence of numbers, operands and kernels) or None.
"""

from typing import Annotated, Any, TypeAlias

Pointer: TypeAlias = Annotated[Any, "uint8"]
"""As a parameter, it points to bytes, and `typed` gives it another type."""
Floats: TypeAlias = Annotated[Any, "float32"]
Ints: TypeAlias = Annotated[Any, "int64"]
Int32s: TypeAlias = Annotated[Any, "int32"]
Routine: TypeAlias = Annotated[Any, "address"]
"""A kernel in the lowering, or None. Machine code sees its address, or zero."""
