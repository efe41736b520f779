"""Requests a second with many in flight, beside each peer's own best way of being kept busy.

    python -m bench.throughput model.onnx other.tflite [--threads 2]

OpenVINO gets its throughput hint and asynchronous queue. ONNX Runtime and LiteRT get a
single-threaded session for each of as many threads. Manylane is awaited from asyncio.
"""

import argparse
import asyncio
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import manylane as ml
from bench import models, peers

IN_FLIGHT = 16


def manylane_rate(network, feed, seconds):
    async def client(stop):
        done = 0
        while time.perf_counter() < stop:
            await network.infer(feed)
            done += 1
        return done

    async def flood():
        stop = time.perf_counter() + seconds
        return sum(await asyncio.gather(*(client(stop) for _ in range(IN_FLIGHT))))

    return _rate(lambda: asyncio.run(flood()))


def sessions_rate(engines, feed, seconds):
    def client(engine):
        done = 0
        while time.perf_counter() < stop:
            engine(feed)
            done += 1
        return done

    with ThreadPoolExecutor(len(engines)) as threads:
        stop = time.perf_counter() + seconds
        return _rate(lambda: sum(threads.map(client, engines)))


def openvino_rate(queue, feed, seconds):
    def flood():
        done, stop = 0, time.perf_counter() + seconds
        while time.perf_counter() < stop:
            queue.start_async(feed)
            done += 1
        queue.wait_all()
        return done

    return _rate(flood)


def _rate(work):
    start = time.perf_counter()
    return work() / (time.perf_counter() - start)


def compare(case, threads, seconds, rounds):
    oracle = peers.oracle(case.file)
    sessions = [oracle(case.file, 1) for _ in range(threads)]
    compiled = peers.compile_openvino(
        case.file, threads, PERFORMANCE_HINT="THROUGHPUT", NUM_STREAMS=threads
    )
    import openvino

    with ml.Runtime(threads=threads) as runtime:
        network = runtime.load_blocking(case.file)
        feed = case.inputs(network)
        models.check(case, network, feed, sessions[0](feed))
        contenders = {
            "manylane": (manylane_rate, network),
            oracle.__name__: (sessions_rate, sessions),
            "openvino": (openvino_rate, openvino.AsyncInferQueue(compiled, 2 * threads)),
        }
        rates = {name: [] for name in contenders}
        for _ in range(rounds):
            for name, (measure, subject) in contenders.items():
                rates[name].append(measure(subject, feed, seconds))
    ours, *theirs = middles = [statistics.median(each) for each in rates.values()]
    figures = "  ".join(f"{name} {rate:.1f}" for name, rate in zip(rates, middles, strict=True))
    print(f"{case.name:40} {ours / max(theirs):.2f}x  {figures} a second", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    models.add_arguments(parser)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for case in models.cases(arguments):
        compare(case, arguments.threads, arguments.seconds, arguments.rounds)


if __name__ == "__main__":
    main()
