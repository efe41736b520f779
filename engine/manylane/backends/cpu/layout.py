"""The memory that Python and the tape's machine code share, in 64-bit words."""

# A kernel's pointer parameter is `base << OFFSET_BITS | offset`, an offset from one of the run's
# bases. Weights never move, so theirs is base zero, which is address zero.
OFFSET_BITS = 48
ABSOLUTE_BASE, TAPE_BASE, ARENA_BASE, FIRST_ARRAY_BASE = range(4)

# A tape starts with a row for each step, and its parameters and small constants follow.
STEP_KERNEL, STEP_PARAMETERS, STEP_ITEMS, STEP_LAYER, STEP_WORDS = range(5)
MAX_ITEMS = (1 << 20) - 1

# A lane. Words that different threads write are 128 bytes apart.
PAUSE = 0  # set from Python, to make this lane's thread return
GIVE_WAY = 1  # set from Python: yield the core before each of so many items
OPEN = 16  # other lanes may join this lane's run
GUESTS = 17  # how many have
CLAIM = 32  # step << 40 | items taken from the front << 20 | items taken from the back
FINISHED = 33  # items of this step that are complete
STATUS = 48  # what a kernel that failed returned
ASSISTED_NS = 49
MARK_NS = 64  # when the time of this step started to count
POSITION = 80  # from here on, written by Python in one go: CLAIM as the run left it
STEP_COUNT = 81
SHARED = 82  # whether the run is worth joining
LAYER_TIMES = 83  # an array to add each layer's time to, or zero
ARRAY_COUNT = 84
BASES = 85  # arrays are given as objects, and replaced by the addresses of their data

CONTROL_BYTES = 4 << 20
SCRATCH_BYTES = 60 << 20
"""The scratch memory that one work item may use. Pages that are never touched cost nothing."""
LANE_BYTES = CONTROL_BYTES + SCRATCH_BYTES

FINISHED_RUN, FAILED_RUN = -1, -2
