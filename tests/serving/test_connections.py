"""Clients that misbehave, against a server in this process whose patience is short."""

import asyncio
import json
import socket

import pytest

import manylane as ml
from manylane.serving import answers, connection, intake, listener
from manylane.serving.grpc import server as grpc_server
from manylane.serving.repository import Repository
from manylane.serving.service import Service, Settings
from tests.profiling.helpers import Recorder
from tests.runtime import helpers as models
from tests.runtime.helpers import until
from tests.serving.helpers import tensor, write
from tests.text import folders

LIVE = b"GET /v2/health/live HTTP/1.1\r\nhost: x\r\n"


class Served:
    def __init__(self, server, port, log):
        self.server, self.port, self.log = server, port, log

    async def send(self, data):
        (link := socket.socket()).setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        link.connect(("127.0.0.1", self.port))
        reader, writer = await asyncio.open_connection(sock=link, limit=1024)
        writer.write(data)
        return reader, writer

    async def causes(self, count=1):
        await until(lambda: len(self.log.named("server.refused")) >= count)
        return [event["error"] for event in self.log.named("server.refused")]

    async def until_all_are_closed(self):
        await until(lambda: not self.server.server_state.connections)


@pytest.fixture
async def served(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "HEAD_SECONDS", 0.5)
    monkeypatch.setattr(answers, "STALL_SECONDS", 0.5)
    monkeypatch.setattr(listener, "MOST_CONNECTIONS", 8)
    write(tmp_path / "linear.onnx", models.linear())
    folders.write(tmp_path / "chat", config={"n_ctx": 10**6})
    async with ml.Runtime(threads=1, logger=(log := Recorder())) as runtime:
        service = Service(
            Repository(runtime, tmp_path, {}, {}), Settings(None, 1, 8 << 20, (), False, 60)
        )
        with listener.listen("127.0.0.1", 0) as link:
            ready = asyncio.Event()
            server = listener.Server(service, link, None, None, lambda _: ready.set())
            serving = asyncio.create_task(server.serve([]))
            await ready.wait()
            yield Served(server, link.getsockname()[1], log)
            server.should_exit = True
            await serving


def post(path, request):
    body = json.dumps(request).encode()
    return f"POST {path} HTTP/1.1\r\ncontent-length: {len(body)}\r\n\r\n".encode() + body


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (LIVE, "the head did not arrive"),
        (LIVE + b"\r\n" + LIVE, None),
        (LIVE + b"x: " + b"a" * (1 << 20), "the head is past the limit"),
        (LIVE + b"x: y\r\n" * 200 + b"\r\n", "128 headers"),
        (b"GET /" + b"a" * (1 << 20), "the head is past the limit"),
        (LIVE + b"transfer-encoding: chunked\r\n\r\n0\r\nx: " + b"a" * (1 << 20), "past the limit"),
        ((LIVE + b"\r\n") * 1000, "ahead of their answers"),
        (
            b"POST /v2/repository/index HTTP/1.1\r\ncontent-length: 99999999\r\n\r\n{",
            "the body is past",
        ),
        (b"\x16\x03\x01 hello", "not valid HTTP"),
        (b"", None),
    ],
    ids=range(10),
)
async def test_each_stage_is_bounded(served, data, cause):
    _, writer = await served.send(data)
    await until(lambda: served.server.server_state.connections or served.log.events)
    await served.until_all_are_closed()
    assert cause is None or cause in (await served.causes())[0]
    writer.close()


async def test_the_longest_silent_connection_makes_room(served, monkeypatch):
    monkeypatch.setattr(connection, "HEAD_SECONDS", 600)
    silent = [await served.send(b"") for _ in range(8)]
    reader, _ = await served.send(LIVE + b"\r\n")
    assert b"200" in await reader.readline()
    assert await silent[0][0].read() == b"" and len(served.server.server_state.connections) == 8


async def test_an_answer_that_is_not_read_counts_until_it_is_dropped(served):
    large = post(
        "/v2/models/linear/infer", {"inputs": [tensor("x", "FP32", models.rows(count=500))]}
    )
    reader, _writer = await served.send(large)
    assert b"200" in await reader.readline()
    small, _other = await served.send(post("/v2/repository/index", {}))
    assert b"429" in await small.readline()
    assert "the answer was not read in time" in await served.causes(2)
    await served.until_all_are_closed()
    small, _other = await served.send(post("/v2/repository/index", {}))
    assert b"200" in await small.readline()


async def test_a_client_that_stops_reading_ends_its_generation(served):
    request = {
        "model": "chat",
        "prompt": "a",
        "max_tokens": 10**5,
        "ignore_eos": True,
        "stream": True,
    }
    reader, _writer = await served.send(post("/v1/completions", request))
    assert b"200" in await reader.readline()
    await until(lambda: served.log.named("generation.ended"))
    (event,) = served.log.named("generation.ended")
    assert event["reason"] == "abandoned" and event["generated_tokens"] < 3000


def frame(kind, flags, stream, payload=b""):
    """Of HTTP/2. No client library can be made to leave an answer unread."""
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


@pytest.mark.parametrize("sends_message", [False, True])
async def test_a_call_of_grpc_counts_until_it_is_dropped(served, monkeypatch, sends_message):
    for name in ("RETIRING_SECONDS", "GRACE_SECONDS"):
        monkeypatch.setattr(grpc_server, name, 1)
    monkeypatch.setattr(intake, "UPLOAD_SECONDS", 0.5)
    allowance = (service := served.server._service).desk.allowances["default"]
    server, port = await grpc_server.start(service, "127.0.0.1", 0, None)
    headers = {":method": "POST", ":scheme": "http", ":authority": "x", "te": "trailers"}
    headers[":path"] = "/inference.GRPCInferenceService/ServerMetadata"
    headers = dict(sorted(headers.items())) | {"content-type": "application/grpc"}
    head = "".join(f"\0{chr(len(key))}{key}{chr(len(x))}{x}" for key, x in headers.items())
    no_window = frame(4, 0, 0, (4).to_bytes(2) + bytes(4))
    _reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + no_window + frame(4, 1, 0))
    writer.write(frame(1, 4, 1, head.encode()) + frame(0, 1, 1, bytes(5)) * sends_message)
    await until(lambda: allowance.requests)
    await asyncio.sleep(0.1)
    assert allowance.requests == 1
    await until(lambda: not allowance.requests)
    await server.stop(None)
