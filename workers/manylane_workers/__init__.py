"""A pool of threads that shares CPU time fairly between tenants.

It knows jobs that can be paused, tenants and priorities, and nothing of what the jobs compute.
It is a part of Manylane's inside, not of its public interface.
"""

from manylane_workers.host import Chore, Chores, Host
from manylane_workers.jobs import NEVER, Cancelled, Job, Progress, QueueFull, TimedOut
from manylane_workers.policy import Queue, Tenant
from manylane_workers.pool import Pool
from manylane_workers.slots import Slot
from manylane_workers.waiting import Latch, checkpoint

__all__ = [
    "NEVER",
    "Cancelled",
    "Chore",
    "Chores",
    "Host",
    "Job",
    "Latch",
    "Pool",
    "Progress",
    "Queue",
    "QueueFull",
    "Slot",
    "Tenant",
    "TimedOut",
    "checkpoint",
]
