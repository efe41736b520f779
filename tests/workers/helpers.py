"""Jobs and pools that compute nothing, and are steered by the test."""

import threading
import time
from contextlib import contextmanager
from functools import partial

from manylane.backends.cpu.toolchain.linker import link
from manylane.executable.layout import ASSIST, PAUSE, SERVE
from manylane.vm import Crew
from manylane_workers import Host, Job, Pool
from manylane_workers.rules import state
from manylane_workers.rules.state import FINISHED, NEVER, PAUSED

PATIENCE = 20
"""Seconds after which a wait counts as a hang."""


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.001)


class Quick(Job):
    """Its pool has accepted it."""

    def __init__(self, pool, tenant, priority=1, timeout=None, log=None):
        now = time.monotonic_ns()
        deadline = NEVER if timeout is None else now + int(timeout * 1e9)
        super().__init__(tenant.queue_addresses[priority], 0, 0, now, deadline, NEVER)
        self.pool, self.tenant, self.finishes, self.threads = pool, tenant, 0, []
        self.log = [] if log is None else log
        with pool.lock:
            pool.accept(self, tenant.pending)

    def advance(self, lane, until_ns, borrowed):
        self.threads.append(threading.current_thread())
        self.log.append(self)
        return FINISHED

    def finish(self):
        self.finishes += 1


class Endless(Quick):
    """Burns CPU until `stop` is set, and pauses when told to."""

    stop = running = False

    def advance(self, lane, until_ns, borrowed):
        super().advance(lane, until_ns, borrowed)
        self.running = True
        while not (self.stop or lane.words[PAUSE] or time.monotonic_ns() > until_ns):
            time.sleep(0)
        self.running = False
        return FINISHED if self.stop else PAUSED


class Stubborn(Quick):
    """Cannot pause: it keeps its slot until `release` is set."""

    def __init__(self, *args, **keywords):
        super().__init__(*args, **keywords)
        self.entered, self.release = threading.Event(), threading.Event()

    def advance(self, lane, until_ns, borrowed):
        self.entered.set()
        assert self.release.wait(PATIENCE)
        return super().advance(lane, until_ns, borrowed)


@contextmanager
def running_pool(slots, is_green=False):
    pool = Pool(slots, state.Account())
    pool.power(*link([SERVE, ASSIST]), Crew(slots).lanes + Crew(1).lanes, is_green)
    lives = [("worker", partial(pool.work, index)) for index in range(slots)]
    host = Host(lives, lambda _: pool.release())
    host.start()
    try:
        yield pool
    finally:
        pool.close()
    assert host.done.wait_blocking(PATIENCE)
    host.join()
