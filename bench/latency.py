"""Times single inferences beside ONNX Runtime, OpenVINO and LiteRT, after checking the answers.

    python -m bench.latency model.onnx other.tflite encoder.onnx:512 [--threads 1 2]

Engines take short turns in one process, so that the machine's noise falls on all alike, and each
figure is a median. `--growing N` feeds one more token at each call, up to N, to fresh sessions.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import manylane as ml
from bench import models, peers
from bench.peers import Engine, Feed

_SETTLING_SECONDS = 0.06  # lets the last engine's spinning threads go to sleep
_TURN_SECONDS, _LONG_SECONDS = 0.01, 0.04
_SMALL_MS = 0.1


def rivals(case: models.Case, feed: Feed, threads: int, precision: str) -> dict[str, Engine]:
    """The peers that can run the model at this precision."""
    makers: dict[str, Callable[[], Engine]] = {}
    if precision == "float32":
        oracle = peers.oracle(case.file)
        makers[oracle.__name__] = lambda: oracle(case.file, threads)
    makers["openvino"] = lambda: peers.openvino(case.file, threads, precision)
    engines = {}
    for name, make in makers.items():
        try:
            (engine := make())(feed)
            engines[name] = engine
        except Exception as error:
            print(f"{name} cannot run {case.name}: {str(error)[:60]!r}", file=sys.stderr)
    return engines


def medians(engines: dict[str, Any], feed: Feed, rounds: int, threads: int) -> dict[str, float]:
    """Milliseconds. A round gives each engine one turn, and they go on for 0.3 s times `rounds`.

    The host's speed changes from one second to the next. So each time is taken as a share of its
    round's geometric mean, and the median of those shares is scaled by the median of the means.
    """
    table, stop = [], time.perf_counter() + 0.3 * rounds
    while len(table) < rounds or time.perf_counter() < stop:
        table.append([_turn(engine, feed, threads) for engine in engines.values()])
    means = np.exp(np.log(table).mean(1, keepdims=True))
    return dict(zip(engines, 1e3 * np.median(table / means, 0) * np.median(means), strict=True))


def _turn(engine: Any, feed: Feed, threads: int) -> float:
    """The first call refills the caches, and counts only if it is too long for that to matter."""
    time.sleep(_SETTLING_SECONDS if threads > 1 else 0)
    times, stop = list[float](), time.perf_counter() + _TURN_SECONDS
    while (start := time.perf_counter()) < stop or (len(times) == 1 and times[0] < _LONG_SECONDS):
        engine(feed)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:] or times)


def growing_means(engines: dict[str, Any], feed: Feed, tokens: int) -> dict[str, float]:
    totals = dict.fromkeys(engines, 0.0)
    for first in range(1, tokens + 1, 8):
        for name, engine in engines.items():
            time.sleep(_SETTLING_SECONDS)
            for length in range(first, min(first + 8, tokens + 1)):
                longer = {key: np.resize(value, (1, length)) for key, value in feed.items()}
                start = time.perf_counter()
                engine(longer)
                totals[name] += time.perf_counter() - start
    return {name: 1e3 * total / tokens for name, total in totals.items()}


def measure(
    case: models.Case, threads: int, arguments: argparse.Namespace
) -> dict[str, Any] | None:
    with ml.Runtime(threads=threads) as runtime:
        network = runtime.load_blocking(case.file, precision=arguments.precision)
        feed = case.inputs(network)
        if not (engines := rivals(case, feed, threads, arguments.precision)):
            return None
        error = models.check(case, network, feed, next(iter(engines.values()))(feed))
        everyone = {"manylane": network.run, **engines}
        if arguments.growing:
            times = growing_means(everyone, feed, arguments.growing)
        else:
            times = medians(everyone, feed, arguments.rounds, threads)
    best = min(engines, key=times.__getitem__)
    result = {"model": case.name, "threads": threads, "ms": times, "error": error, "best": best}
    return result | {"ratio": times["manylane"] / times[best]}


def summarise(results: list[dict[str, Any]], threads: int) -> None:
    rows = [row for row in results if row["threads"] == threads]
    if ratios := [row["ratio"] for row in rows if row["ms"][row["best"]] >= _SMALL_MS]:
        mean = statistics.geometric_mean(ratios)
        print(f"threads={threads}: mean {mean:.2f}, worst {max(ratios):.2f}, of {len(ratios)}")
    small = [row["ms"] for row in rows if row["ms"][row["best"]] < _SMALL_MS]
    if gaps := [ms["manylane"] - min(v for k, v in ms.items() if k != "manylane") for ms in small]:
        print(f"threads={threads}: {len(gaps)} small models, at worst {1e3 * max(gaps):+.0f} us")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    models.add_arguments(parser)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--precision", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--growing", type=int, metavar="N")
    parser.add_argument("--save", type=Path, help="a JSON file, for bench.chart")
    arguments, results = parser.parse_args(), []
    for case in models.cases(arguments):
        for threads in arguments.threads:
            if row := measure(case, threads, arguments):
                results.append(row)
                times = "  ".join(f"{name} {ms:.3f}" for name, ms in row["ms"].items())
                line = f"{case.name:40} threads={threads} ratio {row['ratio']:.2f}  {times} ms"
                print(f"{line}  error {row['error']:.0e}", flush=True)
    for threads in arguments.threads:
        summarise(results, threads)
    if arguments.save:
        arguments.save.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
