"""Measures Manylane with many tenants and networks, at two threads, on Linux.

    python -m bench.tenancy --heavy resnet50.onnx --small mlperf_vww.onnx --tiny mnist.onnx \\
        --encoder minilm.onnx --plot docs/images/tenants.png [SCENARIO ...]

It prints each figure beside its target, and exits with 1 if one is missed.
"""

import argparse
import asyncio
import sys
from pathlib import Path

from bench.tenancy import churn, common, crowd, isolation, loading, scheduling, strict

SCENARIOS = {
    scenario.__name__: (scenario, models.split())
    for scenario, models in [
        (isolation.isolation, "heavy small"),
        (scheduling.shares, "heavy small"),
        (scheduling.cancellation, "heavy"),
        (scheduling.requests, "tiny"),
        (scheduling.lag, "heavy small tiny"),
        (scheduling.scaling, "heavy"),
        (churn.churn, "small tiny"),
        (loading.loads, "heavy small"),
        (loading.start, "heavy small"),
        (crowd.crowd, ""),
        (strict.strict, ""),
    ]
}


def main():
    listing = "\n".join(f"  {name:<14}{each.__doc__}" for name, (each, _) in SCENARIOS.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"scenarios:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("scenarios", nargs="*", help="by default, all of them")
    for role in ("heavy", "small", "tiny", "encoder"):
        parser.add_argument(f"--{role}", type=Path, metavar="ONNX")
    parser.add_argument("--seconds", type=float, default=3, help="of each timed stretch")
    parser.add_argument("--plot", type=Path, help="where `isolation` draws its latencies")
    arguments = parser.parse_args()
    names = arguments.scenarios or list(SCENARIOS)
    for name in names:
        if name not in SCENARIOS:
            parser.error(f"there is no scenario {name!r}")
        for role in SCENARIOS[name][1]:
            if getattr(arguments, role) is None:
                parser.error(f"{name} needs --{role}")
    for name in names:
        scenario = SCENARIOS[name][0]
        print(f"{name}: {scenario.__doc__}", flush=True)
        asyncio.run(scenario(arguments))
    sys.exit(1 if common.missed else 0)


if __name__ == "__main__":
    main()
