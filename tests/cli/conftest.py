import json
from typing import NamedTuple

import onnx
import pytest

from manylane.cli import main
from tests.profiling.helpers import small_model


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def manylane(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder that holds `small.onnx`. An uncaught error fails the test."""
    monkeypatch.chdir(tmp_path)
    onnx.save(small_model(), "small.onnx")

    def call(line, *more):
        with pytest.raises(SystemExit) as stop:
            main([*line.split(), *map(str, more)])
        return Result(stop.value.code, *capsys.readouterr())

    return call
