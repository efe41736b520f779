"""Many Arm systems have pages of 16 or 64 KiB. A process here is only told that it has them."""

import pytest

from tests.runtime.helpers import run_program

PRETEND = """
import mmap

class Strict(mmap.mmap):
    def madvise(self, advice, start=0, *length):
        import ctypes
        address = ctypes.addressof(ctypes.c_char.from_buffer(self)) + start
        # A whole mapping begins at a page by itself.
        assert not start or address % mmap.PAGESIZE == 0
        ADVICE.append(advice)
        super().madvise(advice, start, *length)

ADVICE, mmap.mmap, mmap.PAGESIZE = [], Strict, {}
"""


@pytest.mark.parametrize("page", [16 << 10, 64 << 10])
def test_weights_are_counted_and_evicted_in_whole_pages(page):
    program = """
        import numpy as np
        from tests.networks.helpers import model, noise

        text = "g (float[1, 100] x) => (y) { h = MatMul(x, a) y = MatMul(h, b) }"
        x = noise(1, 100)
        with ml.Runtime(threads=2) as runtime:
            weights = [{"a": noise(100, 6000, seed=n), "b": noise(6000, 1, seed=n)} for n in (1, 2)]
            nets = [runtime.load_blocking(model(text, **each)) for each in weights]
            assert mmap.MADV_NOHUGEPAGE in ADVICE
            answers, before = [net.run(x)[0] for net in nets], runtime.statistics()
            assert before.weight_bytes % mmap.PAGESIZE == before.working_bytes % mmap.PAGESIZE == 0
            runtime.set_tenant("default", memory_budget=before.weight_bytes * 3 // 4)
            for net, answer in [*zip(nets, answers)] * 2:
                assert np.array_equal(net.run(x)[0], answer)
            assert all(each.evictions for each in runtime.statistics().networks)
            assert mmap.MADV_DONTNEED in ADVICE
    """
    run_program(program, first=PRETEND.format(page))
