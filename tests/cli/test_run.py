import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from manylane.backends import registry
from manylane.backends.reference import ReferenceBackend
from manylane.cli.comparison import compare
from manylane.cli.tensors import complete_inputs, plain_arrays, read_arrays, write_arrays
from manylane.graph import TensorInfo
from tests import zoo
from tests.profiling.helpers import X, checked, small_model


@pytest.mark.parametrize("option", ["x.npy", "x=x.npy", "all.npz", "x=all.npz"])
def test_inputs_from_files_and_outputs_to_a_file(manylane, option):
    np.save("x.npy", np.asfortranarray(X.astype(">f4")))
    np.savez("all.npz", x=X)
    result = manylane(f"run small.onnx -i {option} -o out.npz -n 7 -c 3 --threads 1 --json")
    (model,) = result.json["models"]
    assert (result.code, model["runs"], model["inputs"][0]["generated"]) == (0, 7, False)
    assert np.load("out.npz")["y"].tolist() == [[-2, -6, -12, -20]]


def test_several_models_with_profiles_details_and_a_log(manylane):
    line = "run small.onnx small.onnx --shape n=5 -n 3 --profile --network-details --log log -o out"
    for model in manylane(f"{line} --json").json["models"]:
        assert model["outputs"][0]["shape"] == [5, 4]
        assert {layer["count"] for layer in model["layers"]} == {3}
        assert len(model["details"]) == len(model["layers"])
    assert sorted(path.name for path in Path("out").iterdir()) == ["small-2.npz", "small.npz"]
    events = [checked(json.loads(text)) for text in Path("log").read_text().splitlines()]
    tenants = [event["tenant"] for event in events if event["event"] == "inference.profile"]
    assert sorted(tenants) == 3 * ["small"] + 3 * ["small-2"]
    printed = manylane(line).out
    assert all(text in printed for text in ("Slowest layers of small-2", "make_h", "generated"))


def test_comparing_with_saved_outputs(manylane):
    assert manylane("run small.onnx -o saved.npz").code == 0
    assert manylane("run small.onnx --compare-outputs saved.npz").code == 0
    np.save("off.npy", np.load("saved.npz")["y"] * 1.01)
    result = manylane("run small.onnx --compare-outputs off.npy")
    assert (result.code, "DIFFERS" in result.out, "0.0099" in result.out) == (3, True, True)
    assert manylane("run small.onnx --compare-outputs off.npy --tolerance 0.02").code == 0


class FaultyAdd(ReferenceBackend):
    name = "faulty"

    def create_workload(self, layer, inputs, outputs):
        if layer.op == "Add":
            return lambda a, b: [a - b]
        return super().create_workload(layer, inputs, outputs)


def test_the_first_layer_at_which_backends_disagree(manylane, monkeypatch):
    monkeypatch.setattr(registry, "_from_entry_point", lambda name: FaultyAdd())
    line = "run small.onnx --compare-backend reference"
    result = manylane(f"{line} --backends faulty")
    assert result.code == 3
    assert "The first layer to differ is make_g (Add on faulty, id 1), in g" in result.out
    result = manylane(f"{line} --json")
    (comparison,) = result.json["models"][0]["comparisons"]
    assert (result.code, comparison["first_difference"]) == (0, None)
    assert comparison["tensors_compared"] > 0


@pytest.mark.parametrize(
    "name", ["mnist_cntk_f32.onnx", "mlperf_resnet8_f32.tflite", "xgboost_classifier.onnx"]
)
def test_real_models_agree_with_the_reference_at_every_layer(manylane, name):
    result = manylane("run -n 1 --compare-backend reference", zoo.path(name))
    assert (result.code, "No layer differs" in result.out) == (0, True)


@pytest.mark.parametrize(
    ("line", "code", "cause"),
    [
        ("run absent.onnx", 1, "does not exist"),
        ("run small.onnx -i absent.npy", 1, "absent.npy: No such file"),
        ("run small.onnx -i small.onnx", 1, "not a whole .npy"),
        ("run small.onnx -i cut.npy", 1, "not a whole .npy"),
        ("run small.onnx -i doubles.npy", 1, "float64"),
        ("run small.onnx -i z=doubles.npy", 2, "'z', which is not one of: x"),
        ("run small.onnx -i doubles.npy -i x=doubles.npy", 2, "twice"),
        ("run small.onnx --shape 1,4", 2, "NAME=SIZES"),
        ("run small.onnx --shape m=1", 2, "not one of: x, n"),
        ("run small.onnx --shape n=1,2", 2, "one size"),
        ("run small.onnx --shape x=2,5", 1, "expected ['n', 4], got [2, 5]"),
        ("run small.onnx --shape n=99999999999999", 1, "past the limit"),
        ("run small.onnx --backends gpu", 2, "no backend 'gpu'"),
        ("run small.onnx -n 0", 2, "--iterations"),
        ("run small.onnx small.onnx -o one.npz", 2, "give a folder"),
        ("run small.onnx --log small.onnx", 2, "cannot also be written"),
        ("run small.onnx --log absent/log", 1, "No such file"),
        ("inspect small.onnx --shape x=3", 1, "expected ['n', 4], got [3]"),
        ("inspect small.onnx --precision half", 2, "bfloat16"),
        ("warm absent.onnx", 1, "does not exist"),
        ("report absent.jsonl", 1, "No such file"),
        ("report small.onnx", 1, "found no events"),
        ("report cut.npy --trace cut.npy", 2, "cannot also be written"),
    ],
)
def test_mistakes(manylane, line, code, cause):
    np.save("doubles.npy", X.astype(np.float64))
    Path("cut.npy").write_bytes(Path("doubles.npy").read_bytes()[:-3])
    result = manylane(line)
    assert (result.code, result.out) == (code, "")
    assert cause in result.err


def test_outputs_that_are_not_finite_stay_valid_json(manylane):
    onnx.save(small_model("z = Sub(x, x)  y = Div(z, z)"), "nan.onnx")
    (output,) = manylane("run nan.onnx --json").json["models"][0]["outputs"]
    assert (output["min"], output["not_finite"]) == (None, 4)


@pytest.mark.parametrize(
    ("actual", "expected", "agrees"),
    [
        ([1.0, np.nan, -np.inf], [1.0005, np.nan, -np.inf], True),
        ([1.0, np.nan], [1.0, 2.0], False),
        ([1.0, np.inf], [2.0, np.inf], False),
        ([np.inf], [-np.inf], False),
        ([0.5], [0.0], False),
        ([1.0], [[1.0]], False),
        ([50_000], [50_001], False),
        (["a"], ["b"], False),
        ([], [], True),
        (2.0, 2.0, True),
    ],
)
def test_what_counts_as_agreeing(actual, expected, agrees):
    assert compare(np.array(actual), np.array(expected), 1e-3)["agrees"] is agrees


def test_generated_inputs_follow_the_given_dimensions():
    infos = [TensorInfo(name, np.dtype(np.int64), ("batch", "length", None)) for name in "ab"]
    inputs = complete_inputs(infos, {"a": np.zeros((2, 7, 3), np.int64)}, {})
    assert inputs["b"].shape == (2, 7, 1)


def test_any_output_can_be_saved(tmp_path):
    values = {"file": X, "scores": [{"cat": 0.5}], "label": np.array(["é"], object), "none": None}
    write_arrays(tmp_path / "out.npz", plain_arrays(values))
    saved = {name: array.tolist() for name, array in read_arrays(tmp_path / "out.npz").items()}
    assert saved == {"file": X.tolist(), "scores/0/cat": 0.5, "label": ["é"]}


@pytest.mark.parametrize("command", ["run", "inspect"])
def test_a_bug_is_called_one(manylane, monkeypatch, command):
    monkeypatch.setattr("manylane.optimizer.driver.fold", lambda *_: {}["oops"])
    result = manylane(f"{command} small.onnx")
    assert result.code == 1 and "Internal error" in result.err and "KeyError: 'oops'" in result.err


def test_warm_fills_the_network_cache_that_run_reads(manylane, tmp_path):
    assert manylane(f"warm small.onnx --network-cache {tmp_path}/networks").code == 0
    [entry] = (tmp_path / "networks").iterdir()
    written = entry.stat().st_ino
    assert manylane(f"run small.onnx --network-cache {tmp_path}/networks").code == 0
    assert [each.stat().st_ino for each in (tmp_path / "networks").iterdir()] == [written]
