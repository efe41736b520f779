"""What passes and backends may assume of an operator: `layer.op in ELEMENTWISE`.

A definition lists its own, as in `@operator("Floor", traits=(ELEMENTWISE, JUMPS))`. An operator
without any is safe: no pass moves anything through it, and it is not batched.
"""

from manylane.operators.definition import Trait

ELEMENTWISE = Trait()
"""Each element of the output comes from the same element of the broadcast inputs."""
ALONG_AXIS = Trait()
"""It works on each line of its first input along the attribute `axis`."""
REDUCTIONS = Trait()
"""It reduces the axes that its second input lists, and has the attribute `keepdims`."""
ROW_BY_ROW = Trait()
"""It treats each index of its first input's first axis alone, given two axes or more."""
SPATIAL = Trait(ROW_BY_ROW)
"""It works in either layout, as its attribute `channels_last` says."""

MOVES = Trait()
"""It only rearranges the elements of its first input, or of all if it takes any number."""
RESHAPES = Trait(MOVES)
"""It gives the same elements in the same order another shape."""
REPEATERS = Trait()
"""Its output may be any number of copies of what it is given."""

BIT_EXACT = Trait()
"""It needs the very bits of its inputs, or none of them, so they are never widened."""
SHAPE_READERS = Trait(BIT_EXACT)
"""It reads only shapes. The planner evaluates it, so a native backend needs no kernel."""
QUANTIZERS = Trait()
"""It converts between real and stored numbers, by the scale and zero point that follow."""
DECODERS = Trait()
"""It unpacks weights. Folding computes it, however much they grow."""

JUMPS = Trait()
"""From floats to floats, it can turn the last bit of an input into a step, or into NaN."""
SAMPLERS = Trait()
"""It turns its further inputs into positions in its first, and so jumps with those."""
MIXING = Trait()
"""The rounding noise of any one input shows in its outputs."""
PRODUCTS = Trait(MIXING)
"""It sums products of its first two inputs."""
WEIGHTED = Trait(PRODUCTS)
"""Its further inputs are usually weights, which a backend packs, as integers if they are."""
WINDOWED = Trait()
"""Each element of its output may take a whole input's worth of arithmetic."""
