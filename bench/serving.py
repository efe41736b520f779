"""What the server costs beside the library, how it bears overload, and long fuzzing of its decoder.

    python bench/serving.py throughput minilm.onnx --shape sequence_length=128
    python bench/serving.py overload minilm.onnx --shape sequence_length=128
    python bench/serving.py fuzz --count 1000000

Each prints its figures beside their targets, and exits with 1 if one is missed. Linux only.
"""

import argparse
import asyncio
import json
import mmap
import re
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import uvloop

import manylane as ml
from manylane.cli.options import parse_shapes
from manylane.cli.tensors import complete_inputs
from manylane.serving import protocol, tensors

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.serving.fuzzing import fuzz
from tests.serving.helpers import at_once, encoded, serving

MAX_CONNECTIONS = 900
PATIENCE = 120


class Connection(asyncio.BufferedProtocol):
    """Sends ready-made bytes and reads only the head of an answer: it shares the server's cores."""

    def __init__(self):
        self.buffer = bytearray(1 << 16)

    @classmethod
    async def open(cls, address):
        host, port = address.split(":")
        return (await asyncio.get_running_loop().create_connection(cls, host, int(port)))[1]

    def connection_made(self, transport):
        self.transport, self.answer = transport, None

    def connection_lost(self, error):
        if self.answer is not None and not self.answer.done():
            self.answer.set_exception(error or ConnectionError("the server hung up"))

    def ask(self, request):
        """Gives a future of the status."""
        self.filled, self.end = 0, None
        self.answer = asyncio.get_running_loop().create_future()
        self.transport.write(request)
        return self.answer

    def get_buffer(self, hint):
        if self.filled == len(self.buffer):
            self.buffer = self.buffer + self.buffer
        return memoryview(self.buffer)[self.filled :]

    def buffer_updated(self, count):
        self.filled += count
        if self.end is None and (blank := self.buffer.find(b"\r\n\r\n", 0, self.filled)) >= 0:
            self.head, self.start = bytes(self.buffer[:blank]), blank + 4
            self.end = self.start + int(re.search(rb"\ncontent-length: (\d+)", self.head)[1])
        if self.filled == self.end and not self.answer.done():
            self.answer.set_result(int(self.head[9:12]))


def make_request(inputs, binary):
    body, length = encoded(inputs, binary)
    entries = json.loads(body[:length])["outputs"]
    text = json.dumps({"inputs": entries, "parameters": {"binary_data_output": binary}}).encode()
    body = text + body[length or len(body) :]
    head = (
        "POST /v2/models/model/infer HTTP/1.1\r\nhost: localhost\r\n"
        f"{protocol.JSON_LENGTH_HEADER}: {len(text)}\r\ncontent-length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body


async def check_answer(address, request, expected):
    """A rate counts only for the library's own answer."""
    connection = await Connection.open(address)
    status = await asyncio.wait_for(connection.ask(request), PATIENCE)
    connection.transport.close()
    body = bytes(connection.buffer[connection.start : connection.end])
    assert status == 200, body
    length = re.search(rb"inference-header-content-length: (\d+)", connection.head)
    text, rest = (body[: int(length[1])], body[int(length[1]) :]) if length else (body, b"")
    for entry in json.loads(text)["outputs"]:
        size = entry.get("parameters", {}).get("binary_data_size", 0)
        data, rest = entry.get("data", memoryview(rest[:size])), rest[size:]
        found = at_once(tensors.decode(entry["datatype"], entry["shape"], data))
        np.testing.assert_array_equal(found, at_once(tensors.as_tensor(expected[entry["name"]]))[1])


async def closed_loop(calls, seconds):
    """Requests per second, with each of `calls` repeated as soon as it is answered."""
    start = time.perf_counter()

    async def client(call):
        count = 0
        while time.perf_counter() - start < seconds:
            await call()
            count += 1
        return count

    counts = await asyncio.wait_for(asyncio.gather(*map(client, calls)), seconds + PATIENCE)
    return sum(counts) / (time.perf_counter() - start)


async def server_rate(address, request, arguments):
    async def call(connection):
        assert await connection.ask(request) == 200, connection.head

    connections = [await Connection.open(address) for _ in range(arguments.in_flight)]
    rate = await closed_loop([lambda c=each: call(c) for each in connections], arguments.seconds)
    for connection in connections:
        connection.transport.close()
    return rate


async def open_loop(address, request, rate, seconds):
    """Sends at `rate` whatever the answers. Gives latencies in ms by status, from the time due."""
    idle = [await Connection.open(address) for _ in range(MAX_CONNECTIONS)]
    latencies, start = defaultdict(list), time.perf_counter()

    async def send(connection, due):
        status = await connection.ask(request)
        latencies[status].append((time.perf_counter() - due) * 1e3)
        idle.append(connection)

    async with asyncio.timeout(seconds + PATIENCE), asyncio.TaskGroup() as sending:
        for index in range(round(rate * seconds)):
            due = start + index / rate
            await asyncio.sleep(max(0, due - time.perf_counter()))
            if idle:
                sending.create_task(send(idle.pop(), due))
            else:
                latencies["unsent"].append(0)
    for connection in idle:
        connection.transport.close()
    return latencies, time.perf_counter() - start


@contextmanager
def library_and_server(arguments, *options):
    with tempfile.TemporaryDirectory() as name, ml.Runtime(threads=arguments.threads) as runtime:
        net = runtime.load_blocking(arguments.model)
        inputs = complete_inputs(net.inputs, {}, parse_shapes(arguments.shape), 0)
        shutil.copy(arguments.model, Path(name, f"model{arguments.model.suffix}"))
        with serving(name, Path(name), "--threads", str(arguments.threads), *options) as server:
            yield net, inputs, server, make_request(inputs, not arguments.json)


def verdict(line, met):
    print(f"{line}{'' if met else '  MISSED'}")
    return met


async def throughput(arguments):
    with library_and_server(arguments) as (net, inputs, server, request):
        await check_answer(server.address, request, await net.infer(inputs))
        calls, ratios = [lambda: net.infer(inputs)] * arguments.in_flight, []
        for _ in range(arguments.rounds):  # Taking turns, so that both meet the same noise.
            library = await closed_loop(calls, arguments.seconds)
            served = await server_rate(server.address, request, arguments)
            print(f"library {library:,.1f}/s, server {served:,.1f}/s")
            ratios.append(served / library)
    ratio = statistics.median(ratios)
    return verdict(f"server over library: {ratio:.3f} (target: 0.85 or more)", ratio >= 0.85)


async def overload(arguments):
    with library_and_server(arguments) as (net, inputs, server, request):
        await check_answer(server.address, request, await net.infer(inputs))
        capacity = await server_rate(server.address, request, arguments)
        statm, megabytes = Path(f"/proc/{server.process.pid}/statm"), []
        flood = asyncio.create_task(
            open_loop(server.address, request, 10 * capacity, arguments.seconds * arguments.rounds)
        )
        while (await asyncio.wait([flood], timeout=0.1))[1]:
            megabytes.append(int(statm.read_text().split()[1]) * mmap.PAGESIZE / 1e6)
        latencies, seconds = flood.result()
        await check_answer(server.address, request, await net.infer(inputs))
    counts = {status: len(times) for status, times in latencies.items()}
    print(f"capacity {capacity:,.1f}/s; under ten times that, {counts[200] / seconds:,.1f}/s")
    p50, p99 = np.percentile(latencies[429] or [np.inf], [50, 99])
    early, late = max(megabytes[: len(megabytes) // 2]), max(megabytes[len(megabytes) // 2 :])
    verdicts = [
        verdict(f"answers: {counts} (target: all 200 or 429)", counts.keys() == {200, 429}),
        verdict(f"refusals: p50 {p50:.1f} ms, p99 {p99:.1f} ms (target: under 50)", p99 < 50),
        verdict(
            f"peak memory: {early:.0f} MB, then {late:.0f} MB (target: within 5%)",
            late <= 1.05 * early,
        ),
    ]
    return all(verdicts)


async def transports(arguments):
    """Both by tritonclient's clients for asyncio, which share the server's cores."""
    import tritonclient.grpc.aio as by_grpc
    import tritonclient.http.aio as by_http
    from tritonclient.utils import np_to_triton_dtype

    def calls(module, client):
        given = [
            module.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
            for name, x in inputs.items()
        ]
        return [lambda: client.infer("model", given)] * arguments.in_flight

    with library_and_server(arguments, "--grpc-port=0") as (_, inputs, server, request):
        async with (
            by_http.InferenceServerClient(server.address) as first,
            by_grpc.InferenceServerClient(server.grpc_address) as second,
        ):
            sides, ratios = (calls(by_http, first), calls(by_grpc, second)), []
            await sides[0][0]()
            for _ in range(arguments.rounds):
                http, grpc = [await closed_loop(side, arguments.seconds) for side in sides]
                print(f"{len(request):,} bytes: HTTP {http:,.1f}/s, gRPC {grpc:,.1f}/s")
                ratios.append(grpc / http)
    ratio = statistics.median(ratios)
    return verdict(f"gRPC over binary HTTP: {ratio:.2f} (target: 0.9 or more)", ratio >= 0.9)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(dest="command", required=True)
    for scenario in (throughput, overload, transports):
        command = commands.add_parser(scenario.__name__)
        command.set_defaults(scenario=scenario)
        command.add_argument("model", type=Path)
        command.add_argument("--shape", action="append", metavar="NAME=SIZES")
        command.add_argument("--threads", type=int, default=2)
        command.add_argument("--in-flight", type=int, default=8)
        command.add_argument("--seconds", type=float, default=4, help="of each round")
        command.add_argument("--rounds", type=int, default=5)
        command.add_argument("--json", action="store_true", help="tensors as JSON, not binary")
    command = commands.add_parser("fuzz")
    command.add_argument("--count", type=int, default=200_000)
    command.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    if arguments.command == "fuzz":
        print(dict(fuzz(arguments.seed, arguments.count)))
    elif not uvloop.run(arguments.scenario(arguments)):
        sys.exit(1)


if __name__ == "__main__":
    main()
