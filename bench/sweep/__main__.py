"""Times single layers and common blocks beside ONNX Runtime and OpenVINO, and lists the worst.

    python -m bench.sweep [PART OF A NAME ...] [--threads 1 2]

Each case is a small ONNX model with fixed shapes, channels first, so every engine pays for its own
changes of layout. The limit is the longer of two times: its arithmetic at the best rate of a large
float32 product, and its bytes at the rate of a large copy on one core. Integers, Winograd's
method and the caches can beat that. It exits with 1 if a case misses the target.
"""

import argparse
import statistics
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np

import manylane as ml
from bench import latency, models
from bench.sweep.cases import CASES, dense

TARGET, LEAST_MS = 1.3, 0.05


def machine_rates(runtime, file):
    """Operations and bytes in a millisecond."""
    graph, y = dense(1536, 384, 384)
    graph.save(y, file)
    network, source = runtime.load_blocking(file), np.ones(4 << 20, np.uint8)
    target = source.copy()
    product = min(timeit.repeat(lambda: network.run(graph.feed), number=1, repeat=100))
    copy = min(timeit.repeat(lambda: np.copyto(target, source), number=1, repeat=100))
    return graph.operations / product / 1e3, 2 * source.nbytes / copy / 1e3


def measure(runtime, name, file, rates, rounds):
    """Our time over the fastest peer's, that peer's time, and a line about it."""
    kind, row = CASES[name]
    graph, y = kind(*row)
    graph.save(y, file)
    case, feed, network = models.Case(name, file), graph.feed, runtime.load_blocking(file)
    peers = latency.rivals(case, feed, runtime.threads, "float32")
    expected = next(iter(peers.values()))(feed)
    models.check(case, network, feed, expected)
    times = latency.medians({"manylane": network.run, **peers}, feed, rounds, runtime.threads)
    network.unload_blocking()
    nbytes = graph.weight_bytes + sum(x.nbytes for x in (*feed.values(), *expected))
    limit = max(graph.operations / rates[0], nbytes / rates[1])
    best = min(peers, key=times.get)
    ratio = times["manylane"] / times[best]
    line = f"{name:52} {ratio:5.2f}  {times['manylane']:8.3f} ms  {best:11} {times[best]:8.3f}"
    return ratio, times[best], f"{line}  limit {limit:7.3f}"


def sweep(names, threads, rounds):
    """Says whether the target is met."""
    results = []
    with ml.Runtime(threads=threads) as runtime, tempfile.TemporaryDirectory() as folder:
        rates = machine_rates(runtime, Path(folder, "rates.onnx"))
        print(f"threads={threads}: {rates[0] / 1e6:.0f} GFLOP/s, {rates[1] / 1e6:.0f} GB/s")
        for number, name in enumerate(names):
            results.append(measure(runtime, name, Path(folder, f"{number}.onnx"), rates, rounds))
            print(results[-1][2], flush=True)
    judged = sorted((each for each in results if each[1] >= LEAST_MS), reverse=True)
    worst = [line for ratio, _, line in judged if ratio > TARGET]
    mean = statistics.geometric_mean([ratio for ratio, *_ in judged] or [1])
    print(f"threads={threads}: mean {mean:.2f} of {len(judged)}, and {len(worst)} above {TARGET}")
    print(*worst, sep="\n")
    return not worst


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=[""])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    names = [name for name in CASES if any(part in name for part in arguments.parts)]
    if not names:
        parser.error(f"no case has {' or '.join(arguments.parts)} in its name")
    met = [sweep(names, threads, arguments.rounds) for threads in arguments.threads]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
