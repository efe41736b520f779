"""The runtime: loaded networks, their requests, and the memory that they share.

`runtime.Runtime` and `network.Network` are the public faces of `core.Core`, which owns the threads.
A `request.Request` is a job for the pool of `manylane_workers`, which lends it the memory that is
at hand. `memory.Memory` makes room for more, over `weights.WeightStore` and `arenas.Arenas`.
"""
