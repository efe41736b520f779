import io
import os
import pickle
import zipfile

import numpy as np
import onnx
import pytest

from manylane import ModelError, UnsupportedError, UsageError
from manylane.formats import read_model
from manylane.sources import digest, fetch
from tests.formats.helpers import floats, model

WEIGHTS = floats(3000)
TEXT = "g (float[3000] x) => (float[3000] y) { y = Add(x, w) }"
DATA = model(TEXT, w=WEIGHTS).SerializeToString()
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
ODD_NAMES = ["W:0", "c:", "a\\b", "50%2F #1?", " a\nb ", ".hidden", "..a", os.fsdecode(b"caf\xe9")]


def weights_of(graph):
    return graph.layers[0].operand(1).value


def assert_loads(source):
    np.testing.assert_array_equal(weights_of(read_model(source)), WEIGHTS)


def save_external(folder, location="weights.bin"):
    """A model that names `location`, with its real data in weights.bin."""
    folder.mkdir(parents=True, exist_ok=True)
    proto = model(TEXT, w=WEIGHTS)
    onnx.external_data_helper.set_external_data(proto.graph.initializer[0], "x", offset=4)
    name = os.fsencode(location)  # protobuf's classes take only UTF-8, but files hold any bytes
    proto.graph.initializer[0].external_data[0].value = "?" * len(name)
    proto.graph.initializer[0].ClearField("raw_data")
    (folder / "weights.bin").write_bytes(bytes(4) + WEIGHTS.tobytes())
    (folder / "model.onnx").write_bytes(
        proto.SerializeToString().replace(b"?" * len(name), name, 1)
    )
    return folder / "model.onnx"


def checkpoint():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    return file.getvalue()


@pytest.mark.parametrize("name", ["m.onnx", "モデル 1.ONNX", "wrong.tflite", "bare", *ODD_NAMES])
def test_the_name_does_not_matter(tmp_path, name):
    (tmp_path / name).write_bytes(DATA)
    assert_loads(tmp_path / name)
    assert_loads(str(tmp_path / name))


@pytest.mark.parametrize("form", [bytes, bytearray, memoryview, onnx.load_from_string, read_model])
def test_models_in_memory(form):
    assert_loads(form(DATA))


def test_later_changes_do_not_reach_a_graph():
    buffer = bytearray(DATA)
    original = read_model(buffer)
    buffer[:] = bytes(len(buffer))
    original.layers[0].operand(1).value = weights_of(original).copy()
    copy = read_model(original)
    weights_of(original)[:] = 0
    original.layers[0].op = "Mul"
    np.testing.assert_array_equal(weights_of(copy), WEIGHTS)
    assert copy.layers[0].op == "Add"
    assert copy.layers[0].inputs[0] is copy.inputs[0] is not original.inputs[0]
    assert copy.profiler is not original.profiler


def test_a_fetched_model_and_its_digest_outlive_the_file(tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(DATA)
    fetched = fetch(path)
    path.write_bytes(model(TEXT, w=-WEIGHTS).SerializeToString())
    assert digest(fetched.content) == digest(DATA) != digest(path) == digest(path.read_bytes())
    assert_loads(fetched)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (DATA[:2], "cut short"),
        (DATA[:5000], "cut short"),
        (DATA[:-1], "cut short"),
        (DATA[: DATA.rindex(b"B\x04")], "cut short"),
        (LFS_POINTER, "Git LFS pointer"),
        (b"\xef\xbb\xbf\r\n<!DOCTYPE html><html>", "HTML page"),
        (checkpoint(), "PyTorch"),
        (pickle.dumps({}, 2), "PyTorch"),
        ((264).to_bytes(8, "little") + b'{"w":{"dtype":"F32"', "safetensors"),
        (b'{"error": "Entry not found"}', "JSON"),
        (b"Entry not found", "neither an ONNX nor a TFLite model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_files_are_named_for_what_they_are(tmp_path, content, message):
    (path := tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(ModelError, match=message):
        read_model(path)


def test_paths_that_are_not_files(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    cases = {"": "directory", "gone": "does not exist", "pipe": "regular", "\0": "cannot be read"}
    for name, message in cases.items():
        with pytest.raises(ModelError, match=message):
            read_model(tmp_path / name)


def test_wrong_arguments():
    with pytest.raises(UsageError, match="not int"):
        read_model(3)
    with pytest.raises(UsageError, match="only TFLite"):
        read_model(DATA, signature="serve")
    with pytest.raises(UnsupportedError, match="opset 99 of ONNX is too new"):
        read_model(model(TEXT, 99, w=WEIGHTS))


@pytest.mark.parametrize("location", ["weights.bin", "./weights.bin", ".\\weights.bin"])
def test_external_data(tmp_path, location):
    assert_loads(save_external(tmp_path, location))


@pytest.mark.parametrize(
    ("location", "file"),
    [*((name, name) for name in ODD_NAMES), ("a\\b", "a/b"), ("./a//b", "a/b"), ("a/../b", "b")],
    ids=ascii,
)
def test_external_data_under_any_name(tmp_path, location, file):
    path = save_external(tmp_path, location)
    (tmp_path / "a").mkdir()
    (tmp_path / "weights.bin").rename(tmp_path / file)
    assert_loads(path)


def test_a_model_and_its_data_may_be_linked_from_another_folder(tmp_path):
    for file in save_external(tmp_path / "real").parent.iterdir():
        (tmp_path / file.name).symlink_to(file)
    assert_loads(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "external data.*does not exist"), (bytes(99), "cut short"), (LFS_POINTER, "Git LFS")],
)
def test_wrong_external_data(tmp_path, content, message):
    path = save_external(tmp_path, "other.bin")
    if content:
        (tmp_path / "other.bin").write_bytes(content)
    with pytest.raises(ModelError, match=message):
        read_model(path)


def test_external_data_needs_a_folder(tmp_path):
    with pytest.raises(ModelError, match="load the model by path"):
        read_model(save_external(tmp_path).read_bytes())


def test_external_data_stays_in_the_folder(tmp_path):
    theirs = save_external(tmp_path / "theirs").with_name("weights.bin")
    (tmp_path / "ours").mkdir()
    (tmp_path / "ours" / "link").symlink_to(theirs)
    (tmp_path / "ours" / "up").symlink_to("..")
    climbs = ["../theirs/weights.bin", "..\\theirs\\weights.bin", "a/../../theirs/weights.bin"]
    for location in (*climbs, str(theirs), "link", "up/theirs/weights.bin"):
        with pytest.raises(ModelError, match="outside the model's folder"):
            read_model(save_external(tmp_path / "ours", location))
