"""Requests that wait for one network share its weights, and nothing else."""

import asyncio

import numpy as np
import pytest
from onnx import TensorProto, helper

from manylane import InputError, Runtime
from tests.runtime.helpers import Recorder, info, model

WIDTH, LAYERS, WORDS = 1024, 4, 50


def wide():
    """A lookup that can fail, between products with 16 MB of weights."""
    random = np.random.default_rng(0)
    weights = {f"w{at}": random.normal(0, 0.03, (WIDTH, WIDTH)) for at in range(LAYERS)}
    weights["table"] = random.normal(0, 1, (WORDS, WIDTH))
    nodes = [helper.make_node("Gather", ["table", "ids"], ["t0"])]
    for at in range(LAYERS):
        nodes += [
            helper.make_node("MatMul", [f"t{at}", f"w{at}"], [f"p{at}"]),
            helper.make_node("Tanh", [f"p{at}"], [f"t{at + 1}"]),
        ]
    ids, y = info("ids", TensorProto.INT64, ["rows"]), info(f"t{LAYERS}", shape=["rows", WIDTH])
    return model(nodes, [ids], [y], **{name: x.astype(np.float32) for name, x in weights.items()})


QUERIES = [np.arange(first, first + 1 + first % 3) for first in range(40)]


@pytest.fixture
def recorder():
    return Recorder()


@pytest.fixture(params=[1, 2])
def served(request, recorder):
    with Runtime(threads=request.param, logger=recorder) as runtime:
        network = runtime.load_blocking(wide(), profiling=True, async_enabled=True)
        yield runtime, network, [network.run(ids)[0] for ids in QUERIES]


def largest_convoy(runtime, recorder):
    runtime.close()
    return max(event["convoy"] for event in recorder.named("inference.profile"))


@pytest.mark.parametrize("tenants", [1, 5])
def test_members_have_the_bits_that_they_have_alone(served, recorder, tenants):
    runtime, network, alone = served

    async def crowd():
        calls = [network.infer(ids, tenant=f"t{at % tenants}") for at, ids in enumerate(QUERIES)]
        return await asyncio.gather(*calls)

    for _ in range(5):
        for outputs, expected in zip(asyncio.run(crowd()), alone, strict=True):
            assert outputs[0].tobytes() == expected.tobytes()
    assert largest_convoy(runtime, recorder) > 2


def test_members_fail_and_are_cancelled_by_themselves(served, recorder):
    runtime, network, alone = served

    async def crowd():
        inputs = [ids + WORDS * (at % 4 == 1) for at, ids in enumerate(QUERIES)]
        tasks = [asyncio.ensure_future(network.infer(ids)) for ids in inputs]
        for task in tasks[2::4]:
            await asyncio.sleep(0.001)
            task.cancel()
        return await asyncio.gather(*tasks, return_exceptions=True)

    for _ in range(5):
        for at, answer in enumerate(asyncio.run(crowd())):
            if at % 4 == 1:
                assert isinstance(answer, InputError)
            elif at % 4 != 2 or not isinstance(answer, asyncio.CancelledError):
                assert answer[0].tobytes() == alone[at].tobytes()
    assert largest_convoy(runtime, recorder) > 2


def test_runs_that_are_mostly_arithmetic_go_alone(served, recorder):
    runtime, network, _ = served

    async def crowd():
        await asyncio.gather(*(network.infer(np.arange(WORDS)) for _ in range(12)))

    asyncio.run(crowd())
    assert largest_convoy(runtime, recorder) == 1
