"""A program for `test_ray.py`: two replicas serve four models, and one replica is killed."""

import http.client
import ipaddress
import json
import re
import socket
import sys
from pathlib import Path

import httpx2
import numpy as np
import ray
import tritonclient.http as triton
from ray import serve
from tritonclient.utils import InferenceServerException

from manylane.serving.ray import application
from tests.runtime import helpers as models
from tests.serving.helpers import oracle, wait_for, write
from tests.text import encoders, folders

NAMES = [f"m{seed}" for seed in range(4)]
X = models.rows()


def keep_to_loopback():
    """Each replica opens a gRPC port on all interfaces, and Ray has no setting for that."""
    from ray.serve._private import replica

    bind = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: bind(server, "127.0.0.1:0")


def descendants():
    import psutil  # Ray brings it along.

    return psutil.Process().children(recursive=True)


def replicas():
    return [each for each in descendants() if "ServeReplica" in " ".join(each.cmdline()[:1])]


def routed(name):
    return {"serve_multiplexed_model_id": name}


def answers(client, folder, name):
    """False if the request was lost. A wrong answer is an error."""
    x = triton.InferInput("x", X.shape, "FP32").set_data_from_numpy(X)
    try:
        result = client.infer(name, [x], headers=routed(name))
    except InferenceServerException as error:
        print(error, file=sys.stderr)
        return False
    assert np.array_equal(result.as_numpy("y"), oracle(folder / f"{name}.onnx", {"x": X})["y"])
    return True


def neighbours(address, name):
    """The models on the replica to which Ray sends requests for `name`."""
    connection = http.client.HTTPConnection(address, timeout=60)
    connection.request("GET", "/metrics", headers=routed(name))
    metrics = connection.getresponse().read().decode()
    return set(re.findall(r'manylane_model_resident\{.*model="(\w+)"', metrics))


def exercise(folder, address):
    client = triton.InferenceServerClient(address, network_timeout=120)
    report = {"before": [answers(client, folder, name) for name in NAMES]}
    wait_for(lambda: all(NAMES[-1] in neighbours(address, NAMES[-1]) for _ in range(10)), 30)
    report["listening"] = sorted(
        {
            str(getattr(ip := ipaddress.ip_address(each.laddr.ip), "ipv4_mapped", None) or ip)
            for process in descendants()
            for each in process.net_connections()
            if each.status == "LISTEN"
        }
    )
    report["replicas"] = len(replicas())
    victim = replicas()[0]
    victim.kill()
    # A request that was on its way to the victim may be lost.
    wait_for(lambda: answers(client, folder, NAMES[0]), 60)
    report["after"] = [answers(client, folder, name) for name in NAMES * 2]
    wait_for(lambda: all(len(neighbours(address, name)) <= 2 for name in NAMES), 30)
    request = {"model": "vectors", "input": encoders.TEXTS}
    reply = httpx2.post(f"http://{address}/v1/embeddings", json=request, timeout=120).json()
    found = [each["embedding"] for each in reply["data"]]
    np.testing.assert_allclose(found, encoders.vectors(encoders.TEXTS), atol=2e-5)
    request = {"model": "chat", "prompt": "a", "stream": True}
    reply = httpx2.post(f"http://{address}/v1/completions", json=request, timeout=120)
    assert reply.text.endswith("data: [DONE]\n\n")
    assert client.get_model_config(NAMES[0])["backend"] == "manylane"
    try:
        client.unload_model(NAMES[0])
    except InferenceServerException as error:
        report["unload"] = error.status()
    return report


def main(folder, scratch):
    for seed, name in enumerate(NAMES):
        write(folder / f"{name}.onnx", models.linear(seed))
    encoders.write(folder / "vectors")
    folders.write(folder / "chat")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ray.init(
        "local",
        num_cpus=2,
        include_dashboard=False,
        object_store_memory=80 << 20,
        runtime_env={"worker_process_setup_hook": keep_to_loopback},
        _temp_dir=scratch,
    )
    try:
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        serve.run(application({"folder": folder, "replicas": 2, "models_per_replica": 2}))
        (folder / "report.json").write_text(json.dumps(exercise(folder, f"127.0.0.1:{port}")))
    finally:
        ray.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
