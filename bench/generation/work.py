"""What each engine is asked to do. It imports no engine, so that a process holds only its own."""

from typing import NamedTuple

import numpy as np

PLAIN_IDS = 100, 30_000
"""Past the special tokens, and within any usual vocabulary."""
QUESTION = "The history of the printing press begins in the fifteenth century, when"


class Work(NamedTuple):
    """Each of `streams` reads a `prompt` of so many tokens, and then runs `tokens` single ones.

    Its time is the mean of those, over all the streams. With none, it is the prompt's.
    """

    prompt: int
    tokens: int
    streams: int

    def prompts(self, rng):
        """Random, so that no cache of prefixes helps."""
        return rng.integers(*PLAIN_IDS, (self.streams, self.prompt))

    def rehearsal(self):
        """As llama-bench warms up: all of a prompt that is timed, or else a few tokens."""
        return Work(min(self.prompt, 16), 4, self.streams) if self.tokens else self


def rehearse_and_time(seconds, works):
    """`seconds(prompts, tokens)` times one work."""
    rng, times = np.random.default_rng(0), []
    for work in map(Work._make, works):
        seconds(work.rehearsal().prompts(rng), work.rehearsal().tokens)
        times.append(seconds(work.prompts(rng), work.tokens))
    return times
