"""Runs a service on uvicorn, and perhaps on gRPC, until a signal drains it."""

from __future__ import annotations

import asyncio
import ctypes
import logging
import resource
import signal
import socket
import ssl
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import uvicorn

from manylane.errors import UsageError
from manylane.serving.app import assemble
from manylane.serving.connection import HEAD_SECONDS, Connection
from manylane.serving.service import Service

DRAIN_SECONDS = 25
"""Less than the 30 s after which Kubernetes kills a process."""
MOST_CONNECTIONS = 8192
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_SPARE_FILES = 256
_UNSENT_BYTES = 64 << 10


class Certificate(NamedTuple):
    """Files in PEM."""

    chain: Path
    key: Path

    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.chain, self.key, password="")
        except OSError as error:
            raise UsageError(
                f"{self.chain} and {self.key} must be a certificate and its key, in PEM and "
                f"without a password: {error}"
            ) from None
        return context


def listen(host: str, port: int) -> socket.socket:
    """Connections inherit its options."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=2048)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    # Or the kernel would take megabytes of an answer that nobody reads.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
    return listener


class Server(uvicorn.Server):
    """`announce` is given the port of gRPC, if any, once all are listening."""

    def __init__(
        self,
        service: Service,
        listener: socket.socket,
        certificate: Certificate | None,
        grpc_port: int | None,
        announce: Callable[[int | None], None],
    ) -> None:
        self._service, self._listener, self._announce = service, listener, announce
        self._certificate, self._tls = certificate, certificate and certificate.context()
        self._grpc_port, self._grpc = grpc_port, list[Any]()
        settings = {"journal": service.desk.journal, "most_connections": _room(), "waiting": {}}
        config = uvicorn.Config(
            assemble(service, closes_runtime=False),
            http=type("Connection", (Connection,), settings),
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=HEAD_SECONDS,
            timeout_graceful_shutdown=DRAIN_SECONDS,
            reset_contextvars=True,
        )
        super().__init__(config)

    def run_until_signalled(self) -> None:
        # Once drained, uvicorn sends itself the signal again, which by default would end the
        # process before the runtime has delivered its log.
        signal.signal(signal.SIGTERM, self.handle_exit)
        # A write to standard error could block the loop. Connections report their own refusals.
        logging.getLogger().addHandler(journal := self._service.desk.journal)
        logging.getLogger("manylane").propagate = False
        logging.getLogger("manylane.serving").addHandler(journal)
        logging.getLogger("uvicorn.error").setLevel(logging.ERROR)
        logging.captureWarnings(True)
        _keep_freed_memory()
        self.run([])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        loop, port = asyncio.get_running_loop(), self._grpc_port
        loop.add_signal_handler(signal.SIGHUP, self._service.reload_keys)
        if port is not None:
            from manylane.serving.grpc.server import start

            host = self._listener.getsockname()[0]
            server, port = await start(self._service, host, port, self._certificate)
            self._grpc.append(server)
        await super().startup([])
        protocol: Any = self.config.http_protocol_class
        connect = partial(protocol, self.config, self.server_state, self.lifespan.state)
        tls: Any = {"ssl_handshake_timeout": HEAD_SECONDS, "ssl_shutdown_timeout": 2}
        tls = {"ssl": self._tls, **tls} if self._tls else {}
        self.servers.append(
            await loop.create_server(connect, sock=self._listener, backlog=2048, **tls)
        )
        self._announce(port)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        stopping = [server.stop(DRAIN_SECONDS) for server in self._grpc]
        await asyncio.gather(super().shutdown(), *stopping)


def _keep_freed_memory() -> None:
    """Or glibc returns a request's buffers to the system, and the next one pays for each page."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_MMAP_THRESHOLD, 4 << 20)
        set_option(_M_TRIM_THRESHOLD, 32 << 20)


def _room() -> int:
    """For connections. The process may then open as many files as it is allowed to."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 4 * MOST_CONNECTIONS
    files = max(soft, wanted if hard == resource.RLIM_INFINITY else min(hard, wanted))
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    return min(MOST_CONNECTIONS, max(files - _SPARE_FILES, files // 2))
