"""Whatever happens to the cache, a kernel is right or there is a clear error."""

import ctypes
import errno
import gc
import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest

from manylane import ManylaneError
from manylane.backends.cpu.isa import current_target
from manylane.backends.cpu.toolchain import cache, kernel
from manylane.backends.native import compilers

REQUEST = json.dumps(["copy.copy", {}])


@pytest.fixture(scope="module")
def code():
    """A real entry. Each test stands in for the compiler with it, to count and to be quick."""
    entries = []
    job = compilers.Job(kernel.command_for(current_target()), REQUEST, entries.append)
    compilers.submit(job).result()
    return entries[0]


@pytest.fixture
def folder(code, tmp_path, monkeypatch):
    monkeypatch.setenv("MANYLANE_CACHE", str(tmp_path / "kernel caché"))
    return cache.folder()


@pytest.fixture
def compiles(code, folder):
    """Loads a kernel as a new process would, and tells whether it had to be compiled."""

    def load(target=None):
        with mock.patch.object(compilers._Pool, "_compile", return_value=code) as compile_:
            fresh = kernel.Kernel(target or current_target(), "copy.copy", {})
            fresh.load()
        assert fresh.address
        return compile_.called

    return load


def test_two_processes_fill_an_empty_cache_at_once(folder, compiles):
    script = (
        "from manylane.backends.cpu import isa;"
        "from manylane.backends.cpu.toolchain import kernel;"
        "kernel.find_kernel(isa.current_target(), 'copy.copy').load()"
    )
    processes = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(2)]
    assert [each.wait(120) for each in processes] == [0, 0]
    assert len(list(folder.iterdir())) == 1
    assert not compiles()


def test_a_reader_never_sees_half_an_entry(folder):
    bodies, seen = [bytes([n]) * 100_000 for n in range(2)], set()
    cache.write("entry", bodies[0])
    writers = [
        threading.Thread(target=lambda body=body: [cache.write("entry", body) for _ in range(100)])
        for body in bodies
    ]
    for each in writers:
        each.start()
    while not seen or any(each.is_alive() for each in writers):
        seen.add(cache.read("entry"))
    assert seen <= set(bodies)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:20],
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
    ],
)
def test_a_damaged_entry_is_replaced(folder, compiles, damage):
    assert compiles()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert (compiles(), compiles()) == (True, False)


def test_an_entry_under_another_name_is_not_used(folder):
    cache.write("one", b"code")
    (entry,) = folder.iterdir()
    entry.rename(entry.with_stem("other"))
    assert cache.read("other") is None


def test_another_cpu_has_its_own_entries(compiles):
    other = current_target()._replace(features="sse2")
    assert [compiles(), compiles(other), compiles(), compiles(other)] == [True, True, False, False]


@pytest.mark.parametrize("module", ["kernels.copy", "vectors.memory", "codegen", "layout"])
def test_an_upgrade_finds_no_entry(module):
    def name():
        cache._sources_digest.cache_clear()
        return cache.entry_name("copy", REQUEST)

    before = name()
    (path,) = [each for each in cache._SOURCES if each.endswith(f".{module}")]
    with mock.patch.dict(cache._SOURCES, {path: cache._SOURCES[path] + b"# newer"}):
        after = name()
    assert name() == before != after


def test_the_digest_follows_every_import_of_every_kernel():
    """Only what decides no machine code may lie outside it."""
    script = """
import importlib, sys
from manylane.backends.cpu.toolchain import cache, codegen
before = set(sys.modules)
for stem, module in cache.MODULES.items():
    importlib.import_module(module)
    new = {x for x in sys.modules.keys() - before if x.startswith("manylane")}
    plain = {x for x in new if not hasattr(sys.modules[x], "__path__")}
    assert plain <= cache._imported_by(stem), (stem, plain - cache._imported_by(stem))
    for name in new:
        del sys.modules[name]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    stems = [x.split(".") for x in cache._SOURCES if x.split(".")[-2] in ("kernels", "routines")]
    assert len(cache.MODULES) == len(stems), "two modules of kernels have one name"


def test_an_upgrade_under_a_running_process_is_refused(folder, compiles):
    newer = cache._SOURCES | {cache.MODULES["copy"]: b"# newer"}
    with (
        mock.patch.object(cache, "_read_sources", return_value=newer),
        pytest.raises(ManylaneError, match="restart"),
    ):
        compiles()
    assert not folder.exists()


def test_a_read_only_cache_is_read(folder, compiles):
    other = current_target()._replace(features="sse2")
    assert compiles()
    # Permissions would not stop a test that runs as root.
    refusal = OSError(errno.EROFS, "Read-only file system")
    with mock.patch("os.open", side_effect=refusal), mock.patch("os.utime", side_effect=refusal):
        assert [compiles(), compiles(other), compiles(other)] == [False, True, True]


def test_a_cache_that_cannot_be_made(folder, compiles):
    folder.write_text("a file")
    assert compiles() and compiles()


def test_a_full_disk_leaves_nothing_behind(folder, compiles):
    with mock.patch.object(Path, "replace", side_effect=OSError(errno.ENOSPC, "No space")):
        assert compiles()
    assert not list(folder.iterdir())


@pytest.mark.parametrize("mode", [0o777, 0o775])
def test_a_folder_that_others_can_write_is_not_trusted(folder, compiles, mode, monkeypatch):
    assert compiles()
    folder.chmod(mode)
    monkeypatch.setattr(os, "getegid", lambda: folder.stat().st_gid + 1)
    assert compiles()


def test_machine_code_outlives_its_kernel(code):
    fresh = kernel.Kernel(current_target(), "copy.copy", {})
    fresh._map(code)
    address, start = fresh.address, ctypes.string_at(fresh.address, 16)
    del fresh
    gc.collect()
    assert ctypes.string_at(address, 16) == start
