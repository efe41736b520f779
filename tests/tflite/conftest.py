import pytest

import manylane as ml


@pytest.fixture(scope="module", autouse=True)
def lasting_compiler():
    """The compiler's process ends with the last runtime, and takes a second to start again."""
    with ml.Runtime(threads=1):
        yield
