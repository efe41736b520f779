"""Jobs and pools that compute nothing, and are steered by the test."""

import ctypes
import threading
import time
from contextlib import contextmanager
from functools import partial

from manylane_workers import Host, Job, Pool, Progress

PATIENCE = 20
"""Seconds after which a wait counts as a hang."""


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.001)


class FakeLane:
    def __init__(self):
        self.pause = ctypes.c_int64()
        self.assists = 0

    def give_way(self):
        pass

    def assist(self):
        self.assists += 1
        time.sleep(0.0002)


class Quick(Job):
    def __init__(self, tenant, priority=1, timeout=None, log=None):
        super().__init__(tenant.queues[priority], timeout)
        self.finishes = 0
        self.threads = []
        self.log = [] if log is None else log

    def advance(self, slot, until_ns):
        self.threads.append(threading.current_thread())
        self.log.append(self)
        return Progress.FINISHED

    def finish(self):
        self.finishes += 1


class Endless(Quick):
    """Burns CPU until `stop` is set, and pauses when told to."""

    def __init__(self, *args, **keywords):
        super().__init__(*args, **keywords)
        self.stop = False
        self.running = False

    def advance(self, slot, until_ns):
        super().advance(slot, until_ns)
        self.running = True
        while not (self.stop or slot.pause.value or time.monotonic_ns() > until_ns):
            time.sleep(0)
        self.running = False
        return Progress.FINISHED if self.stop else Progress.PAUSED


class Stubborn(Quick):
    """Cannot pause: it keeps its slot until `release` is set."""

    def __init__(self, *args, **keywords):
        super().__init__(*args, **keywords)
        self.entered, self.release = threading.Event(), threading.Event()

    def advance(self, slot, until_ns):
        self.entered.set()
        assert self.release.wait(PATIENCE)
        return super().advance(slot, until_ns)


@contextmanager
def running_pool(slots):
    pool = Pool([FakeLane() for _ in range(slots)])
    host = Host([("worker", partial(pool.work, slot)) for slot in pool.slots])
    host.start()
    try:
        yield pool
    finally:
        pool.close()
    assert host.done.wait_blocking(PATIENCE)
    host.join()
