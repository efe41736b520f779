"""Measures text generation beside onnxruntime-genai and llama.cpp, and streams, on Linux.

    python -m bench.generation smollm2_int4 --gguf smollm2_q4_0.gguf --llama llama.cpp/build/bin \\
        --floats smollm2_f32 --encoder minilm.onnx --vad silero_vad.onnx [SCENARIO ...]

The folder is a 4-bit export by onnxruntime-genai, and --gguf is the same model in Q4_0. Engines
take turns, each in a new process, and a figure is the median of the rounds. It prints each figure
beside its target, and exits with 1 if one is missed.

A peer's threads include its caller's. Manylane's are its workers, and the event loop, which
chooses and decodes the tokens, is one more. So wherever a core is spare, Manylane is also timed
"pinned", with its whole process on as many cores as it has threads. Both must meet the target.
"""

import argparse
import sys
from pathlib import Path

from bench.generation import accuracy, memory, neighbour, speed, streams
from bench.tenancy import common

SCENARIOS = {
    scenario.__name__: (scenario, options.split())
    for scenario, options in [
        (memory.memory, ""),
        (accuracy.greedy, "floats"),
        (accuracy.logits, ""),
        (neighbour.neighbour, "encoder"),
        (streams.streams, "vad"),
    ]
}


def read_arguments():
    summaries = {name: case.title for name, case in speed.CASES.items()}
    summaries |= {name: each.__doc__ for name, (each, _) in SCENARIOS.items()}
    listing = "\n".join(f"  {name:<12}{summary}" for name, summary in summaries.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"scenarios:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("scenarios", nargs="*", default=[*summaries], help="by default, all")
    parser.add_argument("--gguf", type=Path, metavar="FILE")
    parser.add_argument("--llama", type=Path, metavar="FOLDER", help="of llama.cpp's programs")
    parser.add_argument("--floats", type=Path, metavar="FOLDER", help="the model in float32")
    parser.add_argument("--encoder", metavar="ONNX", help="a file or an hf:// name")
    parser.add_argument("--vad", type=Path, metavar="ONNX", help="Silero's")
    parser.add_argument("--no-peers", action="store_true", help="for times and memory")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, action="append", help="repeatable; default: 1 and 2")
    parser.add_argument("--tokens", type=int, default=64, help="that a stream generates")
    parser.add_argument("--queries", type=int, default=120, help="in a stretch of `neighbour`")
    parser.add_argument("--streams", type=int, default=1000, help="of `streams`")
    arguments = parser.parse_intermixed_args()
    arguments.threads = arguments.threads or [1, 2]
    for name in arguments.scenarios:
        if name not in summaries:
            parser.error(f"there is no scenario {name!r}")
        of_peers = [] if arguments.no_peers else ["gguf", "llama"]
        for option in SCENARIOS[name][1] if name in SCENARIOS else of_peers:
            if getattr(arguments, option) is None:
                parser.error(f"{name} needs --{option}")
    return arguments


def main():
    arguments = read_arguments()
    if timed := [name for name in arguments.scenarios if name in speed.CASES]:
        speed.compare(timed, arguments)
    for name in arguments.scenarios:
        if name in SCENARIOS:
            scenario = SCENARIOS[name][0]
            print(f"{name}: {scenario.__doc__}", flush=True)
            scenario(arguments)
    sys.exit(1 if common.missed else 0)


if __name__ == "__main__":
    main()
