"""Seeded mutation fuzzing of the HTTP tensor decoder. `bench/serving.py fuzz` runs it for long."""

import copy
import json
import math
import random
from collections import Counter

import numpy as np

from manylane import InputError
from manylane.serving import tensors
from tests.serving.helpers import at_once, decoded

_ODD_VALUES = [
    *(None, True, "", "x" * 300, "\ud800", "\0", [], [[]], [[1], 2], {}, {"a": 1}),
    *(0, 1, -1, 2, 255, 256, 2**31, 2**32, 2**63, 2**64, -(2**63) - 1, 10**400),
    *(0.5, 1.0, 7e4, 1e39, 1e308, math.nan, math.inf),
    *([0, 2**62], [2**40] * 4, [0, 2**32, 2**32], [1] * 33, [0], [2, 3, 1], [6]),
    *tensors.DTYPES,
]
_ODD_BYTES = [b"\xff\xff\xff\xff", b"\0\0\0\0", b"[" * 2000, b"9" * 5000, b"1e999", b"\\", b'"']
_ODD_LENGTHS = [None, "", "-1", "1e3", " 5", "²", "9" * 5000]


def fuzz(seed, count):
    """Counts requests by outcome. Anything but tensors or an `InputError` is raised."""
    outcomes = Counter()
    for case in range(count):
        body, json_length = mutant(random.Random(f"{seed}/{case}"))
        try:
            outcomes[outcome(body, json_length)] += 1
        except Exception as error:
            error.add_note(f"seed {seed}, case {case}: {json_length=}, {body=}")
            raise
    return outcomes


def outcome(body, json_length):
    try:
        inference = decoded(body, json_length)
    except InputError as error:
        assert 0 < len(str(error).encode()) < 4096
        return "refused"
    if inference.inputs == body:
        return "raw"
    # What was accepted must be what the request said, by an independent reading of it.
    split = len(body) if json_length is None else int(json_length)
    rest = body[split:]
    for entry in json.loads(body[:split])["inputs"]:
        array = inference.inputs[entry["name"]]
        assert list(array.shape) == entry["shape"]
        assert array.dtype == tensors.DTYPES[entry["datatype"]]
        if entry.get("data") is not None:
            said = np.array(entry["data"], object).reshape(array.shape)
            if array.dtype.kind in "biuO":
                assert list(array.flat) == list(said.flat)
            else:
                rounded = said.astype(float).astype(array.dtype)
                assert np.array_equal(array.astype(float), rounded.astype(float), equal_nan=True)
        else:
            size = entry["parameters"]["binary_data_size"]
            said, rest = rest[:size], rest[size:]
            said = bytes(map(bool, said)) if array.dtype == bool else said
            assert at_once(tensors.to_bytes(array)) == said
    assert not rest
    return "accepted"


def mutant(chance):
    request, blob = _valid_request(chance)
    for _ in range(chance.choice([0, 1, 1, 2])):
        _mutate_json(chance, request)
    text = json.dumps(request).encode()
    if chance.random() < 0.25:
        text = _mutate_bytes(chance, text)
    if chance.random() < 0.25:
        blob = _mutate_bytes(chance, blob)
    json_length = str(len(text)) if blob else None
    if chance.random() < 0.1:
        json_length = chance.choice([*_ODD_LENGTHS, str(len(text) + chance.randint(-3, 3))])
    return text + blob, json_length


def _valid_request(chance):
    inputs, blob = [], b""
    for name in "abc"[: chance.randint(1, 3)]:
        datatype = chance.choice(list(tensors.DTYPES))
        shape = chance.choice([[], [0], [3], [2, 3], [2, 0, 2], [1, 2, 2]])
        array = np.arange(math.prod(shape)).reshape(shape)
        array = (array.astype(str) if datatype == "BYTES" else array).astype(
            tensors.DTYPES[datatype]
        )
        entry = {"name": name, "datatype": datatype, "shape": shape}
        if chance.random() < 0.5:
            blob += (data := at_once(tensors.to_bytes(array)))
            entry["parameters"] = {"binary_data_size": len(data)}
        else:
            entry["data"] = (array if shape and chance.random() < 0.5 else array.ravel()).tolist()
        inputs.append(entry)
    outputs = [{"name": "y", "parameters": {"binary_data": True}}]
    parameters = {"priority": 1, "timeout": 1000}
    return {"id": "1", "inputs": inputs, "outputs": outputs, "parameters": parameters}, blob


def _mutate_json(chance, request):
    places, containers = [], [request]
    for container in containers:
        for key in container if isinstance(container, dict) else range(len(container)):
            places.append((container, key))
            if isinstance(container[key], dict | list):
                containers.append(container[key])
    container, key = chance.choice(places)
    action = chance.random()
    if action < 0.15:
        del container[key]
    elif action < 0.3 and isinstance(container, list):
        container.append(copy.deepcopy(container[key]))
    else:
        container[key] = copy.deepcopy(chance.choice(_ODD_VALUES))


def _mutate_bytes(chance, data):
    start = chance.randint(0, len(data))
    patch = chance.choice(
        [b"", chance.randbytes(1), chance.randbytes(4), chance.choice(_ODD_BYTES)]
    )
    return data[:start] + patch + data[start + chance.choice([0, 1, len(patch), len(data)]) :]
