"""The memory that Python and machine code share: blueprints, plans, tasks, lanes and meters."""

ROUTINES = SERVE, PLAN, ADVANCE, ASSIST = "serve", "plan", "advance", "assist"
"""What every linker provides besides kernels: the pool, the planner and the tape's walker."""
ALLOCATOR = "malloc", "calloc", "realloc", "free"
"""The routines that count NumPy's memory."""

# A kernel's pointer parameter is `base << OFFSET_BITS | offset`, an offset from one of the run's
# bases. Weights and code never move, so theirs is base zero, which is address zero.
OFFSET_BITS = 48
ABSOLUTE_BASE, TAPE_BASE, ARENA_BASE, FIRST_ARRAY_BASE = range(4)
MOST_ARRAYS = (1 << 63 - OFFSET_BITS) - FIRST_ARRAY_BASE
ALIGNMENT = 64

# A blueprint's tables have rows of int32. Registers are numbered: the arguments, the constants, and
# the result of each operation. A patch or a pointer is written only if its register WHEN is true.
CODE, FIRST, SECOND, THIRD, OPERATION_FIELDS = range(5)
# Bytes at POSITION in the words become the low WIDTH bytes of the register VALUE.
WHEN, POSITION, VALUE, WIDTH, PATCH_FIELDS = range(5)
# The word at POSITION becomes the place of BUFFER, plus the register VALUE.
BUFFER, POINTER_FIELDS = 3, 4
# SIZE is a register. NUMBER is a position among the run's arrays, the weights or the kernels, or
# for the arena a position among the neighbours: the COUNT buffers that live alongside this one.
STORAGE, SIZE, NUMBER, COUNT, BUFFER_FIELDS = range(5)
INPUT, OUTPUT, ARENA, WEIGHT, KERNEL = range(5)
CROWDED = -1  # as a COUNT: it shares its bytes with no other buffer

# A step calls a kernel for each of its items, and does that for each of its laps in turn. In a
# blueprint the kernel is a buffer, and items and laps are registers. A plan has rows of int64 for
# the steps that have work, whose TURN counts all earlier laps, and a last one of no laps.
# If the register JOINS is true, one call of the kernel can do an item for a whole party.
STEP_KERNEL, STEP_PARAMETERS, STEP_ITEMS, STEP_LAPS, STEP_LAYER, STEP_JOINS, STEP_FIELDS = range(7)
STEP_TURN, STEP_NUMBER, STEP_WORDS = range(STEP_FIELDS, STEP_FIELDS + 3)
ITEM_BITS = 20
MAX_ITEMS = (1 << ITEM_BITS) - 1

# The planner is given an address and a number of rows for each table, in this order...
TABLES = [
    "constants",
    "operations",
    "checks",
    "buffers",
    "neighbours",
    "words",
    "patches",
    "pointers",
    "steps",
    "places",
]
CONSTANTS, OPERATIONS, CHECKS, BUFFERS, NEIGHBOURS, WORDS, PATCHES, POINTERS, STEPS, PLACES = range(
    0, 20, 2
)
# ...and then where the parts of a plan begin, in words. A plan starts with the registers.
ARGUMENT_COUNT, TAPE_AT, STEPS_AT, SCRATCH_AT = range(20, 24)
SCRATCH_PER_BUFFER = 4  # words, after which come a byte for each register

# A task: a walk over a plan, which any lane can take up. Its arrays are given as objects, since
# reading their data pointers in machine code is ten times quicker than asking NumPy for them.
RESUME = 0  # CLAIM as the walk left it
FIRST_STEP = 1
TAPE = 2
SHARED = 3  # whether the walk is worth joining
TIMES = 4  # an array to add each layer's time to, or zero
ARENA_START = 5
FOLLOWER = 6  # the next task of its convoy, or zero
ENDING = 7  # how its last stretch ended
FAILED_STEP = 8
FAILED_STATUS = 9
ARRAY_COUNT = 10
ARRAYS = 11
ARRAY_DATA_WORD = object.__basicsize__ // 8  # NumPy's ABI: the data pointer follows the header

# A lane. Words that different threads write are 128 bytes apart.
PAUSE = 0  # set by the pool, to make this lane's thread return
GIVE_WAY = 1  # set by the pool: yield the core before each of so many items
INDEX = 2  # its place in its crew
CREW_SIZE = 3
OPEN = 16  # other lanes may join this lane's run
GUESTS = 17  # how many have
ASSISTED_NS = 18
WALKING = 32  # how many of its tasks have neither finished nor failed
SEAT_COUNT = 33
SEATS = 48

# A seat: where a lane has got to with one task.
CLAIM = 0  # turn << 40 | items taken from the front << 20 | items taken from the back
FINISHED = 1  # items of this turn that are complete
STEP = 2  # the address of the row of the step that this turn belongs to
STATUS = 16  # what a kernel that failed returned
MARK_NS = 32  # when the time of this step started to count
LAYER_TIMES = 48  # the data of the task's TIMES
BASES = 49
SEAT_WORDS = 80 + (1 << 63 - OFFSET_BITS)

# A party: the members of a convoy for which a thread does one item. It lies just before the lane's
# scratch memory. Each member has two words, its kernel's parameters and its bases.
PARTY_SIZE = 0
BACKWARDS = 1  # whether the thread's next item is the one before this
KEEPER = 2  # which step the lane's kept memory is of. Zeroed as a thread takes up other runs.
MEMBERS = 3
PARTY_BYTES = 512

CONTROL_BYTES = 6 << 20
"""Enough for the largest convoy's seats."""
SCRATCH_BYTES = 60 << 20
"""The scratch memory that one work item may use. Pages that are never touched cost nothing."""
KEPT_BYTES = 2 << 20
"""Memory after the scratch, in which one item can leave something for the next."""
LANE_BYTES = CONTROL_BYTES + SCRATCH_BYTES + KEPT_BYTES

PAUSED_RUN, FINISHED_RUN, FAILED_RUN, OVERLAPPING_RUN = range(4)
OVERLAPS = 2
"""The status of a kernel that would have to change an input which its output extends in place.

The run must begin again, with outputs of their own. The status of a fault is odd.
"""

# A meter: the allocator that it wraps, as NumPy lays one out, and then its own words. METER_ASK is
# a function that is told how much is wanted in all, and may raise METER_LIMIT.
INNER_CONTEXT, INNER_MALLOC, INNER_CALLOC, INNER_REALLOC, INNER_FREE = range(5)
METER_USED, METER_LIMIT, METER_ASK, METER_ROUND, METER_UNPOOLS, METER_WORDS = range(5, 11)
UNPOOLED_BYTES = 256 << 10
"""A meter that unpools gives the pages of an array so large back to the system as it is freed."""
