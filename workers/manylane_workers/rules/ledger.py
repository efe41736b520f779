"""Lending memory to jobs, within their tenant's budget and the total.

A job's *lease* pins its weights, and gives it an arena and the right to some extra bytes. Only what
is at hand is lent here. Making more room, which takes system calls, is for the pool's user.

Weights and arenas never pass a budget. Extra bytes may, for one job at a time, unless the account
is strict. A small job does not wait for the extra bytes of others.
"""

from __future__ import annotations

from manylane_workers.rules.state import NO_ACCOUNT, NO_ARENA, Account, Arena, Job, Ledger

SMALL_BYTES = 256 << 10


def admits(ledger: Ledger, job: Job) -> bool:
    """Whether a job that holds nothing may ask for a lease."""
    barred = ledger.total.barred or job.account.barred or job.residence.account.barred
    return job.residence.resident and not barred


def needs_no_python(ledger: Ledger, job: Job, now_ns: int) -> bool:
    """Whether machine code can advance a job now. If so, it has its lease."""
    if not job.step:
        return False
    if job.leased_ns:
        return job.residence.resident
    return admits(ledger, job) and not lend(ledger, job, NO_ARENA, now_ns)


def lend(ledger: Ledger, job: Job, offered: Arena, now_ns: int) -> Account:
    """Makes a job's lease what it needs now, or else gives the account that has no room.

    If it needs another arena, that is the one `offered`, or without an offer an idle one.
    """
    arena = NO_ARENA
    if job.arena_bytes > (job.arena.size if job.arena else 0):
        _shelve(ledger, job, now_ns)
        arena = offered if offered else _find_idle(ledger, job.arena_bytes)
        if not arena:
            return ledger.total
    if arena or not job.leased_ns or job.extra_bytes > job.extra_lent:
        moved = arena.size if arena and arena.account is not job.account else 0
        if not _has_room(job.account, job, moved):
            return job.account
        if not _has_room(ledger.total, job, arena.size if arena and not arena.account else 0):
            return ledger.total
    if arena:
        retire(ledger, arena)
        job.arena, arena.account = arena, job.account
        _count_arena(ledger, arena, arena.size, arena.size)
    if not job.leased_ns:
        job.leased_ns = now_ns
        _count_lease(ledger, job, 1)
    _set_extra(ledger, job, job.extra_bytes)
    return NO_ACCOUNT


def take_back(ledger: Ledger, job: Job, now_ns: int) -> None:
    if job.leased_ns:
        _shelve(ledger, job, now_ns)
        _set_extra(ledger, job, 0)
        _count_lease(ledger, job, -1)
        job.leased_ns = 0


def retire(ledger: Ledger, arena: Arena) -> bool:
    """Takes an arena off the books, if it is idle."""
    before, each = NO_ARENA, ledger.idle
    while each and each is not arena:
        before, each = each, each.next
    if not each:
        return False
    if before:
        before.next = arena.next
    else:
        ledger.idle = arena.next
    _count_arena(ledger, arena, -arena.size, 0)
    arena.account = NO_ACCOUNT
    return True


def suits(size: int, wanted: int) -> bool:
    """A job is charged for all of its arena, so a far larger one will not do."""
    return wanted <= size <= max(2 * wanted, SMALL_BYTES)


def mark(account: Account, now_ns: int) -> None:
    """From now on `elders` counts down the leases that there are."""
    account.elders, account.marked_ns = account.leases, now_ns


def _has_room(account: Account, job: Job, arena_bytes: int) -> bool:
    free = account.budget - account.weights - account.arenas - arena_bytes
    if free < 0:
        return False
    if job.arena_bytes + job.extra_bytes <= SMALL_BYTES:
        return True
    if account.aside + account.extra - job.extra_lent + job.extra_bytes <= free:
        return True
    is_alone = account.heavy == (job.extra_lent > SMALL_BYTES)
    return job.may_overdraw and is_alone and not account.strict


def _find_idle(ledger: Ledger, nbytes: int) -> Arena:
    arena = ledger.idle
    while arena and not suits(arena.size, nbytes):
        arena = arena.next
    return arena


def _shelve(ledger: Ledger, job: Job, now_ns: int) -> None:
    arena, job.arena = job.arena, NO_ARENA
    if arena:
        _count_arena(ledger, arena, 0, -arena.size)
        arena.idle_ns, arena.next, ledger.idle = now_ns, ledger.idle, arena


def _count_arena(ledger: Ledger, arena: Arena, charged: int, lent: int) -> None:
    for account in (ledger.total, arena.account):
        account.arenas += charged
        account.lent += lent


def _set_extra(ledger: Ledger, job: Job, nbytes: int) -> None:
    for account in (ledger.total, job.account):
        account.extra += nbytes - job.extra_lent
        account.heavy += int(nbytes > SMALL_BYTES) - int(job.extra_lent > SMALL_BYTES)
    job.extra_lent = nbytes


def _count_lease(ledger: Ledger, job: Job, change: int) -> None:
    residence = job.residence
    for account in (ledger.total, job.account, residence.account):
        account.leases += change
        if change < 0 and job.leased_ns <= account.marked_ns:
            account.elders -= 1
    residence.pins += change
    if residence.pins == (change > 0):
        residence.account.pinned += change * residence.own_bytes
        ledger.total.pinned += change * residence.total_bytes
