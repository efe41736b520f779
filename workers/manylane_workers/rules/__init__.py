"""Who runs, where, and in what memory: the pool's decisions, as functions on shared records.

They have no clock, lock or thread. They are plain Python, which is how a simulation runs them, and
they keep to what a compiler can turn into machine code, which is how the pool runs them: numbers,
records, `if` and `while`. They allocate nothing, so lists and heaps are links between records.
"""
