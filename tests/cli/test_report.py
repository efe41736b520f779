import json
import subprocess
import sys
from pathlib import Path

import pytest

from manylane.graph import LayerInfo
from manylane.profiling.records import NetworkLabel
from manylane.profiling.text import printable
from tests.profiling.helpers import HOSTILE, SAMPLE_LOG, checked, log_of, made_up_run


def test_a_stored_log_of_schema_1(manylane):
    """The sample is never regenerated: every release must read what the first one wrote."""
    for line in SAMPLE_LOG.read_text("utf-8").splitlines():
        checked(json.loads(line))
    report = manylane("report --json --html page.html --trace trace.json", SAMPLE_LOG).json
    assert (report["events"], report["skipped_lines"], report["dropped_events"]) == (22, 0, 1)
    counts = ("runs", "failed", "refused", "cancelled", "evictions", "replacements", "fallbacks")
    assert {row["network"]: [row[key] for key in counts] for row in report["networks"]} == {
        "ranker": [4, 1, 0, 0, 1, 0, 0],
        "tagger": [1, 0, 1, 1, 1, 1, 2],
    }
    assert report["tenants"][0]["latency"]["max_us"] == pytest.approx(8664.909)
    product = report["networks"][0]["layers"][0]
    assert (product["name"], product["operations"]) == ("make_h", 524_288)
    assert product["mean_us"] == pytest.approx((465.701 + 162.654 + 167.524 + 379.3) / 4)
    assert "Tenants on workers" in Path("page.html").read_text("utf-8")
    assert json.loads(Path("trace.json").read_text())["traceEvents"]


@pytest.mark.parametrize(
    "resave",
    [
        lambda log: b"\xef\xbb\xbf" + log.replace(b"\n", b"\r\n"),
        lambda log: log.replace(b"\n", b"\r"),
        lambda log: log.replace(b"\n", b"\n\xef\xbb\xbf", 1).rstrip(),
    ],
    ids=["windows", "carriage returns", "concatenated"],
)
def test_a_log_saved_another_way(manylane, resave):
    Path("log").write_bytes(resave(SAMPLE_LOG.read_bytes()))
    assert manylane("report log") == manylane("report", SAMPLE_LOG)


def test_skipped_lines_are_counted_over_all_logs(manylane):
    first, second = log_of([made_up_run(), made_up_run()])
    Path("a").write_bytes(b"caf\xe9 opened\n" + first.encode())
    Path("b").write_text(second + second[:200])
    headline = manylane("report a b").out.splitlines()[0]
    assert (
        headline == "Read 2 events, skipped 2 lines (1 not from Manylane, 1 damaged or cut short)."
    )


def test_names_stay_text(manylane):
    layers = (LayerInfo(0, HOSTILE, HOSTILE, HOSTILE),) * 2
    runs = [made_up_run(tenant=HOSTILE, layers=layers, status=each) for each in ("ok", "failed")]
    Path("log").write_text("".join(log_of(runs, NetworkLabel(HOSTILE, HOSTILE))))
    printed = manylane("report log").out
    assert printable(HOSTILE) in printed
    assert printed.replace("\n", "").isprintable()


def test_standard_input_in_a_real_process_that_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "manylane", "report", "--json"]
    done = subprocess.run(command, input=SAMPLE_LOG.read_bytes(), capture_output=True, timeout=60)
    assert (done.returncode, json.loads(done.stdout)["skipped_lines"]) == (0, 0)
    imported = {line.split("|")[-1].strip() for line in done.stderr.decode().splitlines()}
    assert "typer" in imported
    assert not {"numba", "onnx", "huggingface_hub"} & imported
