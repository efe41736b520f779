"""What profiling costs, and whether it and `manylane report` stay within bounded memory.

    python bench/profiling.py overhead resnet50.onnx minilm.onnx --shape sequence_length=128
    python bench/profiling.py memory --runs 1000000
    python bench/profiling.py report --megabytes 1000

Each prints its figures beside their targets, and exits with 1 if one is missed. Linux only.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx.parser
import structlog

import manylane as ml
from manylane.cli.options import parse_shapes
from manylane.cli.tensors import complete_inputs
from manylane.profiling.delivery import LINGER_SECONDS

TINY_INPUT = np.ones((1, 16), np.float32)
TINY_MODEL = """
<ir_version: 9, opset_import: ["": 20]>
tiny (float[1, 16] x) => (float[1, 16] y) { a = Softmax(x)  y = Add(a, x) }
"""


@contextmanager
def runtime_logging_to(path, threads):
    with Path(path).open("w", encoding="utf-8") as file:
        renderer = structlog.processors.JSONRenderer()
        logger = structlog.wrap_logger(structlog.WriteLogger(file), processors=[renderer])
        with ml.Runtime(threads=threads, logger=logger) as runtime:
            yield runtime


def verdict(name, value, target, unit):
    print(f"{name}: {value:.3g} {unit} ({'meets' if value < target else 'MISSES'} {target:g})")
    return value < target


def overhead(arguments, folder):
    met = []
    for model in arguments.models:
        for threads in arguments.threads:
            with runtime_logging_to(folder / "log.jsonl", threads) as runtime:
                network = runtime.load_blocking(model, profiling=True)
                inputs = complete_inputs(network.inputs, {}, parse_shapes(arguments.shape))
                turns = take_turns(network, inputs, arguments.rounds, arguments.runs)
            run_seconds = statistics.median(turns["off"])
            print(f"{Path(model).name}, {threads} threads: {run_seconds * 1e3:.2f} ms a run")
            print(f"  noise, off against off: {extra_percent(turns, 'off again'):+.2f} %")
            met.append(verdict("  off", 100 * seconds_when_off(network) / run_seconds, 1, "%"))
            met.append(verdict("  every run to JSON lines", extra_percent(turns, "on"), 3, "%"))
    return all(met)


def take_turns(network, inputs, rounds, runs):
    """Seconds per run, for each turn. One network serves all modes, so weights lie alike."""
    turns = {"off": [], "off again": [], "on": []}
    order = random.Random(0)
    for _ in range(rounds):
        for mode in order.sample(list(turns), len(turns)):
            network.profiler.enabled = mode == "on"
            # Events are delivered late, so a turn is timed once the last turn's have gone and
            # its own are flowing.
            settled = time.perf_counter() + 2 * LINGER_SECONDS
            while time.perf_counter() < settled:
                network.run(inputs)
            turns[mode].append(timeit.timeit(lambda: network.run(inputs), number=runs) / runs)
    return turns


def extra_percent(turns, mode):
    pairs = zip(turns[mode], turns["off"], strict=True)
    return 100 * (statistics.median(ours / base for ours, base in pairs) - 1)


def seconds_when_off(network):
    """No build lacks profiling, so this times what a request does for it in Python when it is off.

    Not counted: the tape's one untaken branch per step.
    """
    network.profiler.disable()
    statement = "contextvars.copy_context(); profiler.samples_next()"
    timer = timeit.Timer(statement, "import contextvars", globals={"profiler": network.profiler})
    return timer.timeit(100_000) / 100_000


def resident_megabytes():
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6


def memory(arguments, folder):
    with runtime_logging_to(os.devnull, 2) as runtime:
        network = runtime.load_blocking(onnx.parser.parse_model(TINY_MODEL), profiling=True)
        readings = []
        for _ in range(10):
            for _ in range(arguments.runs // 10):
                network.run(TINY_INPUT)
            readings.append(resident_megabytes())
        profiled = network.profiler.summary()[0].count
        dropped = runtime.statistics().dropped_events
    print(f"{dropped:,} events came too fast for the logger and were dropped")
    print(f"{profiled:,} profiled runs; resident MB:", *(f"{each:.1f}" for each in readings))
    return verdict("growth after the first fifth", readings[-1] - readings[1], 2, "MB")


def report(arguments, folder):
    sample = folder / "sample.jsonl"
    with runtime_logging_to(sample, 2) as runtime:
        source = arguments.model or onnx.parser.parse_model(TINY_MODEL)
        network = runtime.load_blocking(source, profiling=True)
        inputs = complete_inputs(network.inputs, {}, {})
        for _ in range(100):
            network.run(inputs)
    block = sample.read_bytes() + b"a line of the application's own\n"
    peaks = []
    for megabytes in (arguments.megabytes / 4, arguments.megabytes):
        copies = max(1, round(megabytes * 1e6 / len(block)))
        seconds, peak = time_report(block, copies, folder)
        print(f"{copies * len(block) / 1e6:,.0f} MB in {seconds:.1f} s, peak {peak:.0f} MB")
        peaks.append(peak)
    return verdict("peak memory for four times the log", peaks[1] / peaks[0], 1.2, "times")


def time_report(block, copies, folder):
    """The log is piped in, so that it needs no room on disk."""
    command = [sys.executable, "-m", "manylane", "report", "--json", "--html", folder / "page.html"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        for _ in range(copies):
            process.stdin.write(block)
        process.stdin.flush()
        status = Path(f"/proc/{process.pid}/status").read_text()
        result = json.loads(process.communicate()[0])
    if (result["tenants"][0]["runs"], result["skipped_lines"]) != (100 * copies, copies):
        sys.exit("the report miscounted the log")
    return time.perf_counter() - start, int(status.split("VmHWM:")[1].split()[0]) / 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("overhead")
    command.add_argument("models", nargs="+")
    command.add_argument("--shape", action="append", help="as in `manylane run`")
    command.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    command.add_argument("--rounds", type=int, default=40)
    command.add_argument("--runs", type=int, default=10, help="per turn")
    command.set_defaults(measure=overhead)
    command = commands.add_parser("memory")
    command.add_argument("--runs", type=int, default=1_000_000)
    command.set_defaults(measure=memory)
    command = commands.add_parser("report")
    command.add_argument("--megabytes", type=float, default=1000)
    command.add_argument("--model", help="whose events fill the log; by default a tiny one")
    command.set_defaults(measure=report)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(0 if arguments.measure(arguments, Path(folder)) else 1)


if __name__ == "__main__":
    main()
