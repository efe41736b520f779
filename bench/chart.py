"""Draws what `bench.latency --save` measured, and prints it as a Markdown table.

python -m bench.chart results.json docs/images/speed.png
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

PEERS = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", "litert": "LiteRT"}


def table(by_model):
    threads = sorted({count for rows in by_model.values() for count in rows})
    heads = [f"{count} thread{'s' * (count > 1)}, ms | Best peer, ms | Ratio" for count in threads]
    print(f"| Model | {' | '.join(heads)} |\n|---|{'--:|---|--:|' * len(threads)}")
    for model, rows in by_model.items():
        cells = [
            f"{row['ms']['manylane']:.3g} | {row['ms'][row['best']]:.3g} {PEERS[row['best']]} | "
            f"{row['ratio']:.2f}"
            for row in map(rows.get, threads)
        ]
        print(f"| `{model}` | {' | '.join(cells)} |")


def draw(by_model, file):
    shown = {m: rows for m, rows in by_model.items() if min(rows[1]["ms"].values()) >= 0.1}
    names = sorted(shown, key=lambda model: -shown[model][1]["ratio"])
    figure = Figure(figsize=(8, 1.2 + 0.3 * len(names)), layout="constrained")
    axes = figure.subplots()
    for threads, shift, colour in ((1, 0.2, "#1f6fb2"), (2, -0.2, "#e08a1e")):
        ratios = [shown[model][threads]["ratio"] for model in names]
        places = [index + shift for index in range(len(names))]
        axes.barh(places, ratios, 0.38, color=colour, label=f"threads={threads}")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(names)), names, fontsize=8)
    axes.set_xlabel("Manylane's time over the fastest peer's (lower is better)")
    axes.margins(y=0.01)
    axes.legend(loc="upper right")
    figure.savefig(file, dpi=110)


if __name__ == "__main__":
    results = {}
    for result in json.loads(Path(sys.argv[1]).read_text()):
        results.setdefault(result["model"], {})[result["threads"]] = result
    table(results)
    draw(results, sys.argv[2])
