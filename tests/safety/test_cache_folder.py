"""What the kernel cache and the network cache share: pruning, drafts and permissions."""

import os
import signal
import stat
import subprocess
import sys

import pytest

from manylane.cache_folder import CacheFolder


def names(folder):
    return sorted(path.stem for path in folder.path.iterdir())


def test_the_least_recently_used_make_room(tmp_path):
    folder = CacheFolder(tmp_path, "test", 300)
    for age, name in enumerate("abc"):
        folder.write(name, [bytes(100)])
        os.utime(next(tmp_path.glob(f"{name}.*")), (age, age))
    with folder.open("a") as held:
        folder.write("d", [bytes(50), bytes(50)])
        assert names(folder) == ["a", "c", "d"]
        folder.write("too large", [bytes(301)])
        assert names(folder) == ["a", "c", "d"]
        folder.write("e", [bytes(300)])
        assert names(folder) == ["e"]
        assert held.read() == bytes(100)


def test_other_files_are_left_alone(tmp_path):
    CacheFolder(tmp_path, "other", 1000).write("theirs", [bytes(500)])
    for name in ("notes.txt", ".hidden", "a.manylane-test.bak"):
        (tmp_path / name).write_bytes(bytes(500))
    (tmp_path / "folder.manylane-test").mkdir()
    before = set(tmp_path.iterdir())
    CacheFolder(tmp_path, "test", 10).write("ours", [bytes(10)])
    assert set(tmp_path.iterdir()) == before | {tmp_path / "ours.manylane-test"}


def test_a_draft_goes_once_its_writer_has_died(tmp_path):
    script = f"""
import pathlib
from manylane.cache_folder import CacheFolder
pathlib.Path.replace = lambda *_: (print(flush=True), input())
CacheFolder(pathlib.Path({str(tmp_path)!r}), "test", 100).write("slow", [b"half"])
"""
    folder, pipe = CacheFolder(tmp_path, "test", 100), subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", script], stdin=pipe, stdout=pipe) as writer:
        writer.stdout.readline()
        folder.write("a", [b"whole"])
        assert len(names(folder)) == 2
        writer.send_signal(signal.SIGKILL)
        writer.wait()
    folder.write("b", [b"whole"])
    assert names(folder) == ["a", "b"]


@pytest.mark.parametrize(("private", "mode"), [(True, 0o600), (False, 0o644)])
def test_who_can_read_an_entry(tmp_path, private, mode):
    CacheFolder(tmp_path, "test", 100, private).write("a", [b"weights"])
    assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()] == [mode]
