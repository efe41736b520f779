"""The report as one HTML page that needs nothing else."""

from __future__ import annotations

import base64
import dataclasses
import hashlib
import heapq
import itertools
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib import resources

from manylane.profiling.report import tables
from manylane.profiling.report.charts import escape, latency_chart, roofline_chart
from manylane.profiling.report.reader import LogEvent
from manylane.profiling.report.totals import Row, Totals
from manylane.profiling.text import Table, counted, duration, printable

MAX_SLICES = 20_000
_MAX_LANES = 64
_MAX_NETWORKS = 12
_MAX_ROWS = 50
_MAX_PATH = 40
_COLORS = ("#3b7dd8", "#f08a24", "#2aa876", "#d6508f", "#8b63d9", "#c9a400", "#1fa9c4", "#d9503f")
_OTHER_COLOR = "#8a93a3"


class Timeline:
    """The latest slices of a log, whatever the order of its lines."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, float, tuple[int, str, int], Row]] = []
        self._seen = 0

    def add(self, event: LogEvent) -> None:
        request = event.request
        if request is None:
            return
        about = {
            "tenant": event.tenant,
            "title": f"{event.network} ({request.status}, {request.priority})",
            "times": (request.queue_us, request.planning_us, request.run_us, request.preempted_us),
            "run_id": request.run_id,
        }
        for worker, start_us, time_us in request.slices:
            self._seen += 1
            push = heapq.heappush if len(self._heap) < MAX_SLICES else heapq.heappushpop
            lane = (event.pid, event.runtime_id, worker)
            push(self._heap, (start_us, self._seen, time_us, lane, about))

    def data(self, colors: Mapping[str, str]) -> Row | None:
        """What `timeline.js` draws."""
        ordered = sorted(self._heap)
        latest_lanes = dict.fromkeys(lane for _, _, _, lane, _ in reversed(ordered))
        lanes = sorted(itertools.islice(latest_lanes, _MAX_LANES))
        rows = {lane: row for row, lane in enumerate(lanes)}
        slices = [entry for entry in ordered if entry[3] in rows]
        if not slices:
            return None
        origin_us = slices[0][0]
        one_runtime = len({lane[:2] for lane in lanes}) == 1
        return {
            "origin_us": origin_us,
            "left_out": self._seen - len(slices),
            "lanes": [("" if one_runtime else f"{pid} · ") + f"worker {n}" for pid, _, n in lanes],
            "slices": [
                {
                    "lane": rows[lane],
                    "start": round(start_us - origin_us, 1),
                    "time": round(time_us, 1),
                    "color": colors[about["tenant"]],
                    "title": printable(f"{about['tenant']}: {about['title']}"),
                    "run": printable(about["run_id"]),
                    "parts": [round(time_us) for time_us in about["times"]],
                }
                for start_us, _, time_us, lane, about in slices
            ],
        }


def render_page(report: Row, totals: Totals, timeline: Timeline) -> str:
    names = [row["tenant"] for row in report["tenants"]]
    colors = defaultdict(lambda: _OTHER_COLOR, zip(names, _COLORS, strict=False))
    usages = {name: totals.tenants[name].latency for name in names[: len(_COLORS)]}
    latencies = {name: latency for name, latency in usages.items() if latency.count}
    overview = _table(tables.tenants(report, _MAX_ROWS)) + _table(
        tables.networks(report, _MAX_ROWS)
    )
    distribution = f"<h2>Latency</h2>{latency_chart(latencies, colors)}" if latencies else ""
    details = (tables.delays, tables.slowest_requests, tables.incidents, tables.errors)
    sections = [
        _changes_section(report.get("comparison")),
        _timeline_section(timeline.data(colors), names, colors),
        _pair(distribution, overview),
        *(_layers_section(network, colors) for network in report["networks"][:_MAX_NETWORKS]),
        *(_table(table(report, _MAX_ROWS)) for table in details),
    ]
    assets = resources.files(__package__)
    script = assets.joinpath("timeline.js").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>Manylane report</title>
<style>{assets.joinpath("page.css").read_text("utf-8")}</style>
<header>
<div><h1>Manylane report</h1><p>{escape(tables.headline(report))}</p></div>{_key_figures(report)}
</header>
{"".join(f"<section>{section}</section>" for section in sections if section)}
<script>{script}</script>
</html>
"""


def _key_figures(report: Row) -> str:
    tenants = report["tenants"]
    figures = {
        "profiled runs": f"{sum(row['runs'] for row in tenants):,}",
        "failed or refused": f"{sum(row['failed'] + row['refused'] for row in tenants):,}",
        "CPU time": duration(sum(row["cpu_us"] for row in tenants)),
    }
    items = "".join(f"<div><dt>{name}</dt><dd>{text}</dd></div>" for name, text in figures.items())
    return f"<dl>{items}</dl>"


def _changes_section(comparison: Row | None) -> str:
    if comparison is None:
        return ""
    table = dataclasses.replace(tables.changes(comparison, _MAX_ROWS), title="")
    verdict = f"<h2>Changes</h2><p>{escape(tables.verdict(comparison))}</p>"
    return verdict + _table(table, [str(row[-1]) for row in table.rows])


def _timeline_section(data: Row | None, tenants: list[str], colors: Mapping[str, str]) -> str:
    if data is None:
        return ""
    legend = "".join(_swatch(name, colors[name]) for name in tenants[: len(_COLORS)])
    if len(tenants) > len(_COLORS):
        legend += _swatch("others", _OTHER_COLOR)
    note = "Drag over either chart to zoom in, and double-click to see everything."
    if data["left_out"]:
        note += f" This is the end of the log; --trace has the {data['left_out']:,} other slices."
    # With every "<" spelled as an escape, no name can end the script element.
    embedded = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return (
        f'<h2>Tenants on workers<span class="legend">{legend}</span></h2>'
        '<canvas id="lanes"></canvas><canvas id="overview"></canvas><div id="tip" hidden></div>'
        f'<p class="note"><span id="origin"></span> {note}</p>'
        f'<script type="application/json" id="timeline">{embedded}</script>'
    )


def _layers_section(network: Row, colors: Mapping[str, str]) -> str:
    if not network["layers"]:
        return ""
    color = colors[network["tenant"]]
    title = escape(tables.network_title(network))
    about = _swatch(network["tenant"], color) + counted(len(network["layers"]), "layer")
    chart = roofline_chart(network, color)
    if chart:
        chart += (
            '<p class="note">A circle is a layer, and its size shows its share of the time. '
            "Integer or Winograd kernels, and data that stays in cache, can pass the limits.</p>"
        )
    table = _table(tables.layers("", network["layers"], 12))
    return f'<h2>Layers of {title}<span class="legend">{about}</span></h2>{_pair(chart, table)}'


def _pair(chart: str, table: str) -> str:
    return f'<div class="pair"><div>{chart}</div><div>{table}</div></div>' if chart else table


def _swatch(name: str, color: str) -> str:
    return f'<span><i style="background:{color}"></i>{escape(name)}</span>'


def _table(table: Table, styles: Sequence[str] = ()) -> str:
    """`styles` are the classes of its rows."""
    if not table.rows:
        return ""
    kinds = ["number" if column.startswith(">") else "text" for column in table.columns]
    head = "".join(
        f'<th class="{kind}">{escape(column.lstrip(">"))}</th>'
        for kind, column in zip(kinds, table.columns, strict=True)
    )
    starts = [f'<tr class="{style}">' for style in styles] or ["<tr>"] * len(table.rows)
    body = "".join(
        f"{start}{''.join(map(_cell, kinds, row))}</tr>"
        for start, row in zip(starts, table.rows, strict=True)
    )
    title = f"<h2>{escape(table.title)}</h2>" if table.title else ""
    note = f'<p class="note">{escape(table.note)}</p>' if table.note else ""
    return f'{title}<div class="scroll"><table><tr>{head}</tr>{body}</table></div>{note}'


def _cell(kind: str, value: object) -> str:
    text = str(value)
    tooltip = f' title="{escape(text)}"' if len(text) > 24 else ""
    if len(text) > _MAX_PATH and "/" in text and " " not in text:
        text = f"…{text[-_MAX_PATH:]}"  # Layers that are named by a path differ at its end.
    return f'<td class="{kind}"{tooltip}>{escape(text)}</td>'
