"""Folders of small models, requests for them, and a real server process."""

import json
import re
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import onnx.parser
import onnxruntime

from manylane.serving import protocol
from manylane.serving.answers import Body
from tests.profiling.helpers import checked
from tests.runtime import helpers as models
from tests.workers.helpers import PATIENCE

KEYS = """\
version = 1

[tenants.search]
keys = ["search-key"]
weight = 3
max_pending = 2
memory_budget = "64 MiB"
models = ["linear", "count*"]

[tenants.ads]
keys = ["ads-key", "ads-next-key"]
models = ["linear", "pair"]

[tenants.operations]
keys = ["admin-key"]
admin = true
"""

MIXED = """
<ir_version: 10, opset_import: ["": 21]>
mixed (float[n, 3] x, int64[n] ids, bool[n] flags, string[n] words)
    => (float[n, 3] y, int64[n] doubled, bool[n] negated, string[n] echoed) {
    y = Softmax(x)  doubled = Add(ids, ids)  negated = Not(flags)  echoed = Identity(words)
}
"""
MIXED_INPUTS = {
    "x": np.array([[0.1, -2, 3], [4, 5.5, 6]], np.float32),
    "ids": np.array([(1 << 61) + 1, -7]),
    "flags": np.array([True, False]),
    "words": np.array(["naïve 日本", ""], object),
}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def fill(folder):
    write(folder / "linear.onnx", models.linear())
    write(folder / "pair.onnx", models.sum_and_difference())
    write(folder / "counter.onnx", models.counter())
    write(folder / "mixed.onnx", onnx.parser.parse_model(MIXED).SerializeToString())
    for version in (2, 10):
        write(folder / "ranker" / str(version) / "model.onnx", models.linear(version))
    return folder


def oracle(path, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def tensor(name, datatype, array):
    array = np.asarray(array)
    return {
        "name": name,
        "datatype": datatype,
        "shape": array.shape,
        "data": array.ravel().tolist(),
    }


def linear_request(**parameters):
    return {"inputs": [tensor("x", "FP32", models.rows())], "parameters": parameters}


def is_linear(response, seed=0):
    assert response.status_code == 200, response.text
    return (
        response.json()["outputs"][0]["data"] == (models.rows() @ models.weights(seed))[0].tolist()
    )


def count_request(trips=models.ENDLESS, **parameters):
    return {"inputs": [tensor("trips", "INT64", trips)], "parameters": parameters}


def wait_for(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


class Server:
    def __init__(self, process, address, grpc_address, log):
        self.process, self.address, self.log = process, address, log
        self.grpc_address = grpc_address

    def events(self, name):
        whole_lines = self.log.read_text().split("\n")[:-1]
        return [checked(event) for event in map(json.loads, whole_lines) if event["event"] == name]


@contextmanager
def serving(folder, scratch, *options):
    log, errors = scratch / "events.jsonl", scratch / "stderr.txt"
    command = [sys.executable, "-m", "manylane", "serve", folder, "--port", "0", "--log", log]
    with errors.open("w") as file, subprocess.Popen([*command, *options], stderr=file) as process:

        def address():
            assert process.poll() is None, errors.read_text()
            found = re.findall(r"(127\.0\.0\.1:\d+)\n", errors.read_text())
            return len(found) > ("--grpc-port" in options) and (found[0], found[-1])

        try:
            yield Server(process, *wait_for(address, 60), log)
        finally:
            process.kill()
    assert "Traceback" not in errors.read_text(), errors.read_text()


def decoded(body, json_length=None):
    return at_once(protocol.decode_request(memoryview(body), json_length))


def encoded(values, binary):
    """A response's body, and the length of its JSON if binary tensors follow that."""
    body = Body()
    length = at_once(protocol.encode_response(body, {}, values, dict.fromkeys(values, binary)))
    return b"".join(body.pieces()), length


def at_once(steps):
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


def accumulator():
    """With state={"before": "after"}, `y` is the sum of all its inputs so far."""
    return onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        sums (float[1] x, float[1] before) => (float[1] y, float[1] after) {
            after = Add(x, before)  y = Identity(after)
        }""").SerializeToString()
