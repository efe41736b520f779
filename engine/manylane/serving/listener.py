"""Runs the application on uvicorn until a signal drains it."""

from __future__ import annotations

import signal
import socket

import uvicorn
from starlette.types import ASGIApp

DRAIN_SECONDS = 25
"""Less than the 30 s after which Kubernetes kills a process."""


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # Connections inherit it.
    return listener


def run(app: ASGIApp, listener: socket.socket) -> None:
    config = uvicorn.Config(
        app,
        ws="none",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    server = uvicorn.Server(config)
    # Once drained, uvicorn sends itself the signal again, which by default would end the process
    # before the runtime has delivered its log.
    signal.signal(signal.SIGTERM, server.handle_exit)
    server.run([listener])
