"""Random cancellations, timeouts, replacements and unloads, with every answer checked."""

import asyncio
import random
from collections import Counter

import manylane as ml
from bench.tenancy.common import THREADS, feed, report, resident_megabytes, thread_ids

DISTURBANCES = 10_000
CLIENTS = 8
HANG_SECONDS = 60


async def churn(arguments):
    """10,000 disturbances to loads of --small and --tiny: no wrong answer, hang or leak."""
    threads = thread_ids()
    async with ml.Runtime(threads=THREADS) as runtime:
        storm = Storm(runtime, [arguments.small, arguments.tiny] * 2)
        await storm.prepare()
        await storm.blow(DISTURBANCES // 5)
        memory = resident_megabytes()
        storm.counts.clear()
        await storm.blow(DISTURBANCES)
        growth = resident_megabytes() - memory
    for name, count in sorted(storm.counts.items()):
        report(name, count)
    end = runtime.statistics()
    report("wrong answers", storm.wrong, at_most=0)
    report("growth of resident memory after warm-up", growth, "MB", at_most=0.05 * memory)
    report("bytes still counted after closing", end.weight_bytes + end.working_bytes, at_most=0)
    report("threads left after closing", len(thread_ids() - threads), at_most=0)


class Storm:
    def __init__(self, runtime, paths):
        self.runtime, self.paths = runtime, paths
        self.rng, self.counts, self.wrong = random.Random(0), Counter(), 0

    async def prepare(self):
        self.nets = [await self.runtime.load(path) for path in self.paths]
        self.cases = [
            [(x, bits(net.run(x))) for x in (feed(net, seed=seed) for seed in range(4))]
            for net in self.nets
        ]

    async def blow(self, disturbances):
        async def client():
            while self.counts.total() - self.counts["answers"] < disturbances:
                await self.step(self.rng.randrange(len(self.nets)))

        await asyncio.gather(*(client() for _ in range(CLIENTS)))

    async def step(self, index):
        roll = self.rng.random()
        action = self.replace if roll < 0.02 else self.reload if roll < 0.04 else self.request
        task = asyncio.create_task(action(index))
        if self.rng.random() < 0.4:
            for _ in range(self.rng.randrange(1, 6)):
                await asyncio.sleep(0)
            task.cancel()
        if (await asyncio.wait([task], timeout=HANG_SECONDS))[1]:
            raise SystemExit(f"an await of {action.__name__} hangs")
        try:
            self.counts["cancellations" if task.cancelled() else task.result()] += 1
        except ml.DeadlineError:
            self.counts["timeouts"] += 1
        except ml.UsageError as error:
            if "unloaded" not in str(error):
                raise

    async def request(self, index):
        inputs, expected = self.rng.choice(self.cases[index])
        outputs = await self.nets[index].infer(
            inputs,
            tenant=self.rng.choice("abc"),
            priority=self.rng.choice(list(ml.Priority)),
            timeout=self.rng.choice([None, self.rng.random() / 1000]),
        )
        self.wrong += bits(outputs) != expected
        return "answers"

    async def replace(self, index):
        await self.nets[index].replace(self.paths[index])
        return "replacements"

    async def reload(self, index):
        new = await self.runtime.load(self.paths[index])
        old, self.nets[index] = self.nets[index], new
        await old.unload()
        return "unloads"


def bits(outputs):
    return [value.tobytes() if hasattr(value, "tobytes") else value for value in outputs.values()]
