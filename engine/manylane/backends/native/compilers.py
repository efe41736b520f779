"""The processes that compile kernels.

Compiling holds the GIL for seconds and importing Numba costs 100 MB, so neither happens in the
application. Guarantees:

- A child starts only when a job waits for one, and no more start than the largest `allow` says.
- A child ends when it has been idle, when the last `allow` is withdrawn, or when this process dies.
- A fork of this process has none of its jobs or children, and starts its own.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from manylane.errors import InternalError, ManylaneError

_IDLE_SECONDS = 5
_WATCH_SECONDS = 0.1


class Command(NamedTuple):
    """A module that calls `serve`, and the variables that it is run with."""

    module: str
    environment: tuple[tuple[str, str], ...]


class Job(NamedTuple):
    """`finish` is given the answer, on the thread that waited for it. Equal jobs are done once."""

    command: Command
    request: str
    finish: Callable[[bytes], None]


def allow(owner: Hashable, cores: int) -> None:
    """Lets so many children compile at once, until `withdraw`. Without any, there is one."""
    with _lock:
        _allowances[owner] = cores


def withdraw(owner: Hashable) -> None:
    """If it was the last, no child or thread is left on return, and all jobs are cancelled."""
    global _pool
    with _lock:
        if _allowances.pop(owner, None) is None or _allowances:
            return
        ending, _pool = _pool, _Pool()
        threads = ending.close()
    for thread in threads:
        thread.join()


def submit(job: Job) -> Future[None]:
    with _lock:
        return _pool.submit(job)


def serve(build: Callable[[str], bytes]) -> None:
    """The life of a child."""
    from multiprocessing.connection import Connection

    descriptor, parent = map(int, sys.argv[1:])

    def watch() -> None:
        """The pipe would not tell: a compilation takes seconds, and a fork may hold it open."""
        while os.getppid() == parent:
            time.sleep(_WATCH_SECONDS)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
    with Connection(descriptor) as pipe, suppress(EOFError, ConnectionError):
        while request := pipe.recv():
            answer: bytes | str
            try:
                answer = build(request)
            except Exception:
                answer = traceback.format_exc()
            pipe.send(answer)


class _Child:
    def __init__(self, command: Command) -> None:
        from multiprocessing import Pipe  # which a warm start does not need

        self.command, (self.pipe, theirs) = command, Pipe()
        inherited = {key: value for key, value in os.environ.items() if key[:6] != "NUMBA_"}
        path = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        with theirs:
            try:
                self.process = subprocess.Popen(
                    [_python(), "-P", "-m", command.module, str(theirs.fileno()), str(os.getpid())],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    env=inherited | path | dict(command.environment),
                    start_new_session=True,  # Ctrl-C is the application's
                )
            except OSError as error:
                raise ManylaneError(f"the kernel compiler cannot be started: {error}") from None

    def ask(self, request: str) -> bytes:
        self.pipe.send(request)
        answer: bytes | str = self.pipe.recv()
        if isinstance(answer, str):
            raise InternalError(f"kernel {request} did not compile:\n{answer}")
        return answer

    def stop(self) -> int:
        self.process.kill()
        self.pipe.close()
        return self.process.wait()


class _Pool:
    """A thread for each child. Its state is guarded by `_lock`, as is the start of a child."""

    def __init__(self) -> None:
        self._futures: dict[Job, Future[None]] = {}
        self._waiting: deque[Job] = deque()
        self._threads: set[threading.Thread] = set()
        self._children: dict[threading.Thread, _Child] = {}
        self._news, self._is_closed = threading.Condition(_lock), False

    def submit(self, job: Job) -> Future[None]:
        if job not in self._futures:
            wanted = min(len(self._futures) + 1, max(_allowances.values(), default=1))
            if len(self._threads) < wanted:
                thread = threading.Thread(target=self._work, name="manylane compiler", daemon=True)
                thread.start()
                self._threads.add(thread)
            self._futures[job] = Future()
            self._waiting.append(job)
            self._news.notify()
        return self._futures[job]

    def close(self) -> list[threading.Thread]:
        self._is_closed = True
        while self._waiting:
            self._futures.pop(self._waiting.pop()).cancel()
        for child in self._children.values():
            child.process.kill()
        self._news.notify_all()
        return [*self._threads]

    def _work(self) -> None:
        while job := self._next():
            error = None
            try:
                job.finish(self._compile(job))
            except Exception as raised:
                error = raised
            with _lock:
                future = self._futures.pop(job)
            if error:
                future.set_exception(error)
            else:
                future.set_result(None)

    def _next(self) -> Job | None:
        with _lock:
            self._news.wait_for(lambda: self._waiting or self._is_closed, _IDLE_SECONDS)
            if self._waiting:
                return self._waiting.popleft()
            self._stop_child()
            self._threads.remove(threading.current_thread())
            return None

    def _compile(self, job: Job) -> bytes:
        for _ in range(2):  # One that was killed, say for want of memory, may do better next time.
            child = self._child_for(job.command)
            with suppress(EOFError, OSError):
                return child.ask(job.request)
            with _lock:
                status = self._stop_child()
        if self._is_closed:
            raise CancelledError
        raise InternalError(f"the kernel compiler ended with status {status}")

    def _child_for(self, command: Command) -> _Child:
        thread = threading.current_thread()
        with _lock:
            if self._is_closed:
                raise CancelledError
            if thread not in self._children or self._children[thread].command != command:
                self._stop_child()
                self._children[thread] = _Child(command)
            return self._children[thread]

    def _stop_child(self) -> int | None:
        child = self._children.pop(threading.current_thread(), None)
        return child.stop() if child else None


def _python() -> str:
    """In a program that embeds Python, such as uWSGI, `sys.executable` is that program."""
    if Path(sys.executable or "").name.lower().startswith("python"):
        return sys.executable
    name = f"python{sys.version_info.major}.{sys.version_info.minor}{sys.abiflags}"
    homes = os.pathsep.join(f"{each}/bin" for each in (sys.exec_prefix, sys.base_exec_prefix))
    return shutil.which(name, path=homes) or name


def _forget_after_fork() -> None:
    global _pool
    _allowances.clear()
    _pool = _Pool()
    _lock.release()


_lock = threading.Lock()
_allowances: dict[Hashable, int] = {}
_pool = _Pool()
# A fork waits while a child starts, or it would keep that child's ends of the pipes open.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_forget_after_fork
)
