import os

import pytest

ASKED = os.environ.get("MANYLANE_VECTOR_BITS")


@pytest.fixture(params=[int(ASKED)] if ASKED else [128, 256, 512], scope="module", autouse=True)
def vector_bits(request):
    """Every kernel test runs at all three widths, on any CPU, unless one is asked for."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MANYLANE_VECTOR_BITS", str(request.param))
        yield request.param
