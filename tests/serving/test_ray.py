import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs
import pytest


def private_cluster(home):
    """The environment of a cluster that neither listens nor calls beyond this machine."""
    # Without this file Ray probes the clouds' metadata services, even with statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
    return {
        "MANYLANE_CACHE": platformdirs.user_cache_dir("manylane"),
        **inherited,
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this means loopback only.
    }


def test_a_fleet_goes_on_answering_when_a_replica_dies(tmp_path):
    pytest.importorskip("ray")
    log = tmp_path / "log.txt"
    # Ray's socket paths would be too long under `tmp_path`.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, log.open("w") as file:
        cluster = subprocess.Popen(
            [sys.executable, "-m", "tests.serving.ray_cluster", tmp_path / "models", scratch],
            cwd=Path(__file__).parents[2],
            env=private_cluster(tmp_path),
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
        try:
            code = cluster.wait(240)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(cluster.pid, signal.SIGKILL)
    assert code == 0, log.read_text()
    report = json.loads((tmp_path / "models" / "report.json").read_text())
    assert set(report.pop("listening")) <= {"127.0.0.1", "::1"}
    assert report == {"before": [True] * 4, "replicas": 2, "after": [True] * 8, "unload": "501"}
