import pytest

import manylane as ml
from manylane.text import Generator
from tests.profiling.helpers import Recorder
from tests.text import folders


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return folders.write(tmp_path_factory.mktemp("text") / "tiny")


@pytest.fixture(scope="session")
def network_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("networks")


@pytest.fixture
def log():
    return Recorder()


@pytest.fixture
def runtime(log, network_cache):
    with ml.Runtime(threads=2, logger=log, network_cache=network_cache) as runtime:
        yield runtime


@pytest.fixture
def generator(runtime, folder):
    return Generator.load_blocking(runtime, folder)


@pytest.fixture
def logged(runtime, log):
    """Closes the runtime, and gives one field of each generation's event."""

    def field(name):
        runtime.close()
        return [event[name] for event in log.named("generation.ended")]

    return field
