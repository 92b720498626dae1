"""The entry point of `diffloom serve` on each rank. Every rank runs a worker, and rank 0 also runs the web server."""

import functools
import gc
import signal
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from diffloom.assembly.pipeline import Assembly
from diffloom.device.memory import has_own_memory, spare_host_memory
from diffloom.errors import DiffloomError, InputError, as_flag, describe
from diffloom.generation.loading import assemble
from diffloom.generation.planner import Plans
from diffloom.generation.start import settle_split
from diffloom.io.amounts import parse_amount
from diffloom.io.logs import log, quiet_libraries
from diffloom.options import LoadOptions, ModelChoice, Split
from diffloom.runtime.signals import catching_signals
from diffloom.serving import logs
from diffloom.serving.models import ServedModel
from diffloom.serving.queue.dispatch import Dispatcher
from diffloom.serving.queue.links import RankLinks
from diffloom.serving.requests.service import Service
from diffloom.serving.requests.validation import RequestValidator
from diffloom.serving.settings import ServerSettings
from diffloom.serving.web_server import WebServer, bind
from diffloom.serving.worker.engine import Engine
from diffloom.split.world import World, join


@dataclass(frozen=True)
class _PlannedModel:
    """A model that has been checked and planned, but not loaded. Only rank 0 has a validator."""

    assembly: Assembly
    plans: Plans
    validator: RequestValidator | None


def serve(
    choice: ModelChoice,
    options: LoadOptions,
    first: ServedModel,
    others: Sequence[ServedModel],
    settings: ServerSettings,
) -> dict[str, Any]:
    """Serve the models until a signal arrives. `choice` and `options` are the first model's, with the final split."""
    quiet_libraries()
    logs.configure(settings.log_format)
    world = join(options.torch_device, options.timeout)
    with ExitStack() as stack:
        with world.ranks.sync_input_errors():
            listener = stack.enter_context(bind(settings)) if world.is_main else None
        planned = _plan_models(world, settings, [replace(first, choice=choice, options=options), *others])
        engine = Engine({name: model.assembly for name, model in planned.items()}, settings.max_loras)
        default_name, default = next(iter(planned.items()))
        has_failed = False
        if others:  # Frozen objects are never collected, so models that may be unloaded are loaded after the freeze.
            _freeze_heap()
            has_failed = engine.try_loading(default_name) is not None
        else:
            with default.plans.advising_on_memory(default.assembly):
                engine.load(default_name)
            _freeze_heap()
        replicas = list(dict.fromkeys(world.ranks.all_gather_object(default.assembly.mesh.replica.members)))
        links = RankLinks(world)
        web = None
        if listener:
            validators = {name: model.validator for name, model in planned.items() if model.validator}
            capacities = {name: validator.capacity for name, validator in validators.items()}
            dispatcher = Dispatcher(replicas, links.send, settings, capacities, _cpu_budget(world, settings))
            dispatcher.pool.finish_loading(default_name, has_failed=has_failed)
            service = Service([model.name for model in (first, *others)], validators, dispatcher, settings)
            web = WebServer(service, links, listener)

        def on_signal(caught: list[int]) -> None:
            if signal.SIGINT in caught[1:]:
                raise KeyboardInterrupt
            if web:
                web.stop(settings.drain if caught[-1] == signal.SIGTERM else 0)

        with catching_signals(on_signal):
            if web:
                web.thread.start()
            engine.run(links.inbox, functools.partial(links.send, 0))
            world.ranks.all_gather_object(None)
    if web and not web.should_exit:
        raise DiffloomError("the web server has crashed; its error is logged above")
    return {"pictures": dispatcher.generated if web else 0}


def _plan_models(world: World, settings: ServerSettings, models: Sequence[ServedModel]) -> dict[str, _PlannedModel]:
    """Validate each model and plan its memory use, before any is loaded onto the device.

    If there are several models, those that fail are logged and left out.
    """
    planned: dict[str, _PlannedModel] = {}
    errors = []
    for model in models:
        try:
            planned[model.name] = _plan_model(world, settings, model, next(iter(planned.values()), None))
        except DiffloomError as error:
            if len(models) == 1 or (world.ranks.size > 1 and not isinstance(error, InputError)):
                raise
            errors.append(f"{model.name}: {describe(error, as_flag)}")
            log.error("this model cannot be served, so its requests will fail: %s", errors[-1])
    if not planned:
        raise InputError(f"none of the models can be served; {'; '.join(errors)}")
    return planned


def _plan_model(
    world: World, settings: ServerSettings, model: ServedModel, first: _PlannedModel | None
) -> _PlannedModel:
    # The ranks of a replica work together on every model, so all models get the first one's split.
    split = first.assembly.options.split if first else model.options.split
    options = settle_split(model.choice, replace(model.options, split=split))
    if first and (options.split or Split()) != (split or Split()):
        raise InputError(
            f"it is sharded for {options.split}, but the first model's split is {split or 'none'}; "
            "shard it for that split, or serve it separately"
        )
    assembly, _, plans = assemble(model.choice, options, world, {}, model.defaults, is_server=True)
    validator = None
    with world.ranks.sync_input_errors():
        if world.is_main:
            capacity = plans.capacity(assembly.split)
            validator = RequestValidator(model.name, assembly, capacity, settings, plans.request, model.loras)
    return _PlannedModel(assembly, plans, validator)


def _freeze_heap() -> None:
    """Exclude all existing objects from garbage collection, which would otherwise scan them and delay a step."""
    gc.collect()
    gc.freeze()


def _cpu_budget(world: World, settings: ServerSettings) -> float:
    """Return the bytes of CPU memory in which each rank may keep models that have left the GPU."""
    if not has_own_memory(world.device.type) or settings.max_ram == "0":
        return 0
    return (parse_amount(settings.max_ram) if settings.max_ram else spare_host_memory() / 2) / world.local_ranks
