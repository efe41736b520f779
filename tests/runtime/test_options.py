"""Arguments, and the default number of threads."""

import math

import pytest

import manylane as ml
from manylane.runtime import cpu_quota as cores
from tests.runtime import helpers as h


@pytest.mark.parametrize(
    "keywords",
    [
        *({"threads": value} for value in (0, 1.5, True, "2", 10**6)),
        *({"memory_budget": value} for value in (0, -1, "1GB", math.inf)),
        {"logger": "app"},
    ],
)
def test_a_bad_runtime_argument_is_named(keywords):
    with pytest.raises(ml.UsageError, match=next(iter(keywords))):
        ml.Runtime(**keywords)


async def test_a_bad_keyword_is_named(runtime):
    net = await runtime.load(h.linear())
    for keywords in [
        {"profile": True},
        {"profiling": "yes"},
        {"async_enabled": 1},
        {"tenant": ""},
        {"backends": "cpu"},
        {"precision": "float16"},
        {"input_source": "import"},
        {"input_shapes": [1, 2]},
        {"max_batch": 0},
        {"max_batch": 2, "async_enabled": False},
        {"max_batch": 2, "input_source": ml.MemorySource.IMPORT},
        {"debug_callback": 3},
    ]:
        with pytest.raises(ml.UsageError, match=next(iter(keywords))):
            await runtime.load(h.linear(), **keywords)
    for keywords in [{"priority": 2}, {"timeout": math.nan}, {"tenant": 3}, {"handle": object()}]:
        with pytest.raises(ml.UsageError, match=next(iter(keywords))):
            await net.infer(h.rows(), **keywords)
    for keywords in [{"weight": 0}, {"weight": math.nan}, {"max_pending": 0, "weight": 5}]:
        with pytest.raises(ml.UsageError, match=next(iter(keywords))):
            runtime.set_tenant("default", **keywords)
    assert runtime.statistics().tenants["default"].weight == 1
    with pytest.raises(ml.DeadlineError):
        await net.infer(h.rows(), timeout=-1)
    assert h.is_linear(net.run(h.rows(), timeout=math.inf), h.rows())


async def test_a_network_describes_itself(runtime, tmp_path):
    (file := tmp_path / "ranker v2.onnx").write_bytes(h.linear())
    net = await runtime.load(file, tenant="search", input_shapes={"x": [2, h.WIDTH]})
    assert (net.name, net.properties.name, net.properties.tenant) == (
        file.stem,
        file.stem,
        "search",
    )
    assert net.inputs[0].shape == (2, h.WIDTH)
    assert runtime.networks == (net,)


def test_threads_come_from_the_environment_else_the_quota(monkeypatch):
    monkeypatch.setenv("MANYLANE_THREADS", "7")
    assert ml.Runtime().threads == 7
    monkeypatch.setenv("MANYLANE_THREADS", "many")
    with pytest.raises(ml.UsageError, match="MANYLANE_THREADS"):
        ml.Runtime()
    monkeypatch.delenv("MANYLANE_THREADS")
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(8)), raising=False)
    for quota, threads in [(math.inf, 8), (2.5, 2), (0.25, 1)]:
        monkeypatch.setattr(cores, "cgroup_quota", lambda quota=quota: quota)
        assert ml.Runtime().threads == threads


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/pod/app", {"pod/app/cpu.max": "max 100000", "pod/cpu.max": "150000 100000"}, 1.5),
        ("0::/seen/from/the/host", {"cpu.max": "400000 100000\n"}, 4),
        (
            "5:memory:/a\n4:cpu,cpuacct:/a",
            {"cpu,cpuacct/a/cpu.cfs_quota_us": "200", "cpu,cpuacct/a/cpu.cfs_period_us": "100"},
            2,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, math.inf),
    ],
)
def test_cgroup_quotas(tmp_path, membership, files, quota):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores.cgroup_quota(tmp_path) == quota
