"""The uvicorn server, which runs in a thread of rank 0 beside that rank's worker."""

import asyncio
import math
import os
import socket
import threading
import time
from contextlib import suppress
from typing import Any

import uvicorn

from diffloom.errors import InputError
from diffloom.io.logs import log
from diffloom.serving.app import make_app
from diffloom.serving.queue.links import RankLinks
from diffloom.serving.requests.service import Service
from diffloom.serving.settings import ServerSettings

_STALLED_CLIENT_SECONDS = 10


def bind(settings: ServerSettings) -> socket.socket:
    """Bind the server's port without listening yet, so that a port in use is reported before the model loads."""
    try:
        addresses = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = addresses[0]
        listener = socket.socket(family, kind, protocol)
        if os.name != "nt":  # On Windows, this option would share a port that is in use.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise InputError.about(
            "cannot listen on {settings.host} at port {settings.port} ({error}); give another $host or $port",
            settings=settings,
            error=error,
        ) from None
    return listener


class WebServer(uvicorn.Server):
    """A uvicorn server that passes the workers' reports to the queue, and stops the workers when it ends."""

    def __init__(self, service: Service, links: RankLinks, listener: socket.socket) -> None:
        super().__init__(
            uvicorn.Config(
                make_app(service),
                log_level="warning",
                log_config=None,
                access_log=False,
                lifespan="off",  # With these two off, the middleware sees only HTTP requests.
                ws="none",
                server_header=False,
            )
        )
        self.service = service
        self._links = links
        self._listener = listener
        self._stop_at = math.inf
        self.thread = threading.Thread(target=self._run, daemon=True)

    def stop(self, drain_seconds: float) -> None:
        """Make /health fail now, and stop accepting requests once a load balancer has had time to notice."""
        self.service.is_draining = True
        self._stop_at = min(self._stop_at, time.monotonic() + drain_seconds)

    def _run(self) -> None:
        try:
            self.run([self._listener])
        finally:
            self._links.stop()

    async def on_tick(self, counter: int) -> bool:
        self.should_exit |= time.monotonic() >= self._stop_at
        return await super().on_tick(counter)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        loop = asyncio.get_running_loop()

        def pass_to_queue(report: Any) -> None:
            with suppress(RuntimeError):  # The event loop has closed, so nobody waits for the report.
                loop.call_soon_threadsafe(self.service.dispatcher.receive, report)

        self._links.on_report = pass_to_queue
        await super().startup(sockets)
        host, port = self._listener.getsockname()[:2]
        host = f"[{host}]" if ":" in host else host
        models = ", ".join(self.service.validators)
        log.info("serving %s at http://%s:%d%s", models, host, port, self.service.settings.root_path)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("finishing the accepted requests; press Ctrl-C again to stop at once")
        dropping = asyncio.create_task(self._drop_stalled_clients())
        await super().shutdown(sockets)
        dropping.cancel()

    async def _drop_stalled_clients(self) -> None:
        """Close all connections once the queue has been idle for a while. A stalled client would block the exit."""
        idle_seconds = 0
        while idle_seconds < _STALLED_CLIENT_SECONDS:
            await asyncio.sleep(1)
            idle_seconds = idle_seconds + 1 if self.service.dispatcher.is_idle else 0
        for connection in list(self.server_state.connections):
            connection.transport.abort()
