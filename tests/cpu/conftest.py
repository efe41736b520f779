import pytest


@pytest.fixture(params=[128, 256, 512], scope="module", autouse=True)
def vector_bits(request):
    """Every kernel test runs at all three widths, whatever this CPU has."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MANYLANE_VECTOR_BITS", str(request.param))
        yield request.param
