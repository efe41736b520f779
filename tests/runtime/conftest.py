import pytest

import manylane as ml


@pytest.fixture
async def runtime():
    """Entered and left from different tasks, as pytest-asyncio does with any fixture."""
    async with ml.Runtime(threads=2) as runtime:
        yield runtime
