"""What the attention kernels and their lowering agree on."""

from typing import NamedTuple

from manylane.backends.cpu.parameters import Floats, Int32s, Ints


class Strides(NamedTuple):
    """An operand of attention, in elements. A stride of zero broadcasts."""

    batch: int
    head: int
    row: int
    column: int


class Operands(NamedTuple):
    """K is [depth, keys] and V is [keys, width]. Q and y have a column stride of one."""

    q: Floats
    k: Floats
    v: Floats
    mask: Floats
    y: Floats
    q_at: Strides
    k_at: Strides
    v_at: Strides
    mask_at: Strides
    y_at: Strides


class Sizes(NamedTuple):
    """Each `group` of neighbouring heads shares one head of keys and of values."""

    batch: int
    heads: int
    queries: int
    keys: int
    depth: int
    width: int
    group: int = 1


class Scoring(NamedTuple):
    """What becomes of products, besides the mask.

    A `scale` of zero stands for one over the root of the depth.
    A sequence's queries are its last positions, unless it is shorter than they are. `lasts` has
    each one's last position. A `window` is how many keys a query sees, its own included. A sink is
    one more score for each head, which takes its share and weighs no value.
    """

    scale: float
    softcap: float = 0.0
    zero_nans: int = False
    lasts: Int32s = None
    causal: int = False
    window: int = 0
    sinks: Floats = None
    sink_stride: int = 0


class AttentionStep(NamedTuple):
    """`chunk` counts an item's queries, or if there are `partials`, its keys."""

    operands: Operands
    sizes: Sizes
    scoring: Scoring
    chunk: int
    partials: Floats = None


class Cache(NamedTuple):
    """`new` has rows that are `pitch` apart, and the others are laid out as `Appending` says."""

    new: Floats
    pitch: int
    past: Floats
    present: Floats


class Angles(NamedTuple):
    """Tables of `length` by `pairs`. Without `positions`, a row's is its place in the cache."""

    cos: Floats = None
    sin: Floats = None
    length: int = 0
    pairs: int = 0
    interleaved: int = False
    positions: Ints = None
    pitch: int = 0
    counts_on: int = False
    """Whether all sequences count on from the very first of the positions."""


class Appending(NamedTuple):
    """`added` of each sequence's queries bring keys. The caches go from `before` to `after`."""

    added: int
    before: int
    after: int
    past_at: Strides
    present_at: Strides


class AppendStep(NamedTuple):
    q: Floats
    pitch: int
    turned: Floats
    keys: Cache
    values: Cache
    lasts: Int32s
    sizes: Sizes
    layout: Appending
    angles: Angles
    items: int
