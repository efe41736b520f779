"""A pool of threads that shares CPU time fairly between tenants.

It knows jobs that can be paused, tenants, priorities and sizes in bytes, and nothing of what the
jobs compute. It is a part of Manylane's inside, not of its public interface.
"""

from manylane_workers.errands import Errand, Errands
from manylane_workers.host import Host
from manylane_workers.jobs import Job, Tenant
from manylane_workers.keeper import Keeper
from manylane_workers.pool import Pool
from manylane_workers.waiting import Latch

__all__ = ["Errand", "Errands", "Host", "Job", "Keeper", "Latch", "Pool", "Tenant"]
