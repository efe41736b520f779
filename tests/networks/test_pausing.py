"""A run that is paused after every work item gives the bits of one that is never paused."""

import asyncio
from unittest import mock

import numpy as np
import pytest

import manylane as ml
from manylane_workers import pool
from tests.networks.decoder import decoder, request
from tests.networks.helpers import bits, model, noise
from tests.runtime.helpers import ENDLESS, Recorder, counter


def images():
    text = """g (float[1, 16, H, W] x) => (float[1, 16, 1, 1] y, float[1, 16, H, W] b) {
        a = Conv <pads = [1, 1, 1, 1]> (x, w)
        b = Conv <pads = [1, 1, 1, 1], group = 16> (a, depthwise)
        y = GlobalAveragePool(b)
    }"""
    source = model(text, w=noise(16, 16, 3, 3), depthwise=noise(16, 1, 3, 3))
    return source, noise(1, 16, 150, 150)


def long_rows():
    text = """g (float[A, B] x) => (float[A, K] top, int64[A, K] at, float[A, 1] total) {
        sums = CumSum(x, axis)
        soft = Softmax(sums)
        top, at = TopK(sums, k)
        total = ReduceSum(soft, one)
    }"""
    return model(text, axis=1, k=[50], one=[1]), noise(3, 150_000)


def recurrence():
    text = """g (float[T, N, 6] x) => (float[T, 1, N, 20] y) {
        y = LSTM <hidden_size = 20> (x, w, r)
    }"""
    return model(text, w=noise(1, 80, 6), r=noise(1, 80, 20) / 9), noise(9000, 8, 6)


def loop():
    text = """g (float[N] x) => (float[N] y) {
        y = Loop(trips, "", x) <body = b (int64 i, bool go, float[N] a) => (bool more, float[N] c) {
            more = Identity(go)
            b = Softmax(a)
            c = Add(a, b)
        }>
    }"""
    return model(text, trips=30), noise(100)


def prompt():
    return decoder(), request(np.arange(200).reshape(2, 100) % 50)


@pytest.mark.parametrize("make", [images, long_rows, recurrence, loop, prompt])
@pytest.mark.parametrize("threads", [1, 2])
async def test_bits_do_not_depend_on_pauses(make, threads):
    source, inputs = make()
    with ml.Runtime(threads=1) as runtime:
        expected = bits(runtime.load_blocking(source).run(inputs).values())
    log = Recorder()
    with mock.patch.multiple(pool, SLICE_NS=0, LONG_SLICE_NS=0):  # a slice is one work item
        async with ml.Runtime(threads=threads, logger=log) as runtime:
            network = await runtime.load(source, profiling=True)
            # A run pauses only while another waits, so rivals want every core to the end.
            rival = await runtime.load(counter())
            rivals = [asyncio.create_task(rival.infer(ENDLESS, tenant=t)) for t in "yz"[:threads]]
            answers = await asyncio.gather(*[network.infer(inputs, tenant=t) for t in "abc"])
            for each in rivals:
                each.cancel()
            await asyncio.wait(rivals)
    assert [bits(each.values()) for each in answers] == [expected] * 3
    assert [len(each["slices"]) >= 10 for each in log.named("inference.profile")] == [True] * 3
