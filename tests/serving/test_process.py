"""`manylane serve` as a process, driven by Triton's own clients."""

import http.client
import json
import queue
import re
import signal
import socket
import subprocess
import sys
from functools import partial

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton
import tritonclient.http.aio as triton_aio
import trustme
from gevent import ssl
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from manylane.cli import main
from tests.runtime import helpers as models
from tests.serving.helpers import (
    KEYS,
    MIXED_INPUTS,
    accumulator,
    count_request,
    fill,
    oracle,
    serving,
    wait_for,
    write,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = fill(tmp_path_factory.mktemp("models"))
    write(folder / "sums.onnx", accumulator())
    return folder


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    options = "--profile", "--grpc-port", "0", "--max-body", "1MB"
    state = "--model-option", 'sums:state={"before": "after"}'
    with serving(folder, tmp_path_factory.mktemp("server"), *options, *state) as server:
        yield server


class Transport:
    """Either of Triton's clients, with the little in which they differ."""

    def __init__(self, module, address, **options):
        self.module, self.client = module, module.InferenceServerClient(address, **options)
        self.as_json = {"as_json": True} if module is triton_grpc else {}

    def infer(self, model, arrays, **keywords):
        return self.client.infer(model, as_inputs(arrays, self.module), **keywords)

    def get(self, what, *arguments):
        """Over gRPC, 64-bit numbers come as strings."""
        answer = json.dumps(getattr(self.client, f"get_{what}")(*arguments, **self.as_json))
        return json.loads(re.sub(r'"(-?\d+)"', r"\1", answer))


@pytest.fixture(params=["http", "grpc"])
def either(request, server):
    sides = {"http": (triton, server.address), "grpc": (triton_grpc, server.grpc_address)}
    with (transport := Transport(*sides[request.param])).client:
        yield transport


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.address) as client:
        yield client


def as_inputs(arrays, module=triton, **options):
    inputs = []
    for name, array in arrays.items():
        inputs.append(module.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array, **options)
    return inputs


def check(result, expected):
    for name, array in expected.items():
        found = result.as_numpy(name)
        if array.dtype == object:
            assert [x.decode() if isinstance(x, bytes) else x for x in found] == list(array)
        elif array.dtype.kind == "f":
            np.testing.assert_allclose(found, array, rtol=1e-5, strict=True)
        else:
            np.testing.assert_array_equal(found, array, strict=True)


def start_counting(server, **parameters):
    """Gives the connection, once the run is under way."""
    connection = http.client.HTTPConnection(server.address, timeout=60)
    connection.request("POST", "/v2/models/counter/infer", json.dumps(count_request(**parameters)))
    wait_for(lambda: 'manylane_tenant_pending{tenant="default"} 1.0' in metrics(server), 60)
    return connection


def metrics(server):
    connection = http.client.HTTPConnection(server.address, timeout=60)
    connection.request("GET", "/metrics", headers={"connection": "close"})
    return connection.getresponse().read().decode()


@pytest.mark.parametrize("binary_outputs", [False, True])
@pytest.mark.parametrize("binary_inputs", [False, True])
def test_blocking_client_gets_onnx_runtimes_answers(client, folder, binary_inputs, binary_outputs):
    expected = oracle(folder / "mixed.onnx", MIXED_INPUTS)
    outputs = [triton.InferRequestedOutput(name, binary_outputs) for name in expected]
    result = client.infer(
        "mixed", as_inputs(MIXED_INPUTS, binary_data=binary_inputs), outputs=outputs
    )
    check(result, expected)
    assert ("data" not in result.get_output("y")) == binary_outputs


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
async def test_aio_client_gets_onnx_runtimes_answers(server, folder, compression):
    inputs = {"x": models.rows(count=600)}
    async with triton_aio.InferenceServerClient(server.address) as client:
        assert await client.is_model_ready("ranker", "2")
        result = await client.infer(
            "ranker", as_inputs(inputs), "2", request_compression_algorithm=compression
        )
    check(result, oracle(folder / "ranker/2/model.onnx", inputs))


def test_answers(either, folder):
    expected = oracle(folder / "mixed.onnx", MIXED_INPUTS)
    check(either.infer("mixed", MIXED_INPUTS), expected)
    result = either.infer("mixed", MIXED_INPUTS, outputs=[either.module.InferRequestedOutput("y")])
    assert result.as_numpy("echoed") is None
    inputs = {"x": models.rows(count=600)}
    check(
        either.infer("ranker", inputs, model_version="2"),
        oracle(folder / "ranker/2/model.onnx", inputs),
    )


@pytest.mark.parametrize(
    ("model", "rows", "cause"),
    [
        ("absent", 1, r"(404|NOT_FOUND).*unknown model 'absent'"),
        ("pair", 1, r"(400|INVALID_ARGUMENT).*unknown input 'x'"),
        ("linear", 1000, "413|RESOURCE_EXHAUSTED"),
    ],
)
def test_errors(either, model, rows, cause):
    with pytest.raises(InferenceServerException, match=cause):
        either.infer(model, {"x": models.rows(count=rows)})


def test_health_metadata_and_repository(either):
    client = either.client
    assert client.is_server_live() and client.is_server_ready()
    assert either.get("server_metadata")["name"] == "manylane"
    assert either.get("model_metadata", "ranker") == {
        "name": "ranker",
        "versions": [2, 10],
        "platform": "onnx_onnxv1",
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, models.WIDTH]}],
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [-1, models.WIDTH]}],
    }
    assert client.is_model_ready("pair") and not client.is_model_ready("absent")
    client.unload_model("pair")
    assert not client.is_model_ready("pair")
    client.load_model("pair")
    rows = index["models"] if "models" in (index := either.get("model_repository_index")) else index
    assert [row["state"] for row in rows if row["name"] == "pair"] == ["READY"]
    with pytest.raises(InferenceServerException, match="config' is not a known field"):
        client.load_model("pair", config="{}")


def test_configuration_and_statistics(either):
    config = either.get("model_config", "sums")
    config = config.get("config", config)
    assert config["input"] == [{"name": "x", "data_type": "TYPE_FP32", "dims": [1]}]
    assert config["output"] == [{"name": "y", "data_type": "TYPE_FP32", "dims": [1]}]
    assert config["sequence_batching"] == {"max_sequence_idle_microseconds": 60_000_000}

    def successes(*model):
        rows = either.get("inference_statistics", *model)["model_stats"]
        (row,) = [row for row in rows if (row["name"], row["version"]) == ("ranker", 10)]
        return row["inference_stats"]["success"].get("count", 0)

    before = successes("ranker")
    either.infer("ranker", {"x": models.rows()})
    wait_for(lambda: successes("ranker", "10") == successes() == before + 1)


def test_sequences(either):
    def add(value, sequence_id, model="sums", **flags):
        result = either.infer(model, {"x": np.float32([value])}, sequence_id=sequence_id, **flags)
        return result.as_numpy("y").item()

    assert [add(1, 5, sequence_start=True), add(10, "five", sequence_start=True)] == [1, 10]
    assert [add(2, 5), add(20, "five"), add(9, 0), add(3, 5, sequence_end=True)] == [3, 30, 9, 6]
    assert add(1, "five", sequence_start=True, sequence_end=True) == 1
    with pytest.raises(InferenceServerException, match="'5' is not open"):
        add(1, 5)
    with pytest.raises(InferenceServerException, match="has no state"):
        add(1, 5, "linear", sequence_start=True)


def test_a_stream_of_grpc_goes_on_after_an_error(server):
    results = queue.Queue()
    with triton_grpc.InferenceServerClient(server.grpc_address) as client:
        client.start_stream(lambda result, error: results.put(error or result.as_numpy("y").item()))
        for at, shape in enumerate([1, 1, 2, 1]):
            inputs = as_inputs({"x": np.ones(shape, np.float32)}, triton_grpc)
            client.async_stream_infer("sums", inputs, sequence_id=9, sequence_start=not at)
        first, second, error, third = (results.get(timeout=60) for _ in range(4))
    assert (first, second, third) == (1, 2, 3) and "input 'x'" in str(error)


def test_typed_contents_over_grpc(server, folder):
    request = service_pb2.ModelInferRequest(model_name="mixed")
    fields = {"x": "fp32", "ids": "int64", "flags": "bool", "words": "bytes"}
    for name, array in MIXED_INPUTS.items():
        values = [x.encode() if isinstance(x, str) else x for x in array.ravel().tolist()]
        about = {"name": name, "datatype": np_to_triton_dtype(array.dtype), "shape": array.shape}
        request.inputs.add(**about, contents={f"{fields[name]}_contents": values})
    with grpc.insecure_channel(server.grpc_address) as channel:
        response = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request)
    check(triton_grpc.InferResult(response), oracle(folder / "mixed.onnx", MIXED_INPUTS))


def test_id_priority_and_timeout_reach_the_scheduler(either, server):
    name = either.module.__name__
    either.infer("linear", {"x": models.rows()}, request_id=name, priority=1)
    (event,) = wait_for(
        lambda: [e for e in server.events("inference.profile") if e.get("request_id") == name]
    )
    assert event["priority"] == "HIGH"
    assert either.client.is_model_ready("counter")
    with pytest.raises(InferenceServerException, match=r"(504|DEADLINE).*'counter': the timeout"):
        either.infer("counter", {"trips": np.array(models.ENDLESS)}, timeout=50_000)


def test_tls_and_keys_that_are_read_again(folder, tmp_path):
    def answers(key):
        for transport in transports:
            try:
                yield bool(transport.client.get_server_metadata({"authorization": f"Bearer {key}"}))
            except InferenceServerException as error:
                yield error.status()

    def reload(text, event):
        keys.write_text(text)
        server.process.send_signal(signal.SIGHUP)
        return wait_for(lambda: server.events(event))[0]

    authority, (keys, root, pem) = trustme.CA(), (tmp_path / name for name in ("k", "r", "p"))
    authority.cert_pem.write_to_path(root)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    keys.write_text(KEYS)
    options = "--keys", keys, "--tls-cert", pem, "--tls-key", pem, "--grpc-port", "0"
    with serving(folder, tmp_path, *options) as server:
        trusting = partial(ssl.create_default_context, cafile=root)
        transports = [
            Transport(triton, server.address, ssl=True, ssl_context_factory=lambda **_: trusting()),
            Transport(triton_grpc, server.grpc_address, ssl=True, root_certificates=str(root)),
        ]
        assert [*answers("ads-key")] == [True, True]
        rotated = KEYS.replace("ads-key", "new-key")
        assert "weight" in reload(rotated + "weight = 0", "server.keys_rejected")["error"]
        assert [*answers("ads-key")] == [True, True]
        reload(rotated, "server.keys_reloaded")
        assert [*answers("ads-key")] == ["401", "StatusCode.UNAUTHENTICATED"]
        assert [*answers("new-key")] == [True, True]


def test_a_log_that_is_stuck_cannot_keep_the_server_from_ending(folder):
    command = [sys.executable, "-m", "manylane", "serve", folder, "--port", "0", "--access-log"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            connection = http.client.HTTPConnection(
                process.stderr.readline().split("//")[-1].strip()
            )
            for _ in range(500):
                connection.request("GET", "/v2")
                assert connection.getresponse().read()
            process.terminate()
            assert process.wait(30) == 0
        finally:
            process.kill()


def test_a_client_that_leaves_cancels_its_run(server):
    start_counting(server).close()
    wait_for(lambda: 'runs_total{outcome="cancelled",tenant="default"} 1.0' in metrics(server))
    wait_for(lambda: 'responses_total{code="499",tenant="default"} 1.0' in metrics(server))


def test_sigterm_lets_requests_end_and_delivers_the_log(folder, tmp_path):
    with serving(folder, tmp_path) as server:
        with triton.InferenceServerClient(server.address) as client:
            client.load_model("counter")
        connection = start_counting(server, timeout=1_500_000)
        server.process.send_signal(signal.SIGTERM)
        assert connection.getresponse().status == 504  # Its own end, and not the signal's.
        assert server.process.wait(30) == 0
        assert len(server.events("network.unloaded")) == 1


@pytest.mark.parametrize(
    ("options", "code", "cause"),
    [
        (["--keys", "absent.toml"], 2, "absent.toml cannot be read"),
        (["--memory-budget", "much"], 2, "such as 500MB"),
        (["--max-body", "0"], 2, "1 byte or more"),
        (["--tls-key", "key.pem"], 2, "go together"),
        (["--model-option", "linear"], 2, "MODEL:KEY=VALUE"),
        (["--model-option", "linear:max_batch=many"], 2, "'linear': max_batch must be"),
        ([], 1, "in use"),
    ],
)
def test_mistakes_on_the_command_line(folder, capsys, options, code, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit) as stop:
        main(["serve", str(folder), "--port", str(taken.getsockname()[1]), *options])
    assert stop.value.code == code and cause in capsys.readouterr().err
