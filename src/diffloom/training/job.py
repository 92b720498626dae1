"""The `train` job, as each rank runs it: check the input, resume, encode, train with listeners, and export."""

from collections import deque
from contextlib import ExitStack, nullcontext, suppress
from logging.handlers import MemoryHandler
from pathlib import Path
from typing import Any

from diffloom.assembly.model import Model
from diffloom.device.capabilities import deterministic_kernels
from diffloom.device.memory import is_out_of_memory, keeping_freed_memory
from diffloom.errors import DiffloomError, InputError, describe
from diffloom.io.hub import local_model
from diffloom.io.logs import log, progress_bar, quiet_libraries
from diffloom.io.storage import key_of
from diffloom.kernels import choices
from diffloom.loras.saved import ADAPTER_NAME, best_step, validation_losses
from diffloom.options import ModelChoice
from diffloom.planning.hardware import common_dtype
from diffloom.runtime.signals import catching_signals
from diffloom.split.world import World, join
from diffloom.training import process
from diffloom.training.events import Listener, SamplesDue, StepEnded, publish
from diffloom.training.listeners.checkpoints import CheckpointWriter
from diffloom.training.listeners.metrics import MetricsWriter, OnStep
from diffloom.training.listeners.progress import Progress
from diffloom.training.listeners.samples import SampleWriter
from diffloom.training.listeners.summary import SummaryWriter, write_summary
from diffloom.training.listeners.tracking import Trackers
from diffloom.training.objective import objective_class
from diffloom.training.placement import choose_training_kernels
from diffloom.training.prepared import PreparedRun
from diffloom.training.resolution import fill_in_counts, fit_windows, memory_remedies, require_trainable, resolve
from diffloom.training.resuming import begin_or_resume
from diffloom.training.run.control import Action, take_requests
from diffloom.training.run.folder import RunFolder, holding_messages
from diffloom.training.run.results import write_results
from diffloom.training.settings import Settings
from diffloom.training.state import TrainingState
from diffloom.training.stored_runs import newest_record
from diffloom.training.trainer import Trainer
from diffloom.training.workload import follow_plan


def train(
    model: ModelChoice, data: str, output: str, settings: Settings, on_step: OnStep | None = None
) -> dict[str, Any]:
    """Join the other ranks, and train. The launcher calls this in each process."""
    quiet_libraries()
    return train_in(join(settings.device, settings.timeout), model, data, RunFolder(Path(output)), settings, on_step)


def train_in(
    world: World, model: ModelChoice, data: str, folder: RunFolder, asked: Settings, on_step: OnStep | None = None
) -> dict[str, Any]:
    """Run a training job in a process group that is already set up, and return what `train --json` prints."""
    with holding_messages() as messages, choices.apart():
        run, planned = _prepare(world, model, data, folder, asked)
        try:
            with ExitStack() as stack:
                if asked.deterministic:
                    stack.enter_context(deterministic_kernels())
                state = _load(run, stack, messages)
                _train(run, state, stack, on_step)
                return _finish(run, state)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise DiffloomError(
                f"memory ran out on {world.device} ({describe(error).splitlines()[0][:200]}); "
                f"checkpoints are untouched, and each of these needs less memory: {', '.join(memory_remedies(planned))}"
            ) from error


def _prepare(
    world: World, choice: ModelChoice, data: str, folder: RunFolder, asked: Settings
) -> tuple[PreparedRun, Settings]:
    """Check all input, and plan how the run fits into memory.

    Return the run, and its settings with the chosen `gradient_checkpointing`, `offload` and `engine`.
    """
    dtype = common_dtype(world, asked.dtype)
    is_local = local_model(choice.name) is not None
    with world.ranks.sync_input_errors():  # A run that cannot fit is refused before its weights are downloaded.
        model = Model.open(choice, weights=is_local, raw_prompts=True)
        require_trainable(model)
        model.require_complete()
        settings = resolve(asked, model, dtype, world.ranks.size)
        examples = objective_class(settings)(model, settings).read_examples(data)
        record = newest_record(folder.path) if world.is_main else None
    fill_in_counts(settings, examples)
    fit_windows(settings, examples, model)
    kept_unset = world.ranks.broadcast_object(record.kept_unset if record else [])
    settings = settings.with_values(
        {key: None for key, value in asked.flat().items() if key in kept_unset and not value}
    )
    kernels = world.ranks.broadcast_object(_last_kernels(folder) if world.is_main else None)
    choose_training_kernels(settings, world, kernels)
    planned, plan = follow_plan(model, settings, world, has_priors=examples.adds_priors)
    if settings.fast and not plan.components[model.family.denoiser.name].native:
        log.info("fast=true changes nothing here, since this device is no faster in 8 bits")
    with world.ranks.sync_input_errors():
        run = PreparedRun(
            model if is_local else Model.open(choice, raw_prompts=True),
            examples,
            folder,
            settings,
            planned,
            plan,
            world,
        )
    if merged := [adapter.path for adapter in settings.merged_adapters]:
        log.info("the result will include %s, so generate with the result alone", ", ".join(merged))
    return run, planned


def _last_kernels(folder: RunFolder) -> str:
    """Return the `kernels` entry of a run's last metrics line, naming the GPU kernels used, or "" for a new run."""
    with suppress(OSError):  # A folder that cannot be used is refused when it is locked.
        if last := deque(folder.metrics(), maxlen=1):
            return str(last[0].get("kernels", ""))
    return ""


def _load(run: PreparedRun, stack: ExitStack, messages: MemoryHandler) -> TrainingState:
    """Lock the run's folder, fill the cache of encodings, and load the weights and any checkpoint."""
    world = run.world
    if len(set(world.ranks.all_gather_object(key_of(run.record.model_dump())))) > 1:
        raise InputError("the processes have different settings, models or data; give every machine the same ones")
    checkpoint = None
    with world.ranks.sync_input_errors():
        if world.is_main:
            stack.enter_context(run.folder.locked())
            stack.enter_context(run.folder.logging(messages))
            take_requests(run.folder.path)  # Any that are there were meant for an earlier job.
            checkpoint = begin_or_resume(run)
    run.encodings.prepare([*run.examples.every_crop()], [*run.examples.every_text()], run.sampler.texts)
    state = TrainingState(run.trainable, run.settings, world, checkpoint)
    weights = sum(shape.numel() for shape in run.trainable.shapes.values())
    log.info(
        "%s",
        f"training {weights:,} weights of {run.model.family.title} on {len(run.examples.samples)} {run.examples.noun}, "
        f"in {run.settings.dtype} on {world.ranks.size} {world.device.type} device(s) with {state.strategy.name}",
    )
    return state


def _train(run: PreparedRun, state: TrainingState, stack: ExitStack, on_step: OnStep | None) -> None:
    """Make the remaining steps, and pass their events to the listeners."""
    world = run.world
    folder = run.folder
    trainer = Trainer(
        run, state, world.ranks.broadcast_object(validation_losses(folder.path) if world.is_main else None)
    )
    listeners: list[Listener] = [CheckpointWriter(run, state), SampleWriter(run, state)]
    if world.is_main and not trainer.is_finished:
        trackers = Trackers(folder, run.settings, state.step)
        stack.callback(trackers.close)
        listeners += [MetricsWriter(folder, on_step), trackers]

    if trainer.samples_are_due:
        # Samples are missing at a later step than 0 if the run ended between its save and its samples.
        last_sample = folder.sample_path(state.step, len(run.sampler.prompts) - 1)
        if not state.step or not world.ranks.broadcast_object(last_sample.exists()):
            publish([SamplesDue(state.step), StepEnded(state.step)], listeners)
    if trainer.is_finished:
        if world.is_main:
            write_summary(folder, state.step)
        return

    with (
        catching_signals(process.interrupt_at_second_ctrl_c) as (signals, _),
        process.scheduled_collection(),
        keeping_freed_memory(world.device) if run.settings.trains_adapter else nullcontext(),
        progress_bar("training", run.settings.steps, shown=world.is_main, initial=state.step, unit="step") as bar,
    ):

        def poll() -> list[Action | int]:
            return [*signals[:1], *(take_requests(folder.path) if world.is_main else ())]

        listeners.append(Progress(bar))
        if world.is_main:
            listeners.append(SummaryWriter(folder))
        while not trainer.is_finished:
            events = trainer.step(poll)
            publish(events, listeners)
            if isinstance(events[-1], StepEnded) and events[-1].stop:
                raise events[-1].stop


def _finish(run: PreparedRun, state: TrainingState) -> dict[str, Any]:
    """Write the results on the main rank, and return the job's summary."""
    folder = run.folder
    weights = folder.path / (ADAPTER_NAME if run.settings.trains_adapter else "model")
    if run.world.is_main:
        write_results(run, state, weights)
    run.world.ranks.all_gather_object(None)
    losses = [row["loss"] for row in folder.metrics()] if run.world.is_main else []
    return {
        "run": str(folder.path),
        "weights": str(weights),
        "steps": state.step,
        "loss": losses[-1] if losses else None,
        "best_step": best_step(folder.path) if run.world.is_main else None,
    }
