"""Loads many networks at once, runs them all at once, and reads each one's profile.

python examples/many_networks.py
"""

import asyncio

import numpy as np

import manylane as ml

WIDTHS = range(32, 288, 16)
RUNS = 20


def build_classifier(width: int) -> ml.Graph:
    """It stands in for a model file: `load` takes a path just as well."""
    random = np.random.default_rng(width)
    builder = ml.GraphBuilder(f"classifier-{width}")
    x = builder.input("x", np.float32, ("batch", 64))
    x = builder.add("MatMul", x, random.normal(size=(64, width)).astype("f"), name="expand")
    x = builder.add("Relu", x)
    x = builder.add("MatMul", x, random.normal(size=(width, 10)).astype("f"), name="classify")
    return builder.build({"scores": builder.add("Softmax", x, name="softmax")})


async def main() -> None:
    async with ml.Runtime() as runtime:
        networks = await asyncio.gather(
            *(
                runtime.load(build_classifier(width), tenant=f"team-{index % 3}", profiling=True)
                for index, width in enumerate(WIDTHS)
            )
        )
        batch = np.ones((32, 64), np.float32)
        await asyncio.gather(*(net.infer(batch) for net in networks for _ in range(RUNS)))

        for net in networks:
            slowest = max(net.profiler.summary(), key=lambda layer: layer.share)
            print(
                f"{net.name:16}{slowest.count} runs, slowest layer {slowest.name}: "
                f"{slowest.mean_us:.1f} us, {slowest.share:.0%} of the time"
            )
        for name, tenant in sorted(runtime.statistics().tenants.items()):
            print(f"{name}: {tenant.completed} runs in {tenant.cpu_us / 1e3:.1f} ms of CPU time")


if __name__ == "__main__":
    asyncio.run(main())
