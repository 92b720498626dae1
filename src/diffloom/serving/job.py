"""The `serve` job, as each rank runs it. The first rank also runs the web server, in a thread."""

import asyncio
import gc
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import uvicorn

from diffloom.assembly.pipeline import Assembly
from diffloom.device.memory import has_own_memory, spare_host_memory
from diffloom.errors import DiffloomError, InputError
from diffloom.generation.loading import assemble
from diffloom.generation.planner import Plans
from diffloom.generation.start import settle_split
from diffloom.io.amounts import parse_amount
from diffloom.io.logs import log, quiet_libraries
from diffloom.options import LoadOptions, ModelChoice, Split
from diffloom.runtime.signals import catching_signals
from diffloom.serving import logs
from diffloom.serving.app import make_app
from diffloom.serving.models import ServedModel
from diffloom.serving.queue.dispatch import Dispatcher
from diffloom.serving.queue.links import Links
from diffloom.serving.requests.service import Service
from diffloom.serving.requests.validation import RequestValidator
from diffloom.serving.settings import ServerSettings
from diffloom.serving.worker.engine import Engine
from diffloom.split.world import World, join

_LINGERING_SECONDS = 10


def serve(
    choice: ModelChoice,
    options: LoadOptions,
    first: ServedModel,
    others: Sequence[ServedModel],
    settings: ServerSettings,
) -> dict[str, Any]:
    """`choice` and `options` are those of the first model, once its split is settled."""
    quiet_libraries()
    logs.configure(settings.log_format)
    world = join(options.torch_device, options.timeout)
    with ExitStack() as stack:
        with world.ranks.sync_input_errors():
            listener = stack.enter_context(_bind(settings)) if world.is_main else None
        offer = _Offer(world, settings, [replace(first, choice=choice, options=options), *others])
        engine, (name, assembly) = Engine(offer.assemblies, settings.max_loras), next(iter(offer.assemblies.items()))
        if others:  # What is frozen is never collected, so models that may leave are loaded afterwards.
            _freeze_heap()
            has_failed = engine.try_loading(name) is not None
        else:
            with offer.plans[name].advising_on_memory(assembly):
                engine.load(name)
            has_failed = False
            _freeze_heap()
        replicas = list(dict.fromkeys(world.ranks.all_gather_object(assembly.mesh.replica.members)))
        links, web = Links(world), None
        if listener:
            capacities = {name: each.capacity for name, each in offer.intakes.items()}
            dispatcher = Dispatcher(replicas, links.order, settings, capacities, _host_budget(world, settings))
            dispatcher.pool.note_arrival(name, has_failed=has_failed)
            service = Service([each.name for each in (first, *others)], offer.intakes, dispatcher, settings)
            web = _WebServer(service, links, listener)

        def finish(caught: list[int]) -> None:
            if signal.SIGINT in caught[1:]:
                raise KeyboardInterrupt
            if web:
                web.stop(settings.drain if caught[-1] == signal.SIGTERM else 0)

        with catching_signals(finish):
            if web:
                web.thread.start()
            engine.run(links.inbox, links.report)
            world.ranks.all_gather_object(None)
    if web and not web.should_exit:
        raise DiffloomError("the web server has failed; its message is above")
    return {"pictures": dispatcher.drawn if web else 0}


class _Offer:
    """Every model is checked and planned at the start, while the device is empty. No weight is loaded here."""

    def __init__(self, world: World, settings: ServerSettings, models: Sequence[ServedModel]) -> None:
        self.assemblies: dict[str, Assembly] = {}
        self.plans: dict[str, Plans] = {}
        self.intakes: dict[str, RequestValidator] = {}
        errors = []
        for model in models:
            try:
                self._add(world, settings, model)
            except DiffloomError as error:
                if len(models) == 1 or (world.ranks.size > 1 and not isinstance(error, InputError)):
                    raise
                log.error("the model %s cannot be served, so its requests will fail: %s", model.name, error)
                errors.append(f"{model.name}: {error}")
        if not self.assemblies:
            raise InputError(f"none of the models can be served; {'; '.join(errors)}")

    def _add(self, world: World, settings: ServerSettings, model: ServedModel) -> None:
        # The ranks of a replica work together on every model, so all are split alike.
        split = next((each.options.split for each in self.assemblies.values()), model.options.split)
        options = settle_split(model.choice, replace(model.options, split=split))
        if self.assemblies and (options.split or Split()) != (split or Split()):
            raise InputError(f"it is sharded for {options.split}, but the first model's split is {split or 'none'}")
        assembly, _, plans = assemble(model.choice, options, world, {}, model.defaults, is_server=True)
        with world.ranks.sync_input_errors():
            if world.is_main:
                self.intakes[model.name] = RequestValidator(
                    model.name, assembly, plans.capacity(assembly.split), settings, plans.request, model.loras
                )
        self.assemblies[model.name], self.plans[model.name] = assembly, plans


def _freeze_heap() -> None:
    """A collection would otherwise walk all the libraries and the whole model, and hold up a step."""
    gc.collect()
    gc.freeze()


def _host_budget(world: World, settings: ServerSettings) -> float:
    if not has_own_memory(world.device.type) or settings.max_ram == "0":
        return 0
    return (parse_amount(settings.max_ram) if settings.max_ram else spare_host_memory() / 2) / world.local_ranks


def _bind(settings: ServerSettings) -> socket.socket:
    """Bind before loading, so that a taken port shows at once. Connections are refused until the model is ready."""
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
        super().__init__(
            uvicorn.Config(
                make_app(service),
                log_level="warning",
                log_config=None,
                access_log=False,
                lifespan="off",
                server_header=False,
            )
        )
        self._service, self._links, self._listener = service, links, listener
        self.thread = threading.Thread(target=self._run, daemon=True)
        self._stop_at = math.inf

    def stop(self, seconds: float) -> None:
        """Stop accepting requests after that time, in which a load balancer can notice that /health fails."""
        self._service.is_draining, self._stop_at = True, min(self._stop_at, time.monotonic() + seconds)

    async def on_tick(self, counter: int) -> bool:
        self.should_exit |= time.monotonic() >= self._stop_at
        return await super().on_tick(counter)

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
        address = f"http://{f'[{host}]' if ':' in host else host}:{port}{self._service.settings.root_path}"
        log.info("serving %s at %s", ", ".join(self._service.intakes), address)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("finishing the requests in flight; Ctrl-C again stops at once")
        dropping = asyncio.create_task(self._drop_stalled_clients())
        await super().shutdown(sockets)
        dropping.cancel()

    async def _drop_stalled_clients(self) -> None:
        """Drop clients that never finish a request or never read an answer, which would keep the server for ever."""
        idle = 0
        while idle < _LINGERING_SECONDS:
            await asyncio.sleep(1)
            idle = idle + 1 if self._service.dispatcher.is_idle else 0
        for connection in list(self.server_state.connections):
            connection.transport.abort()
