"""How many cores this process may use."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from manylane.limits import MAX_THREADS
from manylane.runtime.options import check_count


def default_threads() -> int:
    if setting := os.environ.get("MANYLANE_THREADS", "").strip():
        number = int(setting) if setting.isdecimal() else setting
        return check_count("MANYLANE_THREADS", number, MAX_THREADS)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Rounded down, since a process that outruns its quota is frozen for the rest of the period.
    return max(1, math.floor(min(cores or 1, cgroup_quota(), MAX_THREADS)))


def cgroup_quota(root: Path = Path("/")) -> float:
    """The cores' worth of time allowed by this process's control group and those above it."""
    quota = math.inf
    for folder in _cgroup_folders(root):
        # A file that is absent, or says "max", sets no limit.
        with suppress(OSError, ValueError):
            allowed, period = map(int, (folder / "cpu.max").read_text().split())
            quota = min(quota, allowed / period)
        with suppress(OSError, ValueError):
            allowed = int((folder / "cpu.cfs_quota_us").read_text())
            if allowed > 0:
                quota = min(quota, allowed / int((folder / "cpu.cfs_period_us").read_text()))
    return quota


def _cgroup_folders(root: Path) -> Iterator[Path]:
    try:
        lines = os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):  # Version 2, or version 1.
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / folder
