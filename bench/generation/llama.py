"""llama.cpp, timed by its own programs. They feed random tokens, and choose and decode none."""

import json
import subprocess

SETTINGS = {
    "flash attention": ["-fa", "on"],
    "plain attention": ["-fa", "off"],
}
"""Which is faster depends on the work and the CPU, so each is a peer."""


def times(programs, gguf, settings, threads, works):
    options = ["-m", gguf, "-t", threads, *settings]
    return [(_batch if work.streams > 1 else _single)(programs, options, work) for work in works]


def _single(programs, options, work):
    prompt, depth = (0, work.prompt) if work.tokens else (work.prompt, 0)
    sizes = ["-p", prompt, "-d", depth, "-n", work.tokens]
    result = _run(programs / "llama-bench", *options, *sizes, "-r", 1, "-o", "jsonl")
    return result["avg_ns"] / 1e9 / (work.tokens or 1)


def _batch(programs, options, work):
    context = work.streams * (work.prompt + work.tokens)
    sizes = ["-npp", work.prompt, "-ntg", work.tokens, "-npl", work.streams, "-c", context]
    result = _run(programs / "llama-batched-bench", *options, *sizes, "--output-format", "jsonl")
    return 1 / result["speed_tg"]


def _run(*command):
    process = subprocess.run([*map(str, command)], capture_output=True, text=True)
    results = [line for line in process.stdout.splitlines() if line.startswith("{")]
    if process.returncode or not results:
        raise SystemExit(f"{' '.join(process.args)} failed:\n{process.stderr[-2000:]}")
    return json.loads(results[-1])
