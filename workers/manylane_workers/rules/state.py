"""All that the pool knows. Its mutex guards every field that is not said to be Python's."""

from __future__ import annotations

from manylane_workers.rules.records import Record, no, record

NEVER = (1 << 63) - 1
"""A deadline that does not come, or a budget that is not reached."""

NEW, QUEUED, RUNNING, WAITING, ENDED = range(5)
"""A job's states. One that is WAITING lacks memory, and has given up its slot."""
SUCCEEDED, FAILED, TIMED_OUT, STOPPED = range(4)
"""A job's verdicts."""
PAUSED, FINISHED, BROKEN, BLOCKED, PROVIDED = range(5)
"""How a slice of a job can end. With the last, Python leaves the rest of it to machine code."""
ASLEEP, CALLED, BUSY, ASSISTING = range(4)
"""A slot's states."""


@record
class Job(Record):
    """Work that one thread at a time advances, and that can be paused."""

    queue: Queue
    account: Account
    residence: Residence
    submitted_ns: int
    deadline_ns: int
    expected_ns: int
    """What jobs like it have taken. Others may be kept waiting on the strength of it."""
    arena_bytes: int
    extra_bytes: int
    """What it needs besides an arena, and gets from the system by itself."""
    step: int
    """The machine code that advances `task`. Without it, Python advances the job."""
    task: int
    parallel: bool
    """Whether other slots could speed it up."""
    crowded: bool
    """Whether more are likely to follow at once."""
    may_overdraw: bool
    stretches: int
    """If not zero, where to write the slot, start and end of its first MAX_STRETCHES slices."""
    bell: Bell
    unbilled_ns: int
    """CPU time that is charged with its next slice."""
    route: int
    """Jobs with the same one, unless it is zero, are about to read the same weights."""
    burden_ns: int
    """What a job with a route adds to a convoy's time, on a slow machine."""

    state: int
    is_started: bool
    resumed: bool
    slot: Slot
    next: Job
    previous: Job
    follower: Job
    """The next in its convoy, for this slice."""
    progress: int
    """How this slice has ended for it."""
    company: int
    """The size of the largest convoy that it was in."""
    arena: Arena
    extra_lent: int
    leased_ns: int
    """When it got its memory, or zero if it holds none."""
    verdict: int
    started_ns: int
    ended_ns: int
    active_ns: int
    cpu_ns: int
    slices: int


MAX_STRETCHES = 256
HISTORY_SLICES = 4096


@record
class Queue(Record):
    """The jobs of one tenant at one priority. Higher numbers are more urgent."""

    tenant: Tenant
    priority: int
    lower: Queue
    fresh: Job
    paused: Job
    started: int
    """Jobs that are running, paused or waiting."""
    is_ready: bool
    """Whether it has a job for a slot."""
    owed_ns: float
    """Reserved time that it has waited for and not had."""


@record
class Tenant(Record):
    highest: Queue
    stride: float
    """The virtual time that a nanosecond costs it: one over its weight."""
    time: float
    residue: float
    """What `time` has lost to rounding."""
    cpu_ns: int
    ready_queues: int
    parent: Tenant
    left: Tenant
    right: Tenant


@record
class Policy(Record):
    slots: int
    first: Tenant
    """The top of the heap of tenants that have a queue ready."""
    floor: Tenant
    """Only its virtual time is used: the least that anyone starts from."""
    ready_queues: int
    backlog_ns: int
    """About how long the jobs that have not started will take."""


@record
class Account(Record):
    """The memory of a tenant, or of all together. The first five fields are Python's."""

    budget: int
    strict: bool
    barred: bool
    """Whether no job may start, since one has waited too long for room."""
    weights: int
    aside: int
    """What is held for others than jobs, such as loads."""
    arenas: int
    """Those that its jobs hold, and idle ones that they were the last to use."""
    lent: int
    """The arenas that its jobs hold."""
    extra: int
    heavy: int
    """How many jobs hold more than a little extra."""
    pinned: int
    """Weights that jobs are using."""
    leases: int
    elders: int
    """How many of the leases are older than `marked_ns`."""
    marked_ns: int


@record
class Residence(Record):
    """Weights that can be evicted, unless a job has pinned them."""

    account: Account
    resident: bool
    own_bytes: int
    total_bytes: int
    """What they added to their own account and to the total. Both are Python's."""
    pins: int


@record
class Arena(Record):
    start: int
    size: int
    account: Account
    idle_ns: int
    """Since when it has been idle."""
    next: Arena


@record
class Ledger(Record):
    total: Account
    idle: Arena
    """The most recently used is first."""


@record
class Bell(Record):
    """Wakes whoever waits, by releasing `lock`, or else by writing to a pipe."""

    lock: int
    write_end: int
    read_end: int
    rung: bool
    """It is not rung again until it has been heard."""
    rung_ns: int
    next: Bell


@record
class Lane(Record):
    """The first words of the memory in which a slot's work is done. Running jobs watch them."""

    pause: int
    give_way: int
    """How many times to offer the core to other threads."""


@record
class Slot(Record):
    """A permit to use a core. Its worker sleeps while a caller borrows it."""

    index: int
    lane: Lane
    bell: Bell
    next: Slot
    next_asleep: Slot
    state: int
    job: Job
    borrower: int
    """Zero, unless a caller has borrowed it."""
    is_native: bool
    """Whether this slice needs no Python."""
    contested: bool
    """Whether its job had rivals when it began this slice."""
    began_ns: int
    until_ns: int
    members: int
    burden_ns: int
    """The size and the whole burden of the convoy that `job` leads."""
    last_queue: Queue
    lingers: bool
    recruitments: int


@record
class Board(Record):
    policy: Policy
    ledger: Ledger
    slots: Slot
    spare: Slot
    """It has no worker, and is not among `slots`. Callers borrow it for urgent short jobs."""
    asleep: Slot
    called: int
    """Workers that are about to look for a job. Each passes the call on if it leaves any."""
    recruitments: int
    latest_ns: int
    """The last time that was read under the mutex."""
    last_route: int
    """Each slice gives its jobs a new route, counting down from zero."""
    history: int
    """If not zero, a ring of the latest HISTORY_SLICES slices: each one's tenant, start and end."""
    slices: int
    slice_ns: int
    long_slice_ns: int
    ended: Job
    last_ended: Job
    collected: Job
    """Python's: ended jobs that it has taken and not yet finished."""
    ringing: Bell
    """Those to sound once the mutex is released."""
    closed: bool
    mutex: int
    assist: int
    """The machine code with which a lane joins the jobs of others."""


NO_JOB, NO_QUEUE, NO_TENANT, NO_SLOT = no(Job), no(Queue), no(Tenant), no(Slot)
NO_ACCOUNT, NO_RESIDENCE, NO_ARENA = no(Account), no(Residence), no(Arena)
NO_BELL, NO_BOARD = no(Bell), no(Board)
