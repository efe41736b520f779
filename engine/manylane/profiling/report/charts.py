"""The page's two still charts, as SVG."""

from __future__ import annotations

import html
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from manylane.profiling.report.histogram import Histogram
from manylane.profiling.report.totals import Row
from manylane.profiling.text import duration, printable

_WIDTH = 520
_BAR = 5


def escape(value: object) -> str:
    return html.escape(printable(value))


class _LogScale:
    """Maps the whole decades around some values to a range of pixels."""

    def __init__(self, values: Iterable[float], start: float, end: float) -> None:
        exponents = [math.log10(max(value, 1e-3)) for value in values]
        self._low = math.floor(min(exponents))
        self._high = max(math.ceil(max(exponents)), self._low + 1)
        self._start, self._end = start, end
        self.ticks = [10.0**exponent for exponent in range(self._low, self._high + 1)]

    def __call__(self, value: float) -> float:
        exponent = max(math.log10(max(value, 1e-3)), self._low)
        fraction = (exponent - self._low) / (self._high - self._low)
        return round(self._start + fraction * (self._end - self._start), 1)


def latency_chart(latencies: Mapping[str, Histogram], colors: Mapping[str, str]) -> str:
    """A histogram per tenant, over one logarithmic axis."""
    ends = [end for latency in latencies.values() for end in (latency.min, latency.max)]
    x = _LogScale(ends, 24, _WIDTH - 24)
    row_height = max(56, 190 // len(latencies))
    bottom = row_height * len(latencies)
    parts = [_vertical_grid(x, 18, bottom, duration)]
    for index, (tenant, latency) in enumerate(latencies.items()):
        base = row_height * (index + 1) - 4
        bars: Counter[float] = Counter()
        for value, count in latency.buckets():
            bars[x(value) // _BAR * _BAR] += count
        for left, count in bars.items():
            height = max(2, (row_height - 26) * count / max(bars.values()))
            parts.append(
                f'<rect x="{left}" y="{base - height:.1f}" width="{_BAR - 1}" '
                f'height="{height:.1f}" fill="{colors[tenant]}"><title>{count:,}</title></rect>'
            )
        top = base - row_height + 17
        p50, p99 = (duration(latency.percentile(percent)) for percent in (50, 99))
        parts.append(
            f'<text class="name" x="24" y="{top}">{escape(tenant[:32])}</text>'
            f'<text x="{_WIDTH - 24}" y="{top}" text-anchor="end">p50 {p50} · p99 {p99}</text>'
            f'<path class="axis" d="M24 {base}H{_WIDTH - 24}"/>'
        )
    return _svg(bottom + 22, "Latency by tenant", parts)


def roofline_chart(network: Row, color: str) -> str:
    """Each layer's rate against its arithmetic per byte, under the machine's two limits."""
    layers = [row for row in network["layers"][:500] if row["gflops"] and row["bytes"]]
    if not layers or network["machine"] is None:
        return ""
    peak = network["machine"]["gflops"] * network["cores"]
    bandwidth = network["machine"]["gigabytes_per_second"] * network["cores"]
    ridge = peak / bandwidth
    intensities = [row["operations"] / row["bytes"] for row in layers]
    x = _LogScale([*intensities, ridge / 3, ridge * 3], 56, _WIDTH - 16)
    y = _LogScale([*(row["gflops"] for row in layers), peak * 1.4, x.ticks[0] * bandwidth], 290, 12)
    parts = [_vertical_grid(x, 12, 290, "{:g}".format)]
    parts += [
        f'<path class="grid" d="M56 {y(tick)}H{_WIDTH - 16}"/>'
        f'<text x="50" y="{y(tick) + 4}" text-anchor="end">{tick:g}</text>'
        for tick in y.ticks
    ]
    cores = "one core" if network["cores"] < 1.05 else f"{network['cores']:.1f} cores"
    start = y(x.ticks[0] * bandwidth)
    slope = math.degrees(math.atan2(y(peak) - start, x(ridge) - 56))
    parts.append(
        f'<path class="roof" d="M56 {start}L{x(ridge)} {y(peak)}H{_WIDTH - 16}"/>'
        f'<text class="name" x="{_WIDTH - 18}" y="{y(peak) - 14}" text-anchor="end">'
        f"{peak:,.0f} GFLOP/s on {cores}</text>"
        f'<text class="name" transform="translate(56 {start}) rotate({slope:.1f})" x="24" y="-8">'
        f"memory, {bandwidth:,.0f} GB/s</text>"
        f'<text x="{_WIDTH / 2 + 20}" y="326" text-anchor="middle">operations per byte</text>'
        '<text transform="translate(12 150) rotate(-90)" text-anchor="middle">GFLOP/s</text>'
    )
    parts += [
        f'<circle cx="{x(intensity)}" cy="{y(row["gflops"])}" fill="{color}" '
        f'r="{2.5 + 22 * math.sqrt(row["share"]):.1f}"><title>{escape(row["name"])} '
        f"({escape(row['op'])}): {duration(row['mean_us'])}, {row['gflops']:,.1f} GFLOP/s"
        "</title></circle>"
        for row, intensity in zip(layers, intensities, strict=True)
    ]
    return _svg(332, "Layers against the machine's limits", parts)


def _vertical_grid(x: _LogScale, top: float, bottom: float, label: Callable[[float], str]) -> str:
    return "".join(
        f'<path class="grid" d="M{x(tick)} {top}V{bottom}"/>'
        f'<text x="{x(tick)}" y="{bottom + 16}" text-anchor="middle">{label(tick)}</text>'
        for tick in x.ticks
    )


def _svg(height: float, description: str, parts: list[str]) -> str:
    attributes = f'viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{description}"'
    return f"<svg {attributes}>{''.join(parts)}</svg>"
