import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from manylane import InputError
from manylane.backends.reference import ReferenceBackend
from manylane.backends.reference.blas import one_blas_thread
from manylane.graph import Tensor
from manylane.operators import make_layer

LARGE = [np.zeros((64, 64))]


def blas_threads():
    counts = {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}
    if not counts:
        pytest.skip("NumPy has no BLAS whose threads can be set")
    return counts


def test_blas_has_one_thread_until_the_last_holder_leaves():
    with threadpool_limits(2, "blas"):
        with one_blas_thread(LARGE):
            with one_blas_thread(LARGE):
                assert min(blas_threads()) == 1
            assert min(blas_threads()) == 1
        assert blas_threads() == {2}


def test_a_setting_that_the_application_makes_meanwhile_stays():
    with threadpool_limits(2, "blas"):
        with one_blas_thread(LARGE):
            threadpool_limits(3, "blas")
        assert blas_threads() == {3}


def test_a_failure_is_an_input_error_that_names_the_layer():
    inputs = [Tensor("x", np.dtype(np.float32), (3,)), Tensor("i", np.dtype(np.int64), ())]
    layer = make_layer("Gather", inputs, name="pick")
    run = ReferenceBackend().create_workload(layer, [x.info for x in inputs], [layer.output.info])
    assert run(np.float32([5, 6, 7]), np.array(2)) == [7]
    with pytest.raises(InputError, match=r"'pick'.*index 3"):
        run(np.float32([5, 6, 7]), np.array(3))
