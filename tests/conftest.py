import sys

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("seeded"), max_examples=200)
settings.register_profile("emulated", settings.get_profile("seeded"), max_examples=8)
settings.load_profile("seeded")  # For another: pytest --hypothesis-profile thorough


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A worker takes a whole file, or all tests of one width, which one compiler then serves."""
    for item in items:
        bits = item.callspec.params.get("vector_bits") if hasattr(item, "callspec") else None
        item.add_marker(pytest.mark.xdist_group(str(bits or item.nodeid.partition("::")[0])))


class _SkipWithoutWheels:
    """The last resort of imports, on a Python for which these have no wheels yet."""

    def find_spec(self, name, *_):
        if name in ("ai_edge_litert", "onnxruntime", "ray"):
            pytest.skip(f"{name} is not available for this Python", allow_module_level=True)


if sys.version_info >= (3, 15):
    sys.meta_path.append(_SkipWithoutWheels())
