"""Lines of jobs, and a heap of tenants by virtual time. A change gives the new head or top."""

from __future__ import annotations

from manylane_workers.rules.state import NO_JOB, NO_TENANT, Job, Tenant


def appended(head: Job, job: Job) -> Job:
    """A line is a ring, so its last job comes before its first."""
    if not head:
        job.next = job.previous = job
        return job
    job.next, job.previous = head, head.previous
    job.previous.next = head.previous = job
    return head


def without(head: Job, job: Job) -> Job:
    if job.next is job:
        return NO_JOB
    job.previous.next, job.next.previous = job.next, job.previous
    return job.next if head is job else head


def lead(first: Tenant, second: Tenant) -> float:
    """How much more virtual time the first has used."""
    return (first.time - second.time) + (first.residue - second.residue)


def pushed(top: Tenant, tenant: Tenant) -> Tenant:
    tenant.left = tenant.right = NO_TENANT
    return _merged(top, tenant, NO_TENANT)


def pulled(top: Tenant, tenant: Tenant) -> Tenant:
    parent = tenant.parent
    rest = _merged(tenant.left, tenant.right, parent)
    if not parent:
        return rest
    if parent.left is tenant:
        parent.left = rest
    else:
        parent.right = rest
    return top


def after(tenant: Tenant, descends: bool) -> Tenant:
    """The next on a tour of the heap, which may leave out all that lies below this one."""
    if descends and (tenant.left or tenant.right):
        return tenant.left if tenant.left else tenant.right
    while tenant.parent and (tenant.parent.right is tenant or not tenant.parent.right):
        tenant = tenant.parent
    return tenant.parent.right if tenant.parent else NO_TENANT


def _merged(first: Tenant, second: Tenant, parent: Tenant) -> Tenant:
    """A skew heap: swapping the children along the way keeps paths logarithmic, on average."""
    top = NO_TENANT
    while first or second:
        if not first or (second and lead(first, second) > 0):
            first, second = second, first
        first.parent = parent
        if top:
            parent.left = first
        else:
            top = first
        if not second:
            break
        parent, first = first, first.right
        parent.right = parent.left
    return top
