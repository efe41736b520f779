"""Mixed tenants, shapes, cancellations, evictions and replacements, with every answer checked.

    python -m bench.soak --minutes 20 a.onnx b.tflite encoder.onnx ...

The memory budget holds only some of the models, so that they keep evicting each other. Memory is
the median of a minute's readings: the one after warm-up, against the last.
"""

import argparse
import asyncio
import logging
import statistics
import sys
import time

import manylane as ml
from bench.tenancy import churn, common

LENGTHS = (1, 7, 16, 17, 32, 48)


class Soak(churn.Storm):
    async def prepare(self):
        self.nets = [await self.runtime.load(path) for path in self.paths]
        self.cases = []
        for net in self.nets:
            feeds = [common.feed(net, length, seed=length) for length in LENGTHS]
            self.cases.append([(x, churn.bits(await net.infer(x))) for x in feeds])

    async def minute(self):
        readings, stop = [], time.monotonic() + 60
        while time.monotonic() < stop:
            await self.blow(self.counts.total() - self.counts["answers"] + 50)
            readings.append(common.resident_megabytes())
        return statistics.median(readings)


async def soak(arguments):
    async with ml.Runtime(threads=common.THREADS) as runtime:
        await Soak(runtime, arguments.models).prepare()
        sizes = [each.weight_bytes for each in runtime.statistics().networks]
    budget = max(sizes) + (sum(sizes) - max(sizes)) // 2 + (4 << 20)
    async with ml.Runtime(threads=common.THREADS, memory_budget=budget) as runtime:
        runtime.set_tenant("a", weight=3)
        storm, memory = Soak(runtime, arguments.models), []
        await storm.prepare()
        for _ in range(arguments.warm_up + arguments.minutes):
            memory.append(await storm.minute())
            print(f"{memory[-1]:.1f} MB, {storm.counts['answers']:,} answers", flush=True)
        evictions = sum(each.evictions for each in runtime.statistics().networks)
    for name, count in sorted(storm.counts.items()):
        common.report(name, count)
    common.report("evictions of the networks that are loaded at the end", evictions, at_least=1)
    common.report("wrong answers", storm.wrong, at_most=0)
    growth = 100 * (memory[-1] / memory[arguments.warm_up - 1] - 1)
    common.report("change in resident memory after warm-up", growth, "%", at_most=5)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="+")
    parser.add_argument("--minutes", type=int, default=20)
    parser.add_argument("--warm-up", type=int, default=2, help="minutes")
    logging.getLogger("manylane").setLevel(logging.ERROR)  # every timeout is a warning
    asyncio.run(soak(parser.parse_args()))
    sys.exit(1 if common.missed else 0)


if __name__ == "__main__":
    main()
