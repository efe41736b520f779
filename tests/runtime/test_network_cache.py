"""The network cache: what it answers, what it must never answer, and what it survives."""

import os
import resource
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest

import manylane as ml
from manylane.runtime import library, network_cache
from tests.runtime.helpers import (
    WEIGHT_BYTES,
    Recorder,
    counter,
    is_linear,
    linear,
    rows,
    run_program,
    weights,
)


@pytest.fixture
def compiles():
    """Counts the loads that had to compile."""
    with mock.patch.object(library, "compile_model", wraps=library.compile_model) as spy:
        yield spy


def answer(folder, source, x, **keywords):
    with ml.Runtime(threads=1, network_cache=folder) as runtime:
        return runtime.load_blocking(source, **keywords).run(x)


def entries(folder):
    return sorted(folder.glob("*.manylane-network"))


def save_external(folder, seed):
    (folder / "weights.bin").unlink(missing_ok=True)
    proto = onnx.load_from_string(linear(seed))
    onnx.save(proto, folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    return folder / "model.onnx"


def test_a_second_load_compiles_nothing_and_takes_any_shape(tmp_path, compiles):
    for count in (1, 5):
        assert is_linear(answer(tmp_path, linear(), x := rows(count=count)), x)
    assert compiles.call_count == len(entries(tmp_path)) == 1


def test_control_flow_and_numpy_layers_are_cached(tmp_path, compiles):
    for backends in [("cpu", "reference"), ("reference",)]:
        for trips in (3, 7):
            assert answer(tmp_path, counter(), trips, backends=backends)[0] == trips
    assert compiles.call_count == 2


def test_a_cached_network_runs_without_the_compiler(tmp_path):
    (tmp_path / "model.onnx").write_bytes(linear())
    np.save(tmp_path / "x.npy", rows())
    answer(tmp_path / "cache", tmp_path / "model.onnx", rows())
    code = """
import sys, numpy as np, manylane as ml
with ml.Runtime(network_cache="cache") as runtime:
    np.save("y.npy", runtime.load_blocking("model.onnx").run(np.load("x.npy"))[0])
print(*sys.modules)"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, stdout=-1, check=True)
    assert is_linear([np.load(tmp_path / "y.npy")], rows())
    ours = ["formats", "optimizer", "operators", "assembly", "backends.cpu.ops"]
    unwanted = {"onnx", "numba", *(f"manylane.{name}" for name in ours)}
    assert not unwanted.intersection(done.stdout.decode().split())


def test_a_changed_file_is_never_answered_from_its_old_entry(tmp_path):
    path = tmp_path / "model.onnx"
    for seed in (0, 1, 0):
        path.write_bytes(linear(seed))
        os.utime(path, (1, 1))
        assert is_linear(answer(tmp_path / "cache", path, rows()), rows(), seed)


def test_nor_is_changed_external_data(tmp_path, compiles):
    for seed in (0, 1, 0, 1):
        path = save_external(tmp_path, seed)
        assert is_linear(answer(tmp_path / "cache", path, rows()), rows(), seed)
    assert compiles.call_count == 2
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(ml.ModelError, match=r"weights\.bin"):
        answer(tmp_path / "cache", path, rows())


def test_options_that_change_the_network_have_entries_of_their_own(tmp_path):
    answer(tmp_path, linear(), rows(count=2))
    with pytest.raises(ml.InputError, match="shape"):
        answer(tmp_path, linear(), rows(count=2), input_shapes={"x": (1, 256)})
    answer(tmp_path, linear(), rows(), backends=["reference"])
    answer(tmp_path, linear(), rows(), name="other", tenant="other")
    assert len(entries(tmp_path)) == 3


@pytest.mark.parametrize("part", ["_first_source_digest", "current_target"])
def test_another_release_or_instruction_set_finds_no_entry(tmp_path, compiles, part):
    answer(tmp_path, linear(), rows())
    with mock.patch.object(network_cache, part, return_value=b"another"):
        assert is_linear(answer(tmp_path, linear(), rows()), rows())
    assert compiles.call_count == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:10],
        lambda data: data[: len(data) // 2],
        lambda data: data + b"\0",
        lambda data: data[:40] + bytes([data[40] ^ 1]) + data[41:],
        lambda data: data[: -WEIGHT_BYTES // 2] + b"\x7f" * 64 + data[64 - WEIGHT_BYTES // 2 :],
    ],
)
def test_a_damaged_entry_is_rebuilt(tmp_path, compiles, damage):
    answer(tmp_path, linear(), rows())
    [entry] = entries(tmp_path)
    entry.write_bytes(damage(entry.read_bytes()))
    for _ in range(2):
        assert is_linear(answer(tmp_path, linear(), rows()), rows())
    assert compiles.call_count == 2


def test_an_entry_under_another_name_is_rebuilt(tmp_path):
    for seed in (0, 1):
        answer(tmp_path, linear(seed), rows())
    first, second = entries(tmp_path)
    second.write_bytes(first.read_bytes())
    for seed in (0, 1):
        assert is_linear(answer(tmp_path, linear(seed), rows()), rows(), seed)


def test_a_folder_that_cannot_be_made_or_trusted_costs_only_time(tmp_path):
    (tmp_path / "file").touch()
    (shared := tmp_path / "shared").mkdir()
    shared.chmod(0o777)
    for folder in (tmp_path / "file" / "cache", tmp_path / "file", shared):
        assert is_linear(answer(folder, linear(), rows()), rows())
    assert not any(shared.iterdir())


def test_a_full_disk_costs_only_time(tmp_path):
    answer(None, linear(), rows())  # so that no kernel has to be written
    printed = run_program(f"""
        import resource
        resource.setrlimit({resource.RLIMIT_FSIZE}, (1000, 1000))
        with ml.Runtime(network_cache={str(tmp_path)!r}) as runtime:
            print(is_linear(runtime.load_blocking(linear()).run(rows()), rows()))""")
    assert printed == "True"
    assert not any(tmp_path.iterdir())


def test_runtimes_may_fill_it_at_once(tmp_path):
    results = []
    threads = [
        threading.Thread(target=lambda: results.append(answer(tmp_path, linear(), rows())))
        for _ in range(4)
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        [*map(step, threads)]
    assert [is_linear(each, rows()) for each in results] == [True] * 4
    assert len([*tmp_path.iterdir()]) == 1


def test_it_is_pruned_and_loaded_networks_do_not_notice(tmp_path):
    limit = mock.patch.object(network_cache, "MAX_NETWORK_CACHE_BYTES", 5 * WEIGHT_BYTES // 2)
    with limit, ml.Runtime(network_cache=tmp_path, memory_budget=2 * WEIGHT_BYTES) as runtime:
        networks = [runtime.load_blocking(linear(seed)) for seed in range(5)]
        assert len(entries(tmp_path)) == 2
        for seed, network in enumerate(networks):
            assert is_linear(network.run(rows()), rows(), seed)
        statistics = runtime.statistics()
    assert statistics.networks[0].evictions
    assert statistics.spilled_bytes == 0  # evicting only drops pages


def test_an_entry_that_is_damaged_under_an_evicted_network_is_not_run(tmp_path):
    with ml.Runtime(network_cache=tmp_path, memory_budget=3 * WEIGHT_BYTES // 2) as runtime:
        evicted = runtime.load_blocking(linear(0))
        [entry] = entries(tmp_path)
        runtime.load_blocking(linear(1))
        with entry.open("r+b") as file:
            file.seek(-WEIGHT_BYTES // 2, os.SEEK_END)
            file.write(b"\x7f" * 64)
        with pytest.raises(ml.OverloadedError, match="damaged"):
            evicted.run(rows())


def test_weights_are_mapped_from_the_entry(tmp_path):
    with ml.Runtime(network_cache=tmp_path) as runtime:
        network = runtime.load_blocking(linear())
        [entry] = entries(tmp_path)
        assert str(entry) in Path("/proc/self/maps").read_text()
        assert runtime.statistics().weight_bytes >= weights(0).nbytes
        network.unload_blocking()
        assert str(entry) not in Path("/proc/self/maps").read_text()


def test_a_cached_load_logs_its_details_and_can_be_profiled(tmp_path, compiles):
    logs = Recorder(), Recorder()
    for log in logs:
        with ml.Runtime(network_cache=tmp_path, logger=log) as runtime:
            runtime.load_blocking(linear(), network_details=True, profiling=True).run(rows())
    assert compiles.call_count == 1
    first, second = (log.named("network.details")[0]["layers"] for log in logs)
    assert first == second != []
    assert logs[1].named("network.loaded")[0]["phases"]["network_cache_us"] > 0
    [layer] = logs[1].named("inference.profile")[0]["layers"]
    assert layer["time_us"] > 0
    assert layer["operations"] == 2 * 256 * 256


def test_loads_that_depend_on_the_application_are_not_stored(tmp_path):
    answer(tmp_path, linear(), rows(), debug_callback=lambda *_: None)
    assert not entries(tmp_path)


@pytest.mark.parametrize("folder", ["", 3, "a\0b"])
def test_the_folder_must_be_a_path(folder):
    with pytest.raises(ml.UsageError, match="network_cache"):
        ml.Runtime(network_cache=folder)
