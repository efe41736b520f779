"""The report's tables, which the terminal and the page both show."""

from __future__ import annotations

from collections.abc import Sequence

from manylane.profiling.report.changes import BRIEF_TOLERANCE
from manylane.profiling.report.scanning import FOREIGN
from manylane.profiling.report.totals import MAX_LAYERS, Row
from manylane.profiling.text import Table, counted, duration

_USAGE_COLUMNS = (">Runs", ">Failed", ">CPU", ">p50", ">p99", ">Max", ">Waiting")


def headline(report: Row) -> str:
    """How much was read, and all that is missing from the figures."""
    text = f"Read {counted(report['events'], 'event')}, "
    text += f"skipped {counted(report['skipped_lines'], 'line')}"
    if reasons := report["skipped_by_reason"]:
        text += f" ({', '.join(f'{count:,} {reason}' for reason, count in reasons.items())})"
    text += "."
    if (unread := report["unread_events"]) > report["skipped_lines"] - reasons.get(FOREIGN, 0):
        text += f" That leaves out about {counted(unread, 'event')}."
    if dropped := report["dropped_events"]:
        text += f" {counted(dropped, 'event')} never reached the log: its sink was slow or failed."
    if left_out := report["runs_left_out_of_layers"]:
        text += f" The layers of {counted(left_out, 'run')} are past the limit of {MAX_LAYERS:,}."
    return text


def tenants(report: Row, top: int) -> Table:
    rows = report["tenants"]
    cells = [(row["tenant"], *_usage(row)) for row in rows[:top]]
    return Table("Tenants", ("Tenant", *_USAGE_COLUMNS), cells, _more(rows, top, "tenant"))


def networks(report: Row, top: int) -> Table:
    rows = report["networks"]
    cells = [(network_title(row), row["tenant"], *_usage(row)) for row in rows[:top]]
    columns = ("Network", "Tenant", *_USAGE_COLUMNS)
    return Table("Networks", columns, cells, _more(rows, top, "network"))


def network_title(network: Row) -> str:
    return f"{network['network']} #{network['network_id'][:4]}"


def layers(title: str, rows: Sequence[Row], top: int) -> Table:
    """`rows` are layer summaries, slowest first."""
    cells = [
        (
            row["name"],
            row["op"],
            row["backend"],
            duration(row["mean_us"]),
            f"{row['share']:.1%}",
            f"{row['gflops']:,.1f}" if row["operations"] else "",
            f"{row['gigabytes_per_second']:,.1f}" if row["bytes"] else "",
            f"{row['of_limit']:.0%} {row['limited_by']}" if row.get("limited_by") else "",
        )
        for row in rows[:top]
    ]
    columns = ("Layer", "Op", "Backend", ">Mean", ">Share", ">GFLOP/s", ">GB/s", ">Of limit")
    width = len(columns) if any(row[-1] for row in cells) else -1
    return Table(title, columns[:width], [row[:width] for row in cells], _more(rows, top, "layer"))


def slowest_requests(report: Row, top: int, *, wide: bool = True) -> Table:
    times = ("total_us", "queue_us", "planning_us", "run_us", "preempted_us")
    cells = [
        (
            row["run_id"] + ("" if row["status"] == "ok" else f" ({row['status']})"),
            row["tenant"],
            row["network"],
            *(duration(row[key]) for key in times),
            row["slowest_layer"],
        )
        for row in report["slowest_requests"][:top]
    ]
    columns = ("Run", "Tenant", "Network", ">Total", ">Queue", ">Plan", ">Run", ">Paused")
    if wide:
        return Table("Slowest requests", (*columns, "Slowest layer"), cells)
    return Table("Slowest requests", columns, [row[:-1] for row in cells])


def delays(report: Row, top: int) -> Table:
    rows = report["delays"]
    cells = [
        (
            row["tenant"],
            "itself" if row["by"] == row["tenant"] else row["by"],
            f"{row['runs']:,}",
            *map(duration, (row["total_us"], row["total_us"] / row["runs"], row["max_us"])),
        )
        for row in rows[:top]
    ]
    columns = ("Tenant", "Waited for", ">Runs", ">In all", ">Mean", ">Max")
    return Table("Who delayed whom", columns, cells, _more(rows, top, "pair"))


def verdict(comparison: Row) -> str:
    rows = comparison["networks"]
    slower = sum(row["is_regression"] for row in rows)
    changed = sum(bool(row["layers"]) or row["change"] != "same" for row in rows)
    text = f"Compared {counted(len(rows), 'network')}: "
    text += f"{changed:,} changed, {slower:,} for the worse." if changed else "no change."
    if any(row["is_brief"] for row in rows):
        text += " Some runs span too little time to show the machine's noise, so only a change"
        text += f" of {BRIEF_TOLERANCE:.0%} counts for them."
    if left_out := comparison["not_compared"]:
        names = ", ".join(f"{row['network']} of {row['tenant']}" for row in left_out[:5])
        text += f" {counted(len(left_out), 'network')} lacked runs of like shapes in both: {names}."
    return text


def changes(comparison: Row, top: int) -> Table:
    """Each network, and then its layers that changed."""
    cells = []
    for network in comparison["networks"][:top]:
        cells.append((network["network"], network["tenant"], "", "", *_change(network)))
        cells += [("", "", x["name"], x["op"], *_change(x)) for x in network["layers"][:top]]
    columns = ("Network", "Tenant", "Layer", "Op", ">Before", ">After", ">Ratio", "Change")
    return Table("Changes", columns, cells, _more(comparison["networks"], top, "network"))


def _change(row: Row) -> tuple[str, ...]:
    times = ("" if row[key] is None else duration(row[key]) for key in ("before_us", "after_us"))
    return (*times, "" if row["ratio"] is None else f"{row['ratio']:,.2f}", row["change"])


def errors(report: Row, top: int) -> Table:
    rows = report["errors"]
    cells = [(f"{x['count']:,}", x["tenant"], x["network"], x["error"]) for x in rows[:top]]
    columns = (">Count", "Tenant", "Network", "Error")
    return Table("Errors", columns, cells, _more(rows, top, "error"))


def incidents(report: Row, top: int) -> Table:
    keys = ("failed", "refused", "cancelled", "evictions", "replacements", "fallbacks")
    rows = [row for row in report["networks"] if any(row[key] for key in keys)]
    cells = [(network_title(row), *(f"{row[key]:,}" for key in keys)) for row in rows[:top]]
    columns = ("Network", *(f">{key.capitalize()}" for key in keys))
    return Table("Incidents", columns, cells, _more(rows, top, "network"))


def _usage(row: Row) -> tuple[str, ...]:
    counts = (f"{row['runs']:,}", f"{row['failed'] + row['refused']:,}", f"{row['cpu_share']:.0%}")
    if not row["runs"]:
        return (*counts, "", "", "", "")
    latencies = (duration(row["latency"][key]) for key in ("p50_us", "p99_us", "max_us"))
    waiting_us = row["mean"]["queue_us"] + row["mean"]["preempted_us"]
    return (*counts, *latencies, f"{waiting_us / (row['latency']['mean_us'] or 1):.0%}")


def _more(rows: Sequence[Row], top: int, noun: str) -> str:
    return f"and {counted(len(rows) - top, f'more {noun}')}" if len(rows) > top else ""
