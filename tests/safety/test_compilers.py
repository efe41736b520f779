"""The compiler's processes: how many there are, when they end, and what happens if they fail."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import CancelledError
from pathlib import Path

import pytest

from manylane import InternalError, ManylaneError
from manylane.backends.native import compilers
from tests.runtime.helpers import run_program

STAND_IN = """
import os, time
from pathlib import Path
from manylane.backends.native.compilers import serve

print("A start-up script may print.")

def build(request):
    exec(request)
    return str(os.getpid()).encode()

serve(build)
"""


@pytest.fixture
def ask(tmp_path, monkeypatch):
    """Has a child of a new pool run a statement. Gives the future, and a list for its pid."""
    (tmp_path / "stand_in.py").write_text(STAND_IN)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(compilers, "_pool", compilers._Pool())
    monkeypatch.setattr(compilers, "_allowances", {"test": 1})

    def submit(statement):
        pids = []
        job = compilers.Job(
            compilers.Command("stand_in", ()), statement, lambda pid: pids.append(int(pid))
        )
        return compilers.submit(job), pids

    yield submit
    compilers.withdraw("test")


def pid_of(asked):
    future, pids = asked
    future.result(60)
    return pids[0]


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_as_many_compile_at_once_as_are_allowed(ask):
    compilers.allow("test", 3)
    meet = "Path(f'{os.getpid()}.here').touch()\nwhile len([*Path().glob('*.here')]) < 3: pass"
    assert len({*map(pid_of, [ask(meet) for _ in range(9)])}) == 3


def test_the_last_to_withdraw_ends_them_and_cancels_their_jobs(ask):
    compilers.allow("other", 1)
    pid = pid_of(ask("pass"))
    futures = [ask("Path('begun').touch(); time.sleep(600)")[0] for _ in range(2)]
    wait_until(Path("begun").exists)
    compilers.withdraw("other")
    assert is_running(pid)
    compilers.withdraw("test")
    assert not is_running(pid)
    for future in futures:
        with pytest.raises(CancelledError):
            future.result(0)
    compilers.allow("test", 1)
    assert pid_of(ask("pass")) != pid


def test_an_idle_one_leaves(ask, monkeypatch):
    monkeypatch.setattr(compilers, "_IDLE_SECONDS", 0.01)
    pid = pid_of(ask("pass"))
    wait_until(lambda: not is_running(pid))
    assert pid_of(ask("pass")) != pid


def test_one_death_is_forgiven(ask):
    os.kill(pid_of(ask("pass")), signal.SIGKILL)
    assert pid_of(ask("pass"))
    assert pid_of(ask("if not Path('died').exists(): Path('died').touch(); os._exit(3)"))
    with pytest.raises(InternalError, match="ended with status 3"):
        pid_of(ask("os._exit(3)"))


def test_an_error_is_reported_and_the_child_goes_on(ask):
    pid = pid_of(ask("pass"))
    with pytest.raises(InternalError, match="ZeroDivisionError"):
        pid_of(ask("1 / 0"))
    assert pid_of(ask("pass")) == pid


def test_one_that_cannot_start(ask, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    with pytest.raises(ManylaneError, match="cannot be started"):
        pid_of(ask("pass"))


@pytest.mark.parametrize("host", ["/usr/bin/uwsgi", "", None])
def test_python_is_found_where_another_program_embeds_it(ask, monkeypatch, host):
    monkeypatch.setattr(sys, "executable", host)
    assert pid_of(ask("pass"))


def test_a_busy_one_ends_when_the_application_is_killed(ask):
    busy = "Path(f'{os.getpid()}.here').touch()\nwhile True: pass"
    script = (
        "from manylane.backends.native.compilers import *;"
        f"submit(Job(Command('stand_in', ()), {busy!r}, print)).result()"
    )
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", script], env=os.environ | paths) as application:
        wait_until(lambda: [*Path().glob("*.here")])
        application.kill()
    wait_until(lambda: not is_running(next(Path().glob("*.here")).stem))


def test_a_fork_during_a_first_load_can_load_and_closing_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("MANYLANE_CACHE", str(tmp_path))
    run_program("""
        import os, signal, sys, threading, time

        def load_and_close():
            with ml.Runtime(threads=2) as runtime:
                runtime.load_blocking(softmaxes())

        def is_alone():
            try:
                os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return threading.active_count() == 1

        (loading := threading.Thread(target=load_and_close)).start()
        while "manylane.optimizer" not in sys.modules:
            time.sleep(0.001)
        if (child := os.fork()) == 0:
            signal.alarm(100)
            from manylane.backends.cpu.calibration import machine_limits
            with ml.Runtime(threads=1) as runtime:
                runtime.load_blocking(softmaxes())
                assert machine_limits()  # whose kernels the parent has not compiled
            os._exit(not is_alone())
        assert os.waitpid(child, 0)[1] == 0
        loading.join()
        assert is_alone()
    """)
