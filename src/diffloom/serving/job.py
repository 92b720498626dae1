"""The `serve` job, as each rank runs it. The first rank also runs the web server, in a thread."""

import asyncio
import gc
import os
import signal
import socket
import threading
from contextlib import ExitStack, suppress
from typing import Any

import uvicorn

from diffloom.errors import DiffloomError, InputError
from diffloom.generation.loading import assemble
from diffloom.generation.request import Request
from diffloom.io.logs import log, quiet_libraries
from diffloom.options import LoadOptions, ModelChoice
from diffloom.runtime.signals import catching_signals
from diffloom.serving.app import make_app
from diffloom.serving.dispatch import Dispatcher
from diffloom.serving.engine import Engine
from diffloom.serving.intake import Intake
from diffloom.serving.links import Links
from diffloom.serving.service import Service
from diffloom.serving.settings import ServerSettings
from diffloom.split.world import join

_LINGERING_SECONDS = 10


def serve(choice: ModelChoice, options: LoadOptions, settings: ServerSettings, defaults: Request) -> dict[str, Any]:
    quiet_libraries()
    world = join(options.torch_device, options.timeout)
    with ExitStack() as stack:
        with world.ranks.sync_input_errors():
            listener = stack.enter_context(_bind(settings)) if world.is_main else None
        assembly, _, plans = assemble(choice, options, world, {}, defaults, is_server=True)
        log.info("loading %s on %s", assembly.model.family.title, world.device.type)
        with world.ranks.sync_input_errors():
            intake = Intake(assembly, plans.capacity(assembly.split), settings, plans.request) if listener else None
        with plans.advising_on_memory(assembly):
            engine = Engine(assembly, settings.max_loras)
        replicas = list(dict.fromkeys(world.ranks.all_gather_object(assembly.mesh.replica.members)))
        links = Links(world)
        dispatcher = Dispatcher(replicas, links.order, settings)
        web = _WebServer(Service(intake, dispatcher), links, listener) if intake and listener else None
        gc.collect()
        gc.freeze()  # A collection would otherwise walk the whole model, and hold up a step.

        def finish(caught: list[int]) -> None:
            if signal.SIGINT in caught[1:]:
                raise KeyboardInterrupt
            if web:
                web.should_exit = True

        with catching_signals(finish):
            if web:
                web.thread.start()
            engine.run(links.inbox, links.report)
            world.ranks.all_gather_object(None)
    if web and not web.should_exit:
        raise DiffloomError("the web server has failed; its message is above")
    return {"pictures": dispatcher.drawn}


def _bind(settings: ServerSettings) -> socket.socket:
    """Before loading, so that a port that is taken shows at once. Connections are refused until the model is ready."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[
            0
        ]
        listener = socket.socket(family, kind, protocol)
        if os.name != "nt":  # There, it would share a port that is in use.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"cannot listen on {settings.host} at port {settings.port} ({error}); give another --host or --port"
        ) from None
    return listener


class _WebServer(uvicorn.Server):
    def __init__(self, service: Service, links: Links, listener: socket.socket) -> None:
        super().__init__(uvicorn.Config(make_app(service), log_level="warning", lifespan="off", server_header=False))
        self._service, self._links, self._listener = service, links, listener
        self.thread = threading.Thread(target=self._run, daemon=True)

    def _run(self) -> None:
        try:
            self.run([self._listener])
        finally:
            self._links.stop()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        loop = asyncio.get_running_loop()

        def pass_on(report: Any) -> None:
            with suppress(RuntimeError):  # The loop has ended, and nobody waits for this.
                loop.call_soon_threadsafe(self._service.dispatcher.receive, report)

        self._links.on_report = pass_on
        await super().startup(sockets)
        host, port = self._listener.getsockname()[:2]
        log.info("serving %s at http://%s:%d", self._service.intake.name, f"[{host}]" if ":" in host else host, port)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("finishing the requests in flight; Ctrl-C again stops at once")
        dropping = asyncio.create_task(self._drop_stalled_clients())
        await super().shutdown(sockets)
        dropping.cancel()

    async def _drop_stalled_clients(self) -> None:
        """One that never finishes its request, or never reads its answer, would keep the server for ever."""
        idle = 0
        while idle < _LINGERING_SECONDS:
            await asyncio.sleep(1)
            idle = idle + 1 if self._service.dispatcher.is_idle else 0
        for connection in list(self.server_state.connections):
            connection.transport.abort()
