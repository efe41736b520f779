"""Recording arithmetic on numbers that only a request will give, to replay it without Python.

Shape rules and workloads are written for plain numbers. Called with `Word`s in their place, they
leave a `Trace`: a straight list of operations and checks, which machine code evaluates for each new
shape. With plain numbers all of this module's functions simply compute.
"""

from manylane.tracing.trace import Trace, branching, remembered, require, when
from manylane.tracing.word import (
    Word,
    all_of,
    any_of,
    ceil_div,
    is_word,
    maximum,
    minimum,
    no,
    single,
    surely,
    where,
)

__all__ = [
    "Trace",
    "Word",
    "all_of",
    "any_of",
    "branching",
    "ceil_div",
    "is_word",
    "maximum",
    "minimum",
    "no",
    "remembered",
    "require",
    "single",
    "surely",
    "when",
    "where",
]
