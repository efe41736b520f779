"""A good client's latency and the server's memory, beside crowds of clients that misbehave.

    python -m bench.misbehaving MODEL [WAY ...]

Each of a crowd connects, does its deed, waits some seconds and begins again. They are one tenant,
and the good client is another. They run at the lowest priority, as they would have machines of
their own. It exits with 1 if a target is missed.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import random
import shutil
import socket
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx.parser
import uvloop

import manylane as ml
from bench.serving import Connection, make_request, verdict
from manylane.cli.tensors import complete_inputs
from manylane.limits import DEFAULT_BODY_BYTES
from manylane.serving.allowance import ANSWER_BYTES_HELD, LARGEST_BODIES_HELD
from tests.serving.helpers import serving, wait_for

KEYS = """version = 1
tenants.good = {keys = ["good"], models = ["model"]}
tenants.bad = {keys = ["bad"], models = ["*"]}
"""
WIDENER = """<ir_version: 10, opset_import: ["": 21]>
    widen (float[n] x, int64[1] size) => (float[m] y)
    { most = ReduceMax(x)  y = Expand(most, size) }
"""
SPAWN = multiprocessing.get_context("spawn")
HEAD = b"POST /v2/models/widen/infer HTTP/1.1\r\nx-api-key: bad\r\n"


def post(body, declared=None):
    return HEAD + b"content-length: %d\r\n\r\n" % (declared or len(body)) + body


def widen(count=1, size=1, name="x", binary=True):
    x = {"name": name, "datatype": "FP32", "shape": [count], "data": [0.123456] * count}
    inputs = [x, {"name": "size", "datatype": "INT64", "shape": [1], "data": [size]}]
    request = {"inputs": inputs, "parameters": {"binary_data_output": binary}}
    return post(json.dumps(request).encode())


WAYS = {
    "silence": lambda: b"",
    "half_heads": lambda: HEAD,
    "long_headers": lambda: HEAD + b"x: " + b"a" * (8 << 20),
    "stalled_bodies": lambda: post(b" " * (1 << 20), 2 << 20),
    "bodies_too_large": lambda: post(b" " * (2 << 20), 1 << 30),
    "long_errors": lambda: widen(name="x" * (1 << 20)),
    "unknown_fields": lambda: post(json.dumps(dict.fromkeys(range(100_000), 1)).encode()),
    "large_json": lambda: widen(count=200_000),
    "large_json_answers": lambda: widen(size=500_000, binary=False),
    "unread_answers": lambda: widen(size=5_000_000),
}


def crowd(address, way, clients, seconds, ready):
    async def misbehave():
        loop, (host, port) = asyncio.get_running_loop(), address.split(":")
        await asyncio.sleep(random.uniform(0, seconds))
        while True:
            with socket.socket() as link, suppress(OSError):
                link.setblocking(False)
                await loop.sock_connect(link, (host, int(port)))
                with suppress(OSError):
                    await loop.sock_sendall(link, data)
                await asyncio.sleep(2 * seconds)

    async def main():
        await asyncio.gather(*(misbehave() for _ in range(clients)))

    data = WAYS[way]()
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    ready.set()
    uvloop.run(main())


async def latencies(address, request, seconds):
    link, times, end = await Connection.open(address), [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        assert await link.ask(request) == 200
        times.append(1e3 * (time.perf_counter() - start))
        await asyncio.sleep(0.004)
    link.transport.close()
    return times


def megabytes(server, field):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) / 1e3


async def measure(server, request, arguments):
    met, seconds = [], arguments.seconds
    await latencies(server.address, request, 1)
    idle = megabytes(server, "VmRSS")
    allowed = (LARGEST_BODIES_HELD * DEFAULT_BODY_BYTES + ANSWER_BYTES_HELD) / 1e6
    for way in arguments.ways or WAYS:
        alone = await latencies(server.address, request, seconds / 2)
        Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # which resets its peak
        ready = SPAWN.Event()
        settings = server.address, way, arguments.clients, seconds / 2, ready
        (process := SPAWN.Process(target=crowd, args=settings, daemon=True)).start()
        assert ready.wait(60)
        beside = await latencies(server.address, request, seconds)
        grown = megabytes(server, "VmHWM") - idle
        process.kill()
        await asyncio.sleep(0.7)
        alone += await latencies(server.address, request, seconds / 2)
        (_, before), (median, after) = (np.percentile(x, [50, 99]) for x in (alone, beside))
        line = f"{way:20} p50 {median:4.1f} ms, p99 {after:4.1f} against {before:4.1f} alone: "
        line += f"{after / before:.2f} (target: 2); grew {grown:4.0f} MB (limit: {allowed:.0f})"
        met.append(verdict(line, after <= 2 * before and grown <= allowed))
    return all(met)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("ways", nargs="*", metavar="WAY", help=", ".join(WAYS))
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=6)
    arguments = parser.parse_args()
    with ml.Runtime() as runtime:
        inputs = complete_inputs(runtime.load_blocking(arguments.model).inputs, {}, {})
    request = make_request(inputs, True).replace(b"\r\n", b"\r\nx-api-key: good\r\n", 1)
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name, "models")).mkdir()
        shutil.copy(arguments.model, folder / f"model{arguments.model.suffix}")
        onnx.save(onnx.parser.parse_model(WIDENER), folder / "widen.onnx")
        Path(name, "keys").write_text(KEYS)
        with serving(folder, Path(name), "--keys", Path(name, "keys"), "--preload=all") as server:
            wait_for(lambda: server.events("server.ready"), 300)
            met = uvloop.run(measure(server, request, arguments))
    sys.exit(not met)


if __name__ == "__main__":
    main()
