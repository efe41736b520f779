"""The compiler's process, from the outside.

Compiling holds the GIL for seconds and importing Numba costs 100 MB, so neither happens in the
application. The child is started when a kernel is missing, and leaves when it has been idle.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import threading
from contextlib import suppress

from manylane.backends.cpu.isa import Target
from manylane.errors import InternalError, ManylaneError

_IDLE_SECONDS = 5
_HEADER = re.compile(rb"\[(true|false), \d+\]\n")


class Compiler:
    """Compiles for one target, one request at a time."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._process: subprocess.Popen[bytes] | None = None
        self._status = 0
        self._lock = threading.Lock()
        self._farewell: threading.Timer | None = None

    def compile(self, request: str) -> bytes:
        """The cache entry for a request: a line of JSON, then object code."""
        with self._lock:
            if self._farewell:
                self._farewell.cancel()
            try:
                # One that was killed, say for want of memory, may do better a second time.
                reply = self._ask(request) or self._ask(request)
            except BaseException:
                self._stop()  # an answer may be half read
                raise
            self._farewell = threading.Timer(_IDLE_SECONDS, self._dismiss)
            self._farewell.daemon = True
            self._farewell.start()
        if reply is None:
            raise InternalError(f"the kernel compiler ended with status {self._status}")
        succeeded, answer = reply
        if not succeeded:
            raise InternalError(f"kernel {request} did not compile:\n{answer.decode()}")
        return answer

    def _ask(self, request: str) -> tuple[bool, bytes] | None:
        """None if the child has ended without a whole answer."""
        try:
            self._process = process = self._process or self._start()
        except OSError as error:
            raise ManylaneError(f"the kernel compiler cannot be started: {error}") from None
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(request.encode() + b"\n")
            process.stdin.flush()
        # A start-up script of the user's may have printed something first.
        if header := next(filter(None, map(_HEADER.search, process.stdout)), None):
            succeeded, size = json.loads(header[0])
            if len(answer := process.stdout.read(size)) == size:
                return succeeded, answer
        self._status = process.wait()
        self._stop()
        return None

    def _start(self) -> subprocess.Popen[bytes]:
        inherited = {key: value for key, value in os.environ.items() if key[:6] != "NUMBA_"}
        settings = {
            "MANYLANE_TARGET": json.dumps(self._target),
            "NUMBA_OPT": "0",  # the compiler optimizes once, after everything is inlined
            "OPENBLAS_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        }
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "manylane.backends.cpu.toolchain.compiler"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=inherited | settings,
            start_new_session=True,  # Ctrl-C is the application's; the child ends with its input
        )

    def _dismiss(self) -> None:
        with self._lock:
            self._stop()

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:  # closing flushes a request that was not read
                process.kill()
