import gc
import io
import json
import random
import tracemalloc
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from manylane.graph import LayerInfo
from manylane.profiling.records import NetworkLabel
from manylane.profiling.report import page, reader, tables, totals
from manylane.profiling.report.histogram import Histogram
from manylane.profiling.report.trace import TraceWriter
from manylane.profiling.text import printable
from tests.profiling.helpers import HOSTILE, log_of, made_up_run

(LINE,) = log_of([made_up_run()])


def digest(lines):
    """The report, the page and the trace of a log."""
    log, sums, timeline = reader.LogReader(), totals.Totals(), page.Timeline()
    trace = TraceWriter(file := io.StringIO())
    for event in log.read(io.StringIO("".join(lines))):
        for consumer in (sums, timeline, trace):
            consumer.add(event)
    trace.finish(report := sums.result(log))
    json.dumps(report, allow_nan=False)
    return report, page.render_page(report, sums, timeline), json.loads(file.getvalue())


def test_figures_of_a_known_log():
    runs = [made_up_run((200, 100)), made_up_run((400, 100)), made_up_run(tenant="other")]
    runs += [
        made_up_run(tenant="other", status=status, cpu_ns=0) for status in ("timeout", "refused")
    ]
    report, _, _ = digest(log_of(runs))
    guest, other = report["tenants"]
    assert (guest["tenant"], guest["runs"], guest["cpu_us"]) == ("guest", 2, 820)
    assert guest["cpu_share"] == pytest.approx(2 / 3)
    assert [guest["latency"][key] for key in ("min_us", "mean_us", "max_us")] == [400, 500, 600]
    assert guest["mean"] == {"queue_us": 50, "planning_us": 10, "run_us": 400, "preempted_us": 40}
    assert (other["runs"], other["failed"], other["refused"]) == (1, 1, 1)
    dense, squash = report["networks"][0]["layers"]
    assert (dense["count"], dense["mean_us"], dense["share"]) == (3, 300, 0.75)
    assert (dense["of_limit"], dense["limited_by"]) == (0.5, "compute")
    assert (squash["of_limit"], squash["limited_by"]) == (0.8, "memory")
    assert [row["total_us"] for row in report["slowest_requests"]] == [600, 500, 500, 500, 400]
    assert report["errors"] == [{"tenant": "other", "network": "net", "error": "other", "count": 2}]


def test_two_cores_double_the_limits():
    report, _, _ = digest(log_of([made_up_run(cpu_ns=820_000)]))
    assert [layer["of_limit"] for layer in report["networks"][0]["layers"]] == [0.25, 0.4]


@pytest.mark.parametrize(
    ("text", "events", "skipped"),
    [
        ("starting\n\n" + LINE, 1, {"not from Manylane": 1}),
        ('{"event": "db.migrated", "schema": 7}\n["schema"]\n', 0, {"not from Manylane": 2}),
        ("2026-01-01T00:00:00Z stdout F " + LINE, 1, {}),
        (LINE.replace('"event"', '"message"'), 1, {}),
        (LINE.replace('"id": 1', '"id": 1.0'), 1, {}),
        (LINE.strip() + LINE, 2, {}),
        (LINE + LINE[:-9], 1, {"damaged or cut short": 1}),
        (LINE[: LINE.index("dense") + 2] + LINE, 1, {"damaged or cut short": 1}),
        (LINE.replace('"run_us": 400.0', '"run_us": NaN'), 0, {"damaged or cut short": 1}),
        (LINE.replace('"schema": 1', '"schema": 2'), 0, {"of a newer schema": 1}),
        ('{"schema":' * 50_000 + "\n" + LINE, 1, {"damaged or cut short": 1}),
    ],
    ids=range(11),
)
def test_lines_as_they_really_are(text, events, skipped):
    report, _, _ = digest([text])
    assert (report["events"], report["skipped_by_reason"]) == (events, skipped)


EVENT = json.loads(LINE)


@pytest.mark.parametrize(
    "text",
    [
        json.dumps([EVENT] * 100),
        LINE.strip() * 100,
        json.dumps({"entries": [{"jsonPayload": EVENT}] * 100}),
        json.dumps({"log": LINE * 99, "stream": "stderr"}) + LINE,
        json.dumps([EVENT | {"event": {"kind": "x"}, "msg": EVENT["event"]}] * 100),
        ('{"pod": "a"} ' + LINE.strip()) * 100,
    ],
    ids=range(6),
)
def test_every_event_of_a_line_is_read(text):
    report, _, trace = digest([text])
    assert (report["events"], report["skipped_lines"], report["unread_events"]) == (100, 0, 0)
    assert report["tenants"][0]["runs"] == sum(x["ph"] == "b" for x in trace["traceEvents"]) == 100


def test_a_cut_event_is_counted_and_spares_its_neighbours():
    whole = LINE.strip()
    for cut in range(1, len(whole) - 1):
        for remains in (whole[:cut], whole[cut:]):
            log = reader.LogReader()
            assert len(list(log.read(io.StringIO(whole + remains + whole)))) == 2, remains
            assert (log.skipped.total(), log.unread_events) == (1, 1), remains


@pytest.mark.parametrize("key", ["schema", "event", "tenant"])
def test_an_event_without_a_field_is_counted_among_whole_ones(key):
    lacking = {name: value for name, value in EVENT.items() if name != key}
    report, _, _ = digest([json.dumps([EVENT, lacking, EVENT])])
    assert (report["events"], report["skipped_lines"], report["unread_events"]) == (2, 1, 1)


def test_an_event_with_an_empty_id_is_in_the_figures():
    report, _, _ = digest([json.dumps(EVENT | {"network_id": ""})])
    assert report["tenants"][0]["runs"] == 1


def test_every_output_says_what_is_missing():
    dropped = {"schema": 1, "event": "log.dropped", "dropped": 7, "total": 7}
    report, html, trace = digest([json.dumps([EVENT, dropped, *[EVENT | {"run_us": "?"}] * 30])])
    headline = tables.headline(report)
    assert "skipped 1 line" in headline and "30 events" in headline and "7 events" in headline
    assert headline in Structure(html).texts
    counts = {"events": 2, "skipped_lines": 1, "unread_events": 30, "dropped_events": 7}
    assert trace["metadata"] == counts | {"summary": headline}


def test_an_endless_line_is_skipped(monkeypatch):
    monkeypatch.setattr(reader, "MAX_LINE", 5000)
    report, _, _ = digest([LINE.strip() * 40 + "\n", LINE])
    assert report["unread_events"] == 40
    assert (report["events"], report["skipped_by_reason"]) == (1, {"too long": 1})


def test_any_field_may_hold_anything():
    odd = [None, True, -1, 0, 1e-300, 1e17, 10**400, float("inf"), "", "7", "\ud800", [], [[1]], {}]
    choose = random.Random(0).choice
    for _ in range(300):
        event = json.loads(LINE)
        part = choose([event, event, event["layers"][0], event["slices"][0], event["machine"]])
        part[choose(list(part))] = choose(odd)
        report, html, _ = digest([json.dumps(event) + "\n"])
        assert report["events"] + report["skipped_lines"] == 1
        html.encode()


def test_memory_does_not_follow_the_log(monkeypatch):
    monkeypatch.setattr(totals, "MAX_GROUPS", 20)
    monkeypatch.setattr(totals, "MAX_LAYERS", 40)
    monkeypatch.setattr(page, "MAX_SLICES", 20)
    log, sums, timeline, sizes = reader.LogReader(), totals.Totals(), page.Timeline(), []
    tracemalloc.start()
    for number in range(900):
        line = LINE.replace("guest", f"t{number}").replace("dense", f"l{number}")
        line = line.replace('"network_id": "', f'"network_id": "{number}')
        for event in log.read(io.StringIO(line)):
            sums.add(event)
            timeline.add(event)
        if number in (300, 899):
            gc.collect()  # It also empties the interpreter's free lists.
            sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 30_000
    report = sums.result(log)
    assert (report["tenants"][0]["tenant"], report["tenants"][0]["runs"]) == ("(others)", 880)
    assert report["runs_left_out_of_layers"] == 880


@given(st.lists(st.floats(0.01, 1e9), min_size=1), st.sampled_from([50, 90, 99]))
def test_percentiles_are_within_one_percent(values, percent):
    histogram = Histogram()
    for value in values:
        histogram.add(value)
    exact = np.percentile(values, percent, method="inverted_cdf")
    assert histogram.percentile(percent) == pytest.approx(exact, rel=0.01)


def test_the_trace_splits_a_preempted_layer_between_workers():
    entries = digest([LINE])[2]["traceEvents"]
    origin = json.loads(LINE)["submitted_us"]
    lanes = {x["tid"]: x["args"]["name"] for x in entries if x["name"] == "thread_name"}
    spans = [
        (lanes[x["tid"]], x["name"], x["ts"] - origin, x["dur"]) for x in entries if x["ph"] == "X"
    ]
    assert spans == [
        ("worker 0", "guest: net", 50, 110),
        ("worker 1", "guest: net", 200, 300),
        ("worker 0", "planning", 50, 10),
        ("worker 0", "MatMul", 60, 100),
        ("worker 1", "MatMul", 200, 200),
        ("worker 1", "Tanh", 400, 100),
    ]


def test_processes_get_lanes_of_their_own():
    _, html, trace = digest(log_of([made_up_run()]) + log_of([made_up_run()]))
    assert len({(x["pid"], x["tid"]) for x in trace["traceEvents"] if x["ph"] == "X"}) == 4
    assert html.count("worker 0") == html.count("worker 1") == 2


class Structure(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.append(data)


def test_names_stay_text_in_a_self_contained_page():
    def page_with(name):
        layers = (LayerInfo(0, name, name, name), LayerInfo(1, "b", "c", "d"))
        runs = [
            made_up_run(tenant=name, layers=layers, status=status) for status in ("ok", "failed")
        ]
        return Structure(digest(log_of(runs, NetworkLabel(name, name, name)))[1])

    plain, hostile = page_with("a long and harmless name for everything"), page_with(HOSTILE)
    assert (hostile.tags, hostile.attributes) == (plain.tags, plain.attributes)
    assert {"canvas", "svg", "circle", "table"} <= set(plain.tags)
    assert not {"src", "href"} & plain.attributes
    assert printable(HOSTILE) in hostile.texts
