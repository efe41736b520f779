import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import onnx
import pytest

from manylane.formats.outline import outline
from manylane.profiling.text import printable
from manylane.sources import fetch
from tests import zoo
from tests.profiling.helpers import HOSTILE, small_model


def test_a_model_that_loads(manylane):
    onnx.save(small_model("h = Softmax(x)  y = Softmax<axis = 0>(h)"), "two.onnx")
    result = manylane("inspect two.onnx --shape n=1000 --json").json
    assert [(x["name"], x["dtype"], x["shape"]) for x in result["inputs"]] == [
        ("x", "float32", ["n", 4])
    ]
    assert sum(row["count"] for row in result["operators"]) == len(result["layers"])
    assert result["memory"]["working_bytes"] >= 1000 * 4 * 4
    assert "for x [1, 4]" in manylane("inspect two.onnx").out


def test_a_model_that_cannot_be_loaded(manylane):
    onnx.save(small_model("h = other.Warp(x)  g = other.Fold(h)  y = Neg(g)"), "odd.onnx")
    result = manylane("inspect odd.onnx --json")
    assert (result.code, result.json["outputs"][0]["name"]) == (1, "y")
    assert len(result.json["operators"]) == 3
    assert all(op in result.err for op in ("Warp", "Fold"))
    assert "[n, 4]" in manylane("inspect odd.onnx").out


def test_a_file_that_is_no_model(manylane):
    Path("page.onnx").write_text("<!DOCTYPE html><title>404</title>")
    result = manylane("inspect page.onnx")
    assert (result.code, result.out, "HTML" in result.err) == (1, "", True)


def test_a_quantized_tflite_model(manylane):
    path = zoo.path("mlperf_anomaly_int8.tflite")
    result = manylane("inspect", path)
    assert (result.code, "int8, scale 0.391" in result.out) == (0, True)
    declared = outline(fetch(path))
    assert (declared.inputs[0].shape[1], set(declared.operators)) == (640, {"FULLY_CONNECTED"})


@pytest.fixture
def hostile_model(manylane):
    model = small_model("y = Neg(x)")
    model.graph.node[0].name = model.graph.node[0].input[0] = model.graph.input[0].name = HOSTILE
    onnx.save(model, "hostile.onnx")


@pytest.mark.parametrize(
    "line", ["inspect", "run --profile --network-details", "run --shape nothing=1"]
)
def test_names_stay_text_in_the_terminal(manylane, hostile_model, line):
    result = manylane(line, "hostile.onnx")
    printed = result.out + result.err
    assert printable(HOSTILE.strip()) in printed
    assert printed.replace("\n", "").isprintable()


def test_names_stay_text_in_dot(manylane, hostile_model):
    source = manylane("inspect hostile.onnx --dot -").out
    assert manylane("inspect hostile.onnx --dot graph.dot").code == 0
    assert Path("graph.dot").read_text("utf-8") == source
    assert source.count(" -> ") == 2
    if shutil.which("dot") is None:
        pytest.skip("Graphviz is not installed")
    svg = subprocess.run(["dot", "-Tsvg", "graph.dot"], capture_output=True, check=True).stdout
    texts = [node.text for node in ElementTree.fromstring(svg).findall(".//{*}text")]
    assert texts.count(printable(HOSTILE)) == 2
