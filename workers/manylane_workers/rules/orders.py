"""What Python can ask of the machine code: `serve(order, board, subject, value)`.

It takes the board's mutex, applies the rules, and sounds the bells. Only `WORK` and `BORROW` take
long. Records are given and returned as their addresses.
"""

WORK = 0
"""Ends a slot's slice with the progress `value`, if it has one, and does its worker's work.

It gives a job that Python must advance, or zero: the pool has closed, the slot was borrowed, or
the worker is to sleep and its bell is a pipe. With `AWAKEN` it first waits for that bell.
"""
AWAKEN = -1
BORROW = 1
"""Runs a slice of a job on the caller's thread, or queues it. Gives the slot if Python must.

`value` marks the slot as its `borrower`.
"""
BORROW_NATIVELY = 2
"""The same, but it queues a job that needs Python."""
JUMP = 3
"""The same, but it takes only the spare slot."""
SUBMIT = 4
STOP = 5
"""`value` is the verdict."""
RECRUIT = 6
WATCH = 7
"""Gives a job the bell `value`, and says whether it has ended already."""
COLLECT = 8
"""Moves the ended jobs behind any that Ctrl-C has left in `collected`, and gives the first.

A bell that is given with it is heard, and its pipe is read.
"""
RING = 9
CHARGE = 10
"""Charges a tenant `value` nanoseconds. Says whether it is ahead of another that waits."""
REWEIGH = 11
"""`value` is the address of a tenant that has the new stride."""
LEND = 12
"""`value` is an arena on offer, or zero. Gives the account that has no room, or zero."""
TAKE_BACK = 13
RETIRE = 14
MARK = 15
EVICT = 16
"""Marks a residence as not resident, unless it is pinned. Says whether it did."""
RECALL = 17
"""Leaves a job that is queued for its first slice to Python after all. Says whether it did."""
CLOSE = 18
RESTORE = 19
"""Marks a residence as resident. The mutex makes its weights visible to whoever sees the mark."""
