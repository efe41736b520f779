"""The time of tokens and of prompts, over that of the fastest peer."""

import os
from functools import partial
from typing import NamedTuple

import numpy as np

from bench.generation import llama, ours
from bench.generation.work import Work
from bench.tenancy.common import in_new_process, report


class Case(NamedTuple):
    title: str
    target: float
    prompt: int
    streams: int = 1
    generates: bool = True

    def work(self, tokens):
        return Work(self.prompt, tokens if self.generates else 0, self.streams)


CASES = {
    "short": Case("A token after a prompt of 32.", 0.85, 32),
    "long": Case("A token after a prompt of 900.", 0.85, 900),
    "prompt": Case("A prompt of 512, up to its first token.", 0.7, 512, generates=False),
    "eight": Case("A token while eight streams generate, after prompts of 32.", 0.7, 32, 8),
}


def compare(names, arguments):
    works = [CASES[name].work(arguments.tokens) for name in names]
    for threads in arguments.threads:
        own = _own_engines(arguments, threads)
        peers = {} if arguments.no_peers else _peers(arguments, threads)
        engines = own | peers
        rounds = [[engine(works) for engine in engines.values()] for _ in range(arguments.rounds)]
        for name, work, seconds in zip(names, works, np.transpose(rounds), strict=True):
            print(f"{name}, threads={threads}: {CASES[name].title}")
            medians = dict(zip(engines, np.median(seconds, axis=1), strict=True))
            tokens = 1 if work.tokens else work.prompt
            for (engine, median), each in zip(medians.items(), 1e3 * seconds, strict=True):
                detail = f"{tokens / median:,.0f} a second; {min(each):.4g} to {max(each):.4g} ms"
                report(f"{engine} ({detail})", 1e3 * median, "ms")
            for engine in own if peers else ():
                best = min(peers, key=medians.get)
                ratio = medians[engine] / medians[best]
                report(f"{engine} over {best}", ratio, at_most=CASES[name].target)


def _own_engines(arguments, threads):
    engine = partial(in_new_process, ours.times, arguments.folder, threads)
    if threads >= len(os.sched_getaffinity(0)):
        return {"Manylane": engine}
    return {"Manylane": engine, "Manylane, pinned": partial(_pinned, engine, threads)}


def _peers(arguments, threads):
    from bench.generation import genai

    peers = {"onnxruntime-genai": partial(in_new_process, genai.times, arguments.folder, threads)}
    for name, settings in llama.SETTINGS.items():
        peers[f"llama.cpp, {name}"] = partial(
            llama.times, arguments.llama.resolve(), arguments.gguf, settings, threads
        )
    return peers


def _pinned(engine, count, works):
    """A new process inherits the cores of the thread that starts it."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[-count:])
    try:
        return engine(works)
    finally:
        os.sched_setaffinity(0, cores)
