import os
import shutil
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "name", ["a:b\\c", "[b]50% #1=?", ".hid\nden", os.fsdecode(b"caf\xe9")], ids=ascii
)
def test_every_command_takes_any_name(manylane, name):
    model, log, saved, page = (f"./{name}.{kind}" for kind in ("onnx", "jsonl", "npz", "html"))
    shutil.copy("small.onnx", model)
    run = "run -n 1 --backends reference"
    assert manylane(run, "--profile", model, "--log", log, "-o", saved).code == 0
    assert manylane(run, model, "-o", name).code == 0
    assert manylane(run, model, "--compare-outputs", name).code == 0
    assert manylane("inspect --backends reference", model, "--dot", f"{name}.dot").code == 0
    assert manylane("report", log, "--html", page, "--trace", f"{name}.json").code == 0
    assert manylane("report --json", log).json["networks"][0]["network"] == name
    assert all(Path(file).stat().st_size for file in (saved, page, f"{name}.dot", f"{name}.json"))


def test_a_loop_of_links_is_an_ordinary_error(manylane):
    Path("loop").symlink_to("loop")
    result = manylane("run loop --log log.jsonl")
    assert (result.code, "cannot be read" in result.err) == (1, True)
