"""Requests that wait for one network share its weights, and nothing else."""

import asyncio

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from manylane import InputError, Runtime
from tests.runtime.helpers import Gate, Recorder, info, linear, model, rows, start

WIDTH, LAYERS, WORDS = 1024, 4, 50


def floats(random, x, y):
    weights = random.normal(0, 0.03, (WIDTH, WIDTH)).astype(np.float32)
    return [helper.make_node("MatMul", [x, f"{y}_w"], [y])], {f"{y}_w": weights}


def blocks(random, x, y):
    """A step that joins: one call of its kernel has the rows of all members."""
    codes = random.integers(0, 256, (WIDTH, WIDTH // 32, 32), np.uint8)
    scales = random.uniform(1e-4, 4e-4, WIDTH * WIDTH // 32).astype(np.float32)
    stored = {f"{y}_codes": codes, f"{y}_scales": scales}
    sizes = {"K": WIDTH, "N": WIDTH, "bits": 8, "block_size": 32, "accuracy_level": 4}
    node = helper.make_node("MatMulNBits", [x, *stored], [y], domain="com.microsoft", **sizes)
    return [node], stored


def wide(product):
    """A lookup that can fail, and then products with residuals."""
    random = np.random.default_rng(0)
    weights = {"table": random.normal(0, 1, (WORDS, WIDTH)).astype(np.float32)}
    nodes = [helper.make_node("Gather", ["table", "ids"], ["t0"])]
    for at in range(LAYERS):
        own, stored = product(random, f"t{at}", f"p{at}")
        nodes += [
            *own,
            helper.make_node("Add", [f"p{at}", f"t{at}"], [f"s{at}"]),
            helper.make_node("Tanh", [f"s{at}"], [f"t{at + 1}"]),
        ]
        weights |= stored
    ids, y = info("ids", TensorProto.INT64, ["rows"]), info(f"t{LAYERS}", shape=["rows", WIDTH])
    proto = onnx.load_from_string(model(nodes, [ids], [y], **weights))
    proto.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return proto.SerializeToString()


QUERIES = [np.arange(first, first + 1 + first % 6) for first in range(40)]


@pytest.fixture
def recorder():
    return Recorder()


@pytest.fixture(params=[(floats, 1), (floats, 2), (blocks, 1), (blocks, 2)])
def served(request, recorder):
    product, threads = request.param
    with Runtime(threads=threads, logger=recorder) as runtime:
        network = runtime.load_blocking(wide(product), profiling=True, async_enabled=True)
        yield runtime, network, [network.run(ids)[0] for ids in QUERIES]


async def queued(runtime, calls):
    """Starts requests while all workers are held, so that they wait together."""
    gate = Gate()
    blocker = await runtime.load(linear(), debug_callback=gate)
    held = [await gate.hold(blocker.infer(rows())) for _ in range(runtime.threads)]
    tasks = [await start(call) for call in calls]
    gate.opened.set()
    await asyncio.gather(*held)
    return tasks


async def largest_convoy(runtime, recorder):
    await runtime.aclose()
    return max(event["convoy"] for event in recorder.named("inference.profile"))


@pytest.mark.parametrize("tenants", [1, 5])
async def test_members_have_the_bits_that_they_have_alone(served, recorder, tenants):
    runtime, network, alone = served
    calls = [network.infer(ids, tenant=f"t{at % tenants}") for at, ids in enumerate(QUERIES)]
    for task, expected in zip(await queued(runtime, calls), alone, strict=True):
        assert (await task)[0].tobytes() == expected.tobytes()
    assert await largest_convoy(runtime, recorder) > 2


async def test_members_fail_and_are_cancelled_by_themselves(served, recorder):
    runtime, network, alone = served
    inputs = [ids + WORDS * (at % 4 == 1) for at, ids in enumerate(QUERIES)]
    tasks = await queued(runtime, map(network.infer, inputs))
    for task in tasks[2::4]:
        task.cancel()
        await asyncio.sleep(0)
    for at, answer in enumerate(await asyncio.gather(*tasks, return_exceptions=True)):
        if at % 4 == 1:
            assert isinstance(answer, InputError)
        elif at % 4 != 2 or not isinstance(answer, asyncio.CancelledError):
            assert answer[0].tobytes() == alone[at].tobytes()
    assert await largest_convoy(runtime, recorder) > 2


async def test_runs_that_are_mostly_arithmetic_go_alone(served, recorder):
    runtime, network, _ = served
    calls = [network.infer(np.arange(WORDS)) for _ in range(6)]
    await asyncio.gather(*await queued(runtime, calls))
    assert await largest_convoy(runtime, recorder) == 1
