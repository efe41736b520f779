"""`manylane serve` as a process, driven by Triton's own clients."""

import http.client
import json
import signal
import socket

import numpy as np
import pytest
import tritonclient.http as triton
import tritonclient.http.aio as triton_aio
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from manylane.cli import main
from tests.runtime import helpers as models
from tests.serving.helpers import MIXED_INPUTS, count_request, fill, oracle, serving, wait_for


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return fill(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    with serving(folder, tmp_path_factory.mktemp("server"), "--profile") as server:
        yield server


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.address) as client:
        yield client


def as_inputs(arrays, binary=True):
    inputs = []
    for name, array in arrays.items():
        inputs.append(triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array, binary)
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
    result = client.infer("mixed", as_inputs(MIXED_INPUTS, binary_inputs), outputs=outputs)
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


def test_health_metadata_and_repository(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.get_server_metadata()["name"] == "manylane"
    assert client.get_model_metadata("ranker") == {
        "name": "ranker",
        "versions": ["2", "10"],
        "platform": "onnx_onnxv1",
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, models.WIDTH]}],
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [-1, models.WIDTH]}],
    }
    assert client.is_model_ready("pair") and not client.is_model_ready("absent")
    client.unload_model("pair")
    assert not client.is_model_ready("pair")
    client.load_model("pair")
    ready = {"name": "pair", "version": "1", "state": "READY", "reason": ""}
    assert ready in client.get_model_repository_index()
    with pytest.raises(InferenceServerException, match="config' is not a known field"):
        client.load_model("pair", config="{}")


def test_id_priority_and_timeout_reach_the_scheduler(client, server):
    result = client.infer("linear", as_inputs({"x": models.rows()}), request_id="r1", priority=1)
    assert result.get_response()["id"] == "r1"
    (event,) = wait_for(
        lambda: [e for e in server.events("inference.profile") if e.get("request_id") == "r1"]
    )
    assert event["priority"] == "HIGH"
    assert client.is_model_ready("counter")
    with pytest.raises(InferenceServerException, match=r"504.*network 'counter': the timeout"):
        client.infer("counter", as_inputs({"trips": np.array(models.ENDLESS)}), timeout=50_000)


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
        ([], 1, "in use"),
    ],
)
def test_mistakes_on_the_command_line(folder, capsys, options, code, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit) as stop:
        main(["serve", str(folder), "--port", str(taken.getsockname()[1]), *options])
    assert stop.value.code == code and cause in capsys.readouterr().err
