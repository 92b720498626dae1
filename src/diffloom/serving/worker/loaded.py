"""Generating images with one loaded model on one rank."""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from diffloom.assembly.parking import Parked
from diffloom.assembly.pipeline import Assembly
from diffloom.generation.pipeline_call import generate_images
from diffloom.generation.records import Identities, settings_of
from diffloom.options import Prompt
from diffloom.runtime.stock import Pipeline
from diffloom.runtime.wrapping import wrap
from diffloom.serving.adapters import LoadedAdapters
from diffloom.serving.queue.messages import AdapterFile, Finished, ImageJob, Progress
from diffloom.serving.worker import pauses
from diffloom.serving.worker.batching import Batcher, BatchKey, wait_for_batch
from diffloom.serving.worker.previews import Previewer
from diffloom.spec import Sampling


@dataclass(eq=False)
class RunningJob:
    """The state of a job that a worker has started."""

    job: ImageJob
    task: pauses.Task = field(default_factory=pauses.Task)
    pending: Any = None
    """The `DenoiserCall` that the job waits for, or None while it is paused in other work."""
    batch_key: BatchKey | None = None
    batch_sizes: list[int] = field(default_factory=list)
    fraction_done: float = 0
    previews_sent: int = 0
    last_step: tuple[Any, ...] = ()
    """The arguments for `Previewer.preview`, from the scheduler's latest step."""


class LoadedModel:
    """A model whose weights are in memory, with its pipelines, LoRAs and batcher. Creating one loads the weights."""

    def __init__(self, assembly: Assembly, max_loras: int, after_failure: Callable[[Exception], None]) -> None:
        self.assembly = assembly
        family = assembly.model.family
        options = assembly.options
        replica = assembly.mesh.replica
        assembly.batching_hook = wait_for_batch
        self._identities = Identities(assembly).of(Prompt(""))
        self._idle_pipelines: dict[tuple[str, str], list[Pipeline]] = defaultdict(list)
        """Pipelines by task and prompt syntax. They share the networks, and each generates one image at a time."""
        for task in assembly.model.tasks:
            pipeline = assembly.build(task, options.prompt_syntax)
            self._idle_pipelines[task, options.prompt_syntax].append(pipeline)
        self._scheduler = functools.lru_cache(64)(assembly.scheduler)
        self._adapters = LoadedAdapters(assembly.adapter_loader(pipeline), replica, max_loras)
        by_branch = family.denoiser.interface.branches == "batch" and assembly.mesh.cfg.size > 1
        self.batcher = Batcher(family.denoiser.interface, by_branch=by_branch, after_failure=after_failure)
        self._parked: Parked | None = None
        self._is_busy = False
        """Whether a job is running on a model without a family, whose networks may keep state between steps."""
        if family.is_derived:
            return
        vae = getattr(pipeline, family.autoencoder.name)
        with torch.no_grad():
            self._previewer = Previewer(assembly.model, vae, assembly.world.device)
        # If the networks do not fit on the device together, one cannot pause while another runs.
        if any(replica.all_gather_object(options.offload or assembly.plan.releases_cache)):
            return
        # A tiled video VAE keeps state between its blocks that a second call would overwrite.
        if not (options.vae_tiling and assembly.model.latent_space.is_video):
            pauses.install(vae, "decode", replica, assembly.world.device, by_size=True)
        for encoder in filter(None, (getattr(pipeline, spec.name) for spec in family.text_encoders)):
            pauses.install(encoder, "forward", replica, assembly.world.device, by_size=False)

    def move_to_cpu(self) -> None:
        """Unload the LoRAs, and move the weights to CPU memory."""
        self._adapters.clear()
        self.batcher.run([])  # This frees the tensors of its last batches.
        self._parked = self.assembly.park()

    def move_to_device(self) -> None:
        if self._parked:
            self._parked.restore()
            self._parked = None

    def generate(
        self,
        running: RunningJob,
        adapters_in_use: Callable[[], Collection[AdapterFile]],
        report: Callable[[Progress], None],
    ) -> Finished:
        """Generate a job's image. This runs in the job's greenlet, which is suspended at every denoiser call."""
        while self._is_busy:
            pauses.pause()
        self._is_busy = self.assembly.model.family.is_derived
        try:
            return self._generate(running, adapters_in_use, report)
        finally:
            self._is_busy = False

    def _generate(
        self,
        running: RunningJob,
        adapters_in_use: Callable[[], Collection[AdapterFile]],
        report: Callable[[Progress], None],
    ) -> Finished:
        job = running.job
        scales = {self._adapters.load(file, adapters_in_use): [scale] for file, scale in job.adapters}
        compiled_runs = self.assembly.compiled_runs
        (image,) = generate_images(
            functools.partial(self._pipeline_for, running, list(scales)),
            self.assembly.model,
            job.sampling,
            seeds=[job.seed],
            prompts=[job.prompt],
            on_step=functools.partial(self._on_step, running, report) if job.reports_steps else None,
            adapters=scales,
            inputs=job.inputs.unpacked(),
        )
        settings = settings_of(self.assembly, job.sampling, was_compiled=self.assembly.compiled_runs != compiled_runs)
        return Finished(
            job.number,
            image,
            settings | {"identities": self._identities},
            mean_batch_size=sum(running.batch_sizes) / max(1, len(running.batch_sizes)),
            adapter_digests=tuple(self._adapters.digests[name] for name in scales),
        )

    @contextmanager
    def _pipeline_for(self, running: RunningJob, adapters: list[str], sampling: Sampling) -> Iterator[Pipeline]:
        """Yield a diffusers pipeline with its own copy of the scheduler, for one denoising pass of a job."""
        job = running.job
        running.batch_key = self._batch_key(job, sampling, adapters)
        idle = self._idle_pipelines[sampling.task, job.prompt_syntax]
        pipeline = idle.pop() if idle else self.assembly.build(sampling.task, job.prompt_syntax)

        def remember_step(step: Callable[..., object], /, *args: object, **kwargs: object) -> object:
            running.last_step = pipeline.scheduler, sampling, *args[:3]
            return step(*args, **kwargs)

        try:
            pipeline.scheduler = copy.deepcopy(self._scheduler(job.scheduler, job.shift, sampling.preset))
            if job.previews:
                wrap(pipeline.scheduler, "step", remember_step)
            yield pipeline
        finally:
            pipeline.scheduler = self.assembly.ready["scheduler"]  # This frees the latents in the job's scheduler.
            running.last_step = ()
            idle.append(pipeline)

    def _batch_key(self, job: ImageJob, sampling: Sampling, adapters: list[str]) -> BatchKey:
        # In this case, a longer text in the batch would move the image's tokens away from the ranks that cached them.
        runs_alone = (
            self.assembly.options.step_cache
            and self.assembly.split.sequence > 1
            and self.assembly.model.family.denoiser.text_in_blocks
        )
        order_matters = len(adapters) > 1 and not self._adapters.doras.isdisjoint(adapters)
        return BatchKey(
            width=sampling.width,
            height=sampling.height,
            frames=sampling.frames,
            reference_sizes=sampling.references,
            extra=sampling.extra,
            adapter_order=tuple(adapters) if order_matters else (),
            unbatched_job=job.number if runs_alone else None,
        )

    def _on_step(self, running: RunningJob, report: Callable[[Progress], None], fraction: float) -> None:
        """Report a job's progress, with a preview if one is due. Previews are evenly spaced before the last step."""
        running.fraction_done += fraction
        previews_due = running.fraction_done * (running.job.previews + 1) + 1e-6
        preview = None
        if running.previews_sent + 1 <= previews_due and running.fraction_done < 1 - 1e-6 and self.assembly.mesh.leads:
            running.previews_sent += 1
            preview = self._previewer.preview(*running.last_step)
        report(Progress(running.job.number, running.fraction_done, preview))
