"""A wheel of a few kernels. `python -m bench.wheel` tries one of them all."""

import sys
import zipfile
from unittest import mock

import pytest

import manylane as ml
from manylane.backends.cpu.isa import LEVELS, current_target
from manylane.backends.cpu.ops.inventory import inventory
from manylane.backends.cpu.toolchain import cache
from manylane.backends.cpu.toolchain.kernel import Kernel
from tests.networks.helpers import model
from tests.runtime.helpers import run_program
from tools import compile as compiling
from tools import wheels

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="wheels are built on Linux")
MODEL = model("g (float[3] x) => (y) { y = Relu(x) }")


def test_a_wheel_answers_without_a_compiler_or_a_cache(tmp_path, monkeypatch):
    used, prepare = set(), Kernel.prepare
    monkeypatch.setattr(Kernel, "prepare", lambda each: used.add(each) or prepare(each))
    with ml.Runtime(threads=1) as runtime:
        runtime.load_blocking(MODEL)
    target = current_target()
    used |= {each for each in inventory(target) if each.name.startswith("serve.")}
    with mock.patch.object(compiling, "inventory", lambda _: used):
        entries = compiling.compile_levels([next(iter(LEVELS))])
    wheels.build(target.machine, entries, tmp_path)
    (wheel,) = tmp_path.glob(f"manylane-*-py3-none-manylinux2014_{target.machine}.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    monkeypatch.setenv("MANYLANE_CACHE", str(tmp_path / "cache"))
    run_program(f"""
        from manylane.backends.native import compilers
        del compilers.submit
        assert ml.__file__.startswith({str(tmp_path)!r})
        with ml.Runtime(threads=1) as runtime:
            assert runtime.load_blocking({MODEL!r}).run([-1, 0, 2])[0].tolist() == [0, 0, 2]
    """)
    assert not (tmp_path / "cache").exists()


def test_a_damaged_entry_of_a_wheel_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "SHIPPED", tmp_path)
    monkeypatch.setenv("MANYLANE_CACHE", str(tmp_path / "cache"))
    cache.write("name", b"cached")
    (tmp_path / "name").write_bytes(cache.sealed("name", b"shipped"))
    assert cache.read("name") == b"shipped"
    (tmp_path / "name").write_bytes(cache.sealed("name", b"shipped")[:-1])
    assert cache.read("name") == b"cached"
