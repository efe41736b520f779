import json
import math
import random

import numpy as np
import pytest

from manylane import InputError, Priority, TensorInfo
from manylane.serving import large_json, protocol, tensors
from manylane.serving.refusals import Refusal
from tests.serving.fuzzing import fuzz, mutant, outcome
from tests.serving.helpers import decoded, encoded


def decode(blob=b"", request=(), **entry):
    entry = {"name": "x", "datatype": "FP32", "shape": [2], **entry}
    text = json.dumps({"inputs": [entry], **dict(request)}).encode()
    return decoded(text + blob, str(len(text)))


def binary(blob, **entry):
    return {"blob": blob, "parameters": {"binary_data_size": len(blob)}, **entry}


@pytest.mark.parametrize("as_binary", [False, True])
@pytest.mark.parametrize("datatype", tensors.DTYPES)
def test_extreme_values_come_back_unchanged(datatype, as_binary):
    dtype = tensors.DTYPES[datatype]
    if dtype.kind in "iu":
        values = [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1]
    else:
        others = {"b": [True, False] * 2, "O": ["", "é\0", '"\n', "日本"]}
        values = others.get(dtype.kind, [0.1, -math.inf, math.nan, -0.0])
    array = np.array(values, dtype).reshape(2, 2)
    body, length = encoded({"x": array}, as_binary)
    entry = json.loads(body[:length])["outputs"][0]
    back = decode(body[length or len(body) :], **entry).inputs["x"]
    assert (back.dtype, back.shape, repr(back.tolist())) == (dtype, (2, 2), repr(array.tolist()))


def test_data_may_be_nested_empty_or_a_scalar():
    assert decode(shape=[2, 1], data=[[1], [2.5]]).inputs["x"].tolist() == [[1], [2.5]]
    assert decode(shape=[2, 0], data=[[], []]).inputs["x"].shape == (2, 0)
    assert decode(**binary(b"", shape=[0, 3])).inputs["x"].shape == (0, 3)
    assert decode(shape=[], data=[4]).inputs["x"].tolist() == 4


def test_a_byte_order_mark_and_nulls_are_accepted():
    body = b'\xef\xbb\xbf{"id": null, "inputs": [], "outputs": null, "parameters": null}\r\n'
    assert decoded(body).select_outputs(["y"]) == {"y": False}


@pytest.mark.parametrize(
    ("number", "priority"), [(0, "MEDIUM"), (1, "HIGH"), (2, "MEDIUM"), (3, "LOW"), (99, "LOW")]
)
def test_priority_and_timeout(number, priority):
    inference = decode(data=[1, 2], request={"parameters": {"priority": number, "timeout": 2500}})
    assert (inference.priority, inference.timeout) == (Priority[priority], 0.0025)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"data": [1]}, r"input 'x': shape \[2\] has 2 elements, and data has 1"),
        ({"data": [[1, 2], [3]], "shape": [2, 2]}, "nested data does not have the shape"),
        ({"data": [1, "2"]}, "element 1 is a string"),
        ({"data": [1, None]}, "element 1 is null"),
        ({"data": [1, 2.5], "datatype": "INT32"}, "element 1 is a fraction"),
        ({"data": [1, True], "datatype": "INT32"}, "element 1 is a boolean"),
        ({"data": [1, 256], "datatype": "UINT8"}, "outside the range of UINT8"),
        ({"data": [1, -1], "datatype": "UINT64"}, "outside the range of UINT64"),
        ({"data": [1, 1e39]}, "outside the range of FP32"),
        ({"data": [1, 2], "datatype": "float32"}, "'float32' is not one of .*FP32"),
        ({"data": [], "shape": [-1]}, "inputs.0.shape.0"),
        ({"data": [], "shape": [0, 1 << 62]}, "past the limit"),
        ({}, "either data or"),
        (binary(bytes(8), data=[1, 2]), "either data or"),
        (binary(bytes(7)), "needs 8 bytes"),
        ({**binary(bytes(8)), "blob": bytes(7)}, "7 bytes are left"),
        ({**binary(bytes(8)), "blob": bytes(9)}, "belong to no input"),
        (binary(b"\x09\0\0\0ab", datatype="BYTES"), "ends inside element 0"),
        (binary(b"\1\0\0\0\xff", datatype="BYTES", shape=[1]), "not UTF-8"),
        ({"parameters": {"shared_memory_region": "a"}}, "shared_memory_region' is not a known"),
        ({"data": [1, 2], "request": {"parameters": {"timout": 1}}}, "timout' is not a known"),
        ({"data": [1, 2], "request": {"outputs": [{"name": "y"}] * 2}}, "twice"),
    ],
)
def test_a_bad_tensor_is_refused_with_the_cause(entry, cause):
    with pytest.raises(InputError, match=cause):
        decode(**entry)


def test_sequences_and_maps_become_json_strings():
    values = {"maps": [{0: 0.25, 1: 0.75}], "arrays": [np.arange(2), np.empty((5, 0))]}
    body, _ = encoded(values, False)
    maps, arrays = json.loads(body)["outputs"]
    assert (maps["datatype"], maps["data"]) == ("BYTES", ['{"0":0.25,"1":0.75}'])
    assert (arrays["shape"], arrays["data"]) == ([2], ["[0,1]", "[]"])


@pytest.mark.filterwarnings("error")
def test_mutated_requests_are_decoded_faithfully_or_refused():
    outcomes = fuzz(seed=0, count=4000)
    assert min(outcomes["accepted"], outcomes["refused"]) > 400  # Both ends are exercised.


@pytest.mark.parametrize("window", [5, 16])
def test_slices_change_nothing(monkeypatch, window):
    """But for nested rows that are empty, which are read only if they are few."""
    requests = [mutant(random.Random(seed)) for seed in range(1000)]
    requests = [each for each in requests if b"[[]" not in each[0]]
    whole = [outcome(*each) for each in requests]
    monkeypatch.setattr(large_json, "WINDOW", window)
    assert [outcome(*each) for each in requests] == whole


@pytest.mark.parametrize("indent", [None, 1])
def test_large_json_is_read_and_written_in_slices(indent):
    words = np.array(['a,"]', "\\", '\\"[{', "é:"] * 3000, object).reshape(6, -1)
    arrays = {"x": np.arange(30_000, dtype=np.float32).reshape(5, 60, 100), "words": words}
    entries = json.loads(encoded(arrays, False)[0])["outputs"]
    for data in ([x["data"] for x in entries], [x.tolist() for x in arrays.values()]):
        request = {"inputs": [x | {"data": each} for x, each in zip(entries, data, strict=True)]}
        body = json.dumps(request, indent=indent).encode()
        assert len([*protocol.decode_request(memoryview(body), None)]) > len(body) // 25_000
        for name, array in decoded(body).inputs.items():
            np.testing.assert_array_equal(array, arrays[name], strict=True)
    rows = request["inputs"][0]["data"][3]
    rows[7].append(rows[8].pop())
    with pytest.raises(InputError, match="nested data does not have the shape"):
        decoded(json.dumps(request).encode())


@pytest.mark.parametrize(
    "request_", [dict.fromkeys(map(str, range(70_000))), {"id": "x" * (9 << 20)}], ids=len
)
def test_json_that_is_large_without_tensors_is_refused_unparsed(monkeypatch, request_):
    monkeypatch.delattr(large_json, "from_json")
    with pytest.raises(Refusal, match="apart from tensors' data, the JSON is past the limit"):
        decoded(json.dumps(request_).encode())


@pytest.mark.parametrize(
    ("declared", "shape"),
    [((6,), (6,)), (("n", 3), (2, 3)), (("b", "n", 2), (1, 3, 2)), ((4,), None), (("n", 4), None)],
)
def test_a_raw_request_takes_its_shape_from_the_model(declared, shape):
    inference, infos = decoded(bytes(24), "0"), [TensorInfo("x", np.dtype(np.float32), declared)]
    if shape:
        assert inference.inputs_for(infos)["x"].shape == shape
    else:
        with pytest.raises(InputError, match="24 bytes do not tell or fill its shape"):
            inference.inputs_for(infos)
