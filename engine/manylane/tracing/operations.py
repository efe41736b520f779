"""The operations of a trace, on 64-bit integers and floats.

None of them fails. Integer division rounds down and gives zero for a divisor of zero. A result that
does not fit is *spoiled*, as is all that is computed from it, which matters only if it is used.
"""

ADD, SUBTRACT, MULTIPLY, DIVIDE, MINIMUM, MAXIMUM, LESS, EQUAL, WHERE = range(9)
REAL_ADD, REAL_MULTIPLY, REAL_DIVIDE, REAL_LESS, REAL_EQUAL = range(9, 14)
TO_REAL, FLOOR, SINGLE, SINGLE_BITS = range(14, 18)
"""The last two round to float32, and give the value or its 32 bits."""

ARGUMENT = -1
