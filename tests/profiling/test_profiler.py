import tracemalloc

import pytest

from manylane.errors import UsageError
from manylane.profiling.profiler import Profiler
from manylane.profiling.summary import RECENT_RUNS
from tests.profiling.helpers import LAYERS, enabled_profiler, made_up_run


def test_summary_of_known_runs():
    profiler = enabled_profiler()
    for time_us in (100, 200, 600):
        profiler.record(made_up_run((time_us, 100)))
    profiler.record(made_up_run((9999, 1), status="cancelled"))
    dense, squash = profiler.summary()
    assert (dense.id, dense.name, dense.op, dense.backend) == (0, "dense", "MatMul", "cpu")
    assert (dense.count, dense.mean_us, dense.min_us, dense.max_us) == (3, 300, 100, 600)
    assert (dense.p50_us, dense.p90_us) == pytest.approx((200, 520))
    assert (dense.share, squash.share) == (0.75, 0.25)
    assert (dense.operations, dense.bytes, dense.gflops) == (15e6, 30e3, 50)
    assert squash.gigabytes_per_second == 8


def test_a_layer_that_took_no_time_has_no_rate():
    profiler = enabled_profiler()
    profiler.record(made_up_run((0, 0)))
    assert [(layer.share, layer.gflops) for layer in profiler.summary()] == [(0, 0), (0, 0)]


def test_sampling_and_switching():
    profiler = Profiler()
    assert not profiler.samples_next()
    profiler.enable(every=3)
    assert [profiler.samples_next() for _ in range(5)] == [True, False, False, True, False]
    profiler.disable()
    assert not any(profiler.samples_next() for _ in range(3))


def test_threshold_counts_waiting():
    profiler = enabled_profiler(slower_than=0.001)
    assert not profiler.record(made_up_run())
    assert profiler.summary() == ()
    assert profiler.record(made_up_run(queue_ns=600_000))
    assert profiler.summary()[0].count == 1


@pytest.mark.parametrize(
    "keywords", [{"every": 0}, {"every": 1.5}, {"slower_than": -1}, {"slower_than": float("nan")}]
)
def test_bad_settings_are_refused(keywords):
    with pytest.raises(UsageError, match=next(iter(keywords))):
        Profiler().enable(**keywords)


def test_summary_restarts_after_a_replacement_or_a_reset():
    profiler = enabled_profiler()
    profiler.record(made_up_run())
    profiler.record(made_up_run((7,), layers=LAYERS[:1], layer_costs=None))
    assert [(layer.count, layer.mean_us) for layer in profiler.summary()] == [(1, 7)]
    profiler.reset()
    assert profiler.summary() == ()


def test_memory_is_constant_and_percentiles_are_recent():
    profiler = enabled_profiler()
    profiler.record(made_up_run((9000, 1)))
    tracemalloc.start()
    for _ in range(4 * RECENT_RUNS):
        profiler.record(made_up_run((5, 1)))
    grown, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert grown < 4 * RECENT_RUNS * 8
    assert (profiler.summary()[0].p99_us, profiler.summary()[0].max_us) == (5, 9000)
