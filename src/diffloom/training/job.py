"""The `train` job, as each rank runs it: check, resume, encode, step, and export."""

import time
from collections import deque
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import asdict
from logging.handlers import MemoryHandler
from pathlib import Path
from typing import Any

from diffloom.assembly.arguments import a1111_guidance
from diffloom.assembly.model import Model
from diffloom.assembly.plan import Plan
from diffloom.device.capabilities import TORCH_DTYPES, deterministic_kernels
from diffloom.device.memory import between_phases, is_out_of_memory, keeping_freed_memory
from diffloom.errors import DiffloomError, InputError, StoppedError, describe
from diffloom.io.adapter_choice import AdapterChoice
from diffloom.io.hub import local_model
from diffloom.io.logs import log, progress_bar, quiet_libraries
from diffloom.io.saved_adapters import ADAPTER_NAME, KEPT_FOLDER, best_step, validation_losses
from diffloom.io.storage import atomically, key_of, remembered_sha256
from diffloom.kernels import choices
from diffloom.media.encoding import encode_png, encode_video
from diffloom.media.videos import Video, overview
from diffloom.options import ModelChoice
from diffloom.planning.hardware import common_dtype
from diffloom.runtime.signals import catching_signals
from diffloom.split.world import World, join
from diffloom.training import process
from diffloom.training.inputs.encodings import Encodings
from diffloom.training.inputs.examples import Examples
from diffloom.training.objectives import objective_named
from diffloom.training.placement import choose_training_kernels
from diffloom.training.resolution import fill_in_counts, fit_windows, memory_remedies, resolve
from diffloom.training.run.checkpoints import Checkpoint
from diffloom.training.run.folder import OnStep, RunFolder, changes_on_resuming, holding_messages
from diffloom.training.run.publishing import Publication
from diffloom.training.run.results import write_results
from diffloom.training.run.summary import write_summary
from diffloom.training.run.tracking import Pictures, Trackers
from diffloom.training.samples import Sampler
from diffloom.training.settings import Settings
from diffloom.training.state import TrainingState
from diffloom.training.steps import Stepper
from diffloom.training.trainable import TrainableModel
from diffloom.training.video import needs_first_frames
from diffloom.training.workload import follow_plan
from diffloom.weights.adapters import adapter_file


def train(
    model: ModelChoice, data: str, output: str, settings: Settings, on_step: OnStep | None = None
) -> dict[str, Any]:
    quiet_libraries()
    return train_in(join(settings.device, settings.timeout), model, data, RunFolder(Path(output), on_step), settings)


def train_in(world: World, model: ModelChoice, data: str, folder: RunFolder, asked: Settings) -> dict[str, Any]:
    with holding_messages() as messages, choices.apart():
        return _train(world, model, data, folder, asked, messages)


def _train(
    world: World, model: ModelChoice, data: str, folder: RunFolder, asked: Settings, messages: MemoryHandler
) -> dict[str, Any]:
    dtype = common_dtype(world, asked.dtype)
    with world.ranks.sync_input_errors():  # A run that cannot fit is refused before its weights are downloaded.
        described = Model.open(model, weights=local_model(model.name) is not None)
        described.require_complete()
        settings = resolve(asked, described, dtype, world.ranks.size)
        examples = objective_named(settings.objective)(described, settings).read_examples(data)
    fill_in_counts(settings, examples)
    fit_windows(settings, examples, described)
    if (
        not settings.distills
        and asked.timesteps.shift is None
        and world.ranks.broadcast_object(folder.shifts_as_in_drawing())
    ):
        settings.timesteps.shift = None
    earlier = _last_kernels(folder) if world.is_main else None
    choose_training_kernels(settings, world, world.ranks.broadcast_object(earlier))
    planned, plan = follow_plan(described, settings, world, has_priors=examples.adds_priors)
    if settings.fast and not plan.components[described.family.denoiser.name].native:
        log.info("fast=true changes nothing here, since this device is no faster in 8 bits")
    with world.ranks.sync_input_errors():
        loadable = described if local_model(model.name) else Model.open(model)
        job = _Job(loadable, examples, folder, settings, planned, plan, world)
    try:
        with ExitStack() as stack:
            if settings.deterministic:
                stack.enter_context(deterministic_kernels())
            return job.run(stack, messages)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        remedies = ", ".join(memory_remedies(planned))
        raise DiffloomError(
            f"memory ran out on {world.device} ({describe(error).splitlines()[0][:200]}); "
            f"checkpoints are untouched, and each of these needs less memory: {remedies}"
        ) from error


def _last_kernels(folder: RunFolder) -> str:
    """Return the kernels of a run's last recorded step, or nothing for a new run."""
    with suppress(OSError):  # A folder that cannot be used is refused when it is opened.
        for row in deque(folder.metrics(), maxlen=1):
            return str(row.get("kernels", ""))
    return ""


class _Job:
    def __init__(
        self,
        model: Model,
        examples: Examples,
        folder: RunFolder,
        settings: Settings,
        planned: Settings,
        plan: Plan,
        world: World,
    ) -> None:
        """Check all input. Nothing is written and no weight is loaded yet.

        What is only `planned` is not recorded, so that the run's config suits another machine too.
        """
        self.model, self.folder, self.world, self.settings = model, folder, world, settings
        self.objective = objective_named(settings.objective)(model, settings)
        self.examples = examples
        shown = examples.images_to_show(are_first_frames=needs_first_frames(model))
        self.sampler = Sampler(model, settings, world, plan, shown)
        must_compile = settings.engine == "compile"
        self.trainee = TrainableModel(
            model, planned, self.objective.learners, world.device, plan, must_compile=must_compile
        )
        frozen = [encoder for encoder in model.family.text_encoders if encoder not in self.trainee.encoders]
        self.encodings = Encodings(model, frozen, settings, world, plan, self.trainee.folded)
        self.about = Publication(model, settings, folder.path, len(self.examples.samples))
        if settings.teacher.adapters:
            log.info("the result will include %s, so draw with the result alone", ", ".join(settings.teacher.adapters))
        self.history: list[dict[str, Any]] = []
        """How the settings changed at each resumption."""
        self.identity = {
            "settings": asdict(settings),
            "model": self._model_identity(),
            "data": self.examples.fingerprint,
            "read_in_place": [name for name in model.family.required if model.is_loose(name)],
        }

    def _model_identity(self) -> dict[str, str]:
        family = self.model.family
        identity = {name: self.model.fingerprint(name) for name in family.required if name != family.denoiser.name}
        if init := self.settings.lora.init:
            identity["starting adapter"] = remembered_sha256(adapter_file(AdapterChoice.parse(init).path))
        choice = self.settings.helper_adapter and AdapterChoice.parse(self.settings.helper_adapter)
        identity["helper adapter"] = key_of(self.model.adapters_identity([choice] if choice else []))
        folded = list(map(AdapterChoice.parse, self.settings.teacher.adapters))
        identity["adapters from --lora"] = key_of(self.model.adapters_identity(folded))
        uses_weights = self.settings.method != "scratch"
        return identity | {name: self.model.fingerprint(name, weights=uses_weights) for name in self.model.denoisers}

    def run(self, stack: ExitStack, messages: MemoryHandler) -> dict[str, Any]:
        world, settings = self.world, self.settings
        if len(set(world.ranks.all_gather_object(key_of(self.identity)))) > 1:
            raise InputError("the processes have different settings, models or data; give every machine the same ones")
        with world.ranks.sync_input_errors():
            checkpoint = self._open_folder(stack, messages) if world.is_main else None
        self.encodings.prepare([*self.examples.every_crop()], [*self.examples.every_text()], self.sampler.texts)
        state = TrainingState(self.trainee, settings, world, checkpoint)
        log.info(
            "training %s weights of %s on %d %s, in %s on %d %s device(s) with %s",
            f"{sum(shape.numel() for shape in self.trainee.shapes.values()):,}",
            *(self.model.family.title, len(self.examples.samples), self.examples.noun, settings.dtype),
            *(world.ranks.size, world.device.type, state.strategy.name),
        )
        images: Pictures = []
        if self._samples_are_due(state.step):
            last = self.folder.sample_path(state.step, len(self.sampler.prompts) - 1)
            # Beside the baseline, these are drawn if the run ended between its save and its images.
            if not state.step or not world.ranks.broadcast_object(last.exists()):
                images = self._sample(state)
        if state.step < settings.steps:
            self._run_steps(state, stack, images)
        elif world.is_main:
            write_summary(self.folder, state.step)
        weights = self.folder.path / (ADAPTER_NAME if settings.trains_adapter else "model")
        if world.is_main:
            write_results(self.folder, state, self.about, self.sampler, weights)
        world.ranks.all_gather_object(None)
        losses = [row["loss"] for row in self.folder.metrics()] if world.is_main else []
        return {
            "run": str(self.folder.path),
            "weights": str(weights),
            "steps": state.step,
            "loss": losses[-1] if losses else None,
            "best_step": best_step(self.folder.path) if world.is_main else None,
        }

    def _open_folder(self, stack: ExitStack, messages: MemoryHandler) -> Checkpoint | None:
        folder = self.folder
        stack.enter_context(folder.locked())
        stack.enter_context(folder.logging(messages))
        checkpoint = folder.checkpoints.newest()
        if checkpoint:
            changes = changes_on_resuming(folder.path, checkpoint.state, self.identity)
            log.info("resuming %s from step %d of %d", folder.path, checkpoint.state["step"], self.settings.steps)
            for key, (before, after) in changes.items():
                log.info("changed %s from %s to %s", key, before, after)
            now = {"step": checkpoint.state["step"]}  # The first release kept no history.
            self.history = checkpoint.state.get("history", [now]) + [now | {"changes": changes}] * bool(changes)
        elif results := [name for name in (ADAPTER_NAME, "model", KEPT_FOLDER) if (folder.path / name).exists()]:
            raise InputError(
                f"{folder.path} has no checkpoint to resume from, and starting again would overwrite its "
                f"{results[0]}; give another folder"
            )
        folder.begin(self.settings, checkpoint.state["step"] if checkpoint else 0)
        if checkpoint:
            folder.tidy(self.settings, checkpoint.state["step"])
        return checkpoint

    def _run_steps(self, state: TrainingState, stack: ExitStack, images: Pictures) -> None:
        settings, world = self.settings, self.world
        stepper = Stepper(self.trainee, state, self.objective, self.encodings, settings, world)
        trackers = Trackers(self.folder, settings, state.step) if world.is_main else None
        if trackers:
            stack.callback(trackers.close)
            if images and not state.step:
                trackers.write({"step": 0}, images)
        scores = world.ranks.broadcast_object(validation_losses(self.folder.path) if world.is_main else None)

        with (
            catching_signals(process.interrupt_at_second_ctrl_c) as (signals, _),
            process.scheduled_collection(),
            keeping_freed_memory(world.device) if settings.trains_adapter else nullcontext(),
            progress_bar("training", settings.steps, shown=world.is_main, initial=state.step, unit="step") as bar,
        ):
            while state.step < settings.steps:
                started, updates = time.perf_counter(), self.objective.updates(self.examples, state.step + 1)
                row = stepper.train(updates)
                process.collect_on_schedule(state.step)
                stop = max(world.ranks.all_gather_object(signals[0] if signals else 0))
                row |= {
                    "seconds": time.perf_counter() - started,
                    "parallel": state.strategy.name,
                    "ranks": world.ranks.size,
                    "kernels": choices.in_use(TORCH_DTYPES[settings.dtype], world.device),
                }
                is_scored = settings.validation.count and self._is_due(state.step, settings.validation.every)
                if is_scored:
                    with state.for_evaluation():
                        row["validation_loss"] = scores[state.step] = stepper.validate(self.examples.for_validation())
                # An adapter is small, and one that looks good must not be missed for want of a save.
                is_seen = settings.trains_adapter and (_best(scores) == state.step or self._samples_are_due(state.step))
                saves = bool(stop) or is_seen or self._is_due(state.step, settings.checkpoint.every)
                if world.is_main:
                    self.folder.record(row, sync=saves)
                news = f"loss {row['loss']:.4g}" + _validation_news(scores)
                bar.set_postfix_str(
                    f"{news}, {sum(len(batch) for _, batch in updates) / row['seconds']:.3g} images/s", refresh=False
                )
                bar.update()
                if saves:
                    self._save(state)
                if saves or is_scored:
                    log.info("step %d: %s%s", state.step, news, ", checkpoint saved" * saves)
                stops = stop and state.step < settings.steps
                # Drawing needs memory that a step does not, so it comes after the save.
                images = self._sample(state) if self._samples_are_due(state.step) and not stops else []
                if trackers:
                    trackers.write(row, images)
                if world.is_main and (saves or images):
                    write_summary(self.folder, state.step)
                if stops:
                    raise StoppedError(stop, f"step {state.step} is saved, and the same command resumes")

    def _is_due(self, step: int, every: int) -> bool:
        return step == self.settings.steps or (every > 0 and step % every == 0)

    def _save(self, state: TrainingState) -> None:
        state.save(self.folder.checkpoints, self.identity | {"history": self.history}, self.about.header(state.step))
        if self.world.is_main:
            self.folder.tidy(self.settings, state.step)

    def _samples_are_due(self, step: int) -> bool:
        return bool(self.sampler.prompts) and (not step or self._is_due(step, self.settings.sample.every))

    def _sample(self, state: TrainingState) -> Pictures:
        if self.trainee.replay:
            self.trainee.replay.make_room()  # The plan has room for a step or for samples, and not for both.
        with state.for_evaluation(), between_phases(self.world.device):
            images = self.sampler.draw(self.trainee, state.strategy, self.encodings)
        settings = self.settings
        name, is_adapted = self.model.source.choice.name, settings.trains_adapter and state.step
        shared: dict[str, Any] = {"model": self.about.own_name if local_model(name) else name}
        shared["adapters"] = (
            [{"path": f"{self.folder.path.resolve().name}-{state.step}", "scale": 1.0}] if is_adapted else []
        )
        shared["scheduler"] = self.sampler.preset.scheduler or type(self.sampler.scheduler()).__name__
        shared |= {name: value for name, value in self.sampler.preset.given.items() if name in ("shift", "spacing")}
        shared |= {"clip_skip": settings.clip_skip, "dtype": settings.dtype, "training_step": state.step}
        shown = [(text, overview(each.frames) if isinstance(each, Video) else each) for text, each in images]
        for index, (_, drawn) in enumerate(images if self.world.is_main else ()):
            prompt, sampling = self.sampler.prompts[index], self.sampler.prompts[index].sampling
            record = {"prompt": prompt.text, "seed": prompt.seed, "width": drawn.size[0], "height": drawn.size[1]}
            record |= {"steps": sampling.steps, "guidance": sampling.guidance}
            record |= {"a1111": a1111_guidance(self.model, sampling), "negative": prompt.negative or None}
            path = self.folder.sample_path(state.step, index)
            if isinstance(drawn, Video):
                record |= {"frames": sampling.frames, "fps": sampling.fps}
                with atomically(path.with_suffix(".mp4")) as partial:
                    partial.write_bytes(encode_video(drawn, record | shared))
            with atomically(path) as partial:
                partial.write_bytes(encode_png(shown[index][1], record | shared))
        return shown


def _best(scores: dict[int, float]) -> int | None:
    return min(scores, key=scores.__getitem__, default=None)


def _validation_news(scores: dict[int, float]) -> str:
    if (best := _best(scores)) is None:
        return ""
    return f", validation loss {scores[max(scores)]:.4g} (best {scores[best]:.4g} at step {best})"
