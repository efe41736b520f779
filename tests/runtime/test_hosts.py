"""Signal handlers, callbacks that call back, green threads, and a system that refuses."""

import errno
import mmap
import os
import random
import signal
import threading
from collections import Counter
from contextlib import contextmanager

import anyio
import pytest

import manylane as ml
from tests.runtime import helpers as h
from tests.workers.helpers import eventually


@contextmanager
def alarm(handler, seconds):
    previous = signal.signal(signal.SIGALRM, lambda *_: handler())
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


CALLS = {
    "run": lambda runtime, net: net.run(h.rows()),
    "load and unload": lambda runtime, net: runtime.load_blocking(h.linear()).unload_blocking(),
    "replace": lambda runtime, net: net.replace_blocking(h.linear()),
    "settings": lambda runtime, net: runtime.set_tenant("b", weight=2, memory_budget=1 << 30),
    "remove_tenant": lambda runtime, net: runtime.remove_tenant("b"),
    "reports": lambda runtime, net: (runtime.statistics(), net.profiler.summary()),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    "keywords",
    [{"profiling": True}, {"async_enabled": False}, {"backends": ["reference"]}],
    ids=lambda keywords: next(iter(keywords)),
)
def test_any_call_from_a_signal_handler_works_or_says_why_not(call, keywords):
    def handler():
        try:
            CALLS[call](runtime, net)
            endings["done"] += 1
        except ml.UsageError as error:
            assert "signal handler" in str(error)
            endings["refused"] += 1

    rng, x, endings = random.Random(0), h.rows(), Counter()
    expected = x @ h.weights(0)
    with ml.Runtime(threads=1) as runtime:
        net = runtime.load_blocking(h.linear(), **keywords)
        for count in range(60):
            with alarm(handler, (1 + 3 * rng.random()) / 10_000):
                while endings.total() == count:
                    assert (net.run(x)[0] == expected).all()
    assert endings["done"] and (call not in ("settings", "reports") or not endings["refused"])


def test_close_in_a_signal_handler_closes_whether_or_not_it_may_wait():
    rng, before = random.Random(0), set(threading.enumerate())
    for backends in 10 * [["cpu"], ["reference"]]:
        runtime = ml.Runtime(threads=1)
        net = runtime.load_blocking(h.softmaxes(), backends=backends)
        with (
            pytest.raises(ml.UsageError, match=r"closed|signal handler"),
            alarm(runtime.close, rng.random() / 1000 + 1e-5),
        ):
            while True:
                net.run(h.rows())
        with pytest.raises(ml.UsageError, match="closed"):
            net.run(h.rows())
        runtime.close()
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("threads", [1, 2])
def test_a_run_inside_a_run_needs_a_thread_of_its_own(threads):
    with ml.Runtime(threads=threads) as runtime:
        inner, answers = runtime.load_blocking(h.linear()), []
        outer = runtime.load_blocking(
            h.softmaxes(1), debug_callback=lambda *_: answers.append(inner.run(h.rows()))
        )
        for call in (outer.run, lambda x: anyio.run(outer.infer, x)):
            if threads == 1:
                with pytest.raises(ml.UsageError, match="inside another run"):
                    call(h.rows())
            else:
                call(h.rows())
                assert h.is_linear(answers.pop(), h.rows())


@pytest.mark.parametrize("allowed", [0, 1, 4])
def test_a_refused_thread_fails_the_load_and_the_next_one_tries_again(monkeypatch, allowed):
    def start(thread, original=threading.Thread.start):
        if len(set(threading.enumerate()) - before) >= allowed:
            raise RuntimeError("can't start new thread")
        original(thread)

    before = set(threading.enumerate())
    with ml.Runtime(threads=2) as runtime:
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", start)
            with pytest.raises(ml.OverloadedError, match="can't start new thread"):
                runtime.load_blocking(h.linear())
        assert h.is_linear(runtime.load_blocking(h.linear()).run(h.rows()), h.rows())
    eventually(lambda: set(threading.enumerate()) <= before)


@pytest.mark.parametrize(("module", "name"), [(mmap, "mmap"), (os, "pipe")])
def test_refused_memory_or_files_fail_one_request(monkeypatch, module, name):
    def refuse(*_, **__):
        raise OSError(errno.ENOMEM, "none is left")

    with ml.Runtime(threads=1) as runtime:
        net = runtime.load_blocking(h.softmaxes())

        async def infer():
            with monkeypatch.context() as patch:
                patch.setattr(module, name, refuse)
                with pytest.raises(ml.OverloadedError, match="none is left"):
                    await net.infer(h.rows())
            return await net.infer(h.rows())

        assert anyio.run(infer)[0].shape == (1, h.WIDTH)


@pytest.mark.parametrize("patched", ["before the import", "before the first load", "after it"])
def test_under_gevent(patched):
    pytest.importorskip("gevent")
    patch = "from gevent import monkey; monkey.patch_all()"
    steps = {"before the import": "", "before the first load": "", "after it": "", patched: patch}
    printed = h.run_program(
        f"""
        import gevent
        runtime = ml.Runtime(threads=2, memory_budget=WEIGHT_BYTES * 3 // 2)
        {steps["before the first load"]}
        nets = [runtime.load_blocking(linear(0))]
        {steps["after it"]}
        try:
            nets.append(runtime.load_blocking(linear(1), backends=["reference"]))
        except ml.UsageError as error:
            runtime.close()
            sys.exit(print(error))

        def client(seed):
            return all(is_linear(nets[seed].run(x := rows(n, 40)), x, seed) for n in range(10))

        print([each.get() for each in [gevent.spawn(client, n % 2) for n in range(6)]])
        runtime.close()
        """,
        first=steps["before the import"],
    )
    assert printed.endswith("before the first load" if patched == "after it" else str(6 * [True]))
