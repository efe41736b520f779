"""A short run of `bench/generation/streams.py`, on models whose answers show any frame twice."""

import numpy as np
import pytest

from bench.generation.streams import disturb
from tests.networks.helpers import model

STREAMS, FRAMES, WIDTH = 48, 8, 4096
RECURRENT = f"""recurrent (float[1, 1, {WIDTH}] x, float[1, 1, {WIDTH}] state)
    => (float[1, 1, {WIDTH}] y, float[1, 1, {WIDTH}] stateN) {{
    stateN = Sub (x, state)
    y = Neg (stateN)
}}"""
GROWING = f"""growing (float[1, 1, {WIDTH}] x, float[1, P, {WIDTH}] past)
    => (float[1, T, {WIDTH}] y, float[1, T, {WIDTH}] present) {{
    present = Concat <axis = 1> (past, x)
    y = Neg (present)
}}"""


@pytest.mark.parametrize("text", [RECURRENT, GROWING], ids=["recurrent", "growing"])
async def test_disturbed_streams_give_the_answers_of_each_alone(text):
    feeds = np.random.default_rng(0).random((STREAMS, FRAMES, 1, 1, WIDTH), np.float32)
    counts = await disturb(model(text), feeds, threads=2)
    assert counts["answers"] == STREAMS * FRAMES
    assert counts["wrong answers"] == counts["wrong states"] == 0
    assert counts["cancellations"] and counts["timeouts"] and counts["evictions"]
