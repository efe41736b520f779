import json
import math

import numpy as np
import pytest

from manylane import InputError, Priority
from manylane.serving import protocol, tensors
from tests.serving.fuzzing import fuzz


def decode(blob=b"", request=(), **entry):
    entry = {"name": "x", "datatype": "FP32", "shape": [2], **entry}
    text = json.dumps({"inputs": [entry], **dict(request)}).encode()
    return protocol.decode_request(text + blob, str(len(text)))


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
    body, length = protocol.encode_response({}, {"x": array}, {"x": as_binary})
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
    assert protocol.decode_request(body, None).select_outputs(["y"]) == {"y": False}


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
    body, _ = protocol.encode_response({}, values, dict.fromkeys(values, False))
    maps, arrays = json.loads(body)["outputs"]
    assert (maps["datatype"], maps["data"]) == ("BYTES", ['{"0":0.25,"1":0.75}'])
    assert (arrays["shape"], arrays["data"]) == ([2], ["[0,1]", "[]"])


@pytest.mark.filterwarnings("error")
def test_mutated_requests_are_decoded_faithfully_or_refused():
    outcomes = fuzz(seed=0, count=4000)
    assert min(outcomes["accepted"], outcomes["refused"]) > 400  # Both ends are exercised.
