"""One model as a rank holds it: on the device, parked on the host, or not loaded at all."""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from diffloom.assembly.parking import Parked
from diffloom.assembly.pipeline import Assembly
from diffloom.generation.pipeline_call import draw_passes
from diffloom.generation.records import Identities, settings_of
from diffloom.options import Prompt
from diffloom.runtime.stock import Pipeline
from diffloom.runtime.wrapping import wrap
from diffloom.serving.adapters import ResidentAdapters
from diffloom.serving.queue.messages import AdapterFile, Drawn, ImageJob, Progress
from diffloom.serving.worker import pauses
from diffloom.serving.worker.batching import Batcher, meet
from diffloom.serving.worker.previews import Previewer
from diffloom.spec import Sampling


class RunningImage:
    """A job in flight."""

    def __init__(self, job: ImageJob) -> None:
        self.job, self.task = job, pauses.Task()
        self.turn: Any = None
        """The run of the denoiser that it waits for, or None while it is paused in other work."""
        self.kind: Hashable = None
        self.batches: list[int] = []
        self.share, self.previews = 0.0, 0
        self.last_step: tuple[Any, ...] = ()


class LoadedModel:
    def __init__(self, assembly: Assembly, max_loras: int, after_failure: Callable[[Exception], None]) -> None:
        self.assembly, self._family, mesh = assembly, assembly.model.family, assembly.mesh
        assembly.batching_hook, self._identities = meet, Identities(assembly).of(Prompt(""))
        self._idle: dict[tuple[str, str], list[Any]] = defaultdict(list)
        """Pipelines over the shared networks, by task and prompt syntax. Each draws one image at a time."""
        for task in assembly.model.tasks:
            syntax = assembly.options.prompt_syntax
            self._idle[task, syntax].append(pipeline := assembly.build(task, syntax))
        self._scheduler = functools.lru_cache(64)(assembly.scheduler)
        self._adapters = ResidentAdapters(assembly.adapter_loader(pipeline), mesh.replica, max_loras)
        vae, device = getattr(pipeline, self._family.autoencoder.name), assembly.world.device
        with torch.no_grad():
            self._previewer = Previewer(assembly.model, vae, device)
        by_branch = self._family.denoiser.interface.branches == "batch" and mesh.cfg.size > 1
        self.batcher = Batcher(self._family.denoiser.interface, by_branch=by_branch, after_failure=after_failure)
        self._parked: Parked | None = None
        # Networks that take turns on the device cannot also take turns in the middle of their work.
        if not any(mesh.replica.all_gather_object(assembly.options.offload or assembly.plan.releases_cache)):
            if not (
                assembly.options.vae_tiling and assembly.model.latent_space.is_video
            ):  # Its state is not the call's.
                pauses.install(vae, "decode", mesh.replica, device, by_size=True)
            for encoder in filter(None, (getattr(pipeline, each.name) for each in self._family.text_encoders)):
                pauses.install(encoder, "forward", mesh.replica, device, by_size=False)

    def park(self) -> None:
        self._adapters.clear()
        self.batcher.run([])  # It then lets go of its last batches.
        self._parked = self.assembly.park()

    def unpark(self) -> None:
        if self._parked:
            self._parked.restore()
            self._parked = None

    def draw(
        self, drawing: RunningImage, in_use: Callable[[], Collection[AdapterFile]], report: Callable[[Progress], None]
    ) -> Drawn:
        job, assembly = drawing.job, self.assembly
        scales = {self._adapters.name_of(file, in_use): [scale] for file, scale in job.adapters}
        runs = assembly.compiled_runs
        pipeline_for = functools.partial(self._pipeline_for, drawing, list(scales))
        on_step = functools.partial(self._on_step, drawing, report) if job.reports_steps else None
        (image,) = draw_passes(
            pipeline_for, assembly.model, job.sampling, [job.seed], [job.prompt], on_step, scales, job.inputs.unpacked()
        )
        was_compiled = assembly.compiled_runs != runs
        settings = settings_of(assembly, job.sampling, was_compiled=was_compiled) | {"identities": self._identities}
        batch = sum(drawing.batches) / max(1, len(drawing.batches))
        return Drawn(job.number, image, settings, batch, tuple(map(self._adapters.digests.__getitem__, scales)))

    @contextmanager
    def _pipeline_for(self, drawing: RunningImage, adapters: list[str], sampling: Sampling) -> Iterator[Pipeline]:
        job, drawing.kind = drawing.job, self._kind_of(drawing.job, sampling, adapters)
        idle = self._idle[sampling.task, job.prompt_syntax]
        pipeline = idle.pop() if idle else self.assembly.build(sampling.task, job.prompt_syntax)
        try:
            pipeline.scheduler = copy.deepcopy(self._scheduler(job.scheduler, job.shift, sampling.preset))
            if job.previews:
                wrap(pipeline.scheduler, "step", functools.partial(_note_step, drawing, pipeline.scheduler, sampling))
            yield pipeline
        finally:
            pipeline.scheduler = self.assembly.ready["scheduler"]  # The image's own holds its latents and inputs.
            drawing.last_step = ()
            idle.append(pipeline)

    def _kind_of(self, job: ImageJob, sampling: Sampling, adapters: list[str]) -> Hashable:
        options, split = self.assembly.options, self.assembly.split
        # There, a longer text would move the image's tokens to other ranks than those that have cached them.
        if options.step_cache and split.sequence > 1 and self._family.denoiser.text_in_blocks:
            return job.number
        is_ordered = len(adapters) > 1 and not self._adapters.rescaling.isdisjoint(adapters)
        return sampling.width, sampling.height, sampling.references, sampling.frames, tuple(adapters) * is_ordered

    def _on_step(self, drawing: RunningImage, report: Callable[[Progress], None], share: float) -> None:
        job, preview = drawing.job, None
        drawing.share += share
        is_due = drawing.previews + 1 <= drawing.share * (job.previews + 1) + 1e-6 and drawing.share < 1 - 1e-6
        if is_due and self.assembly.mesh.leads:
            drawing.previews += 1
            preview = self._previewer.of_step(*drawing.last_step)
        report(Progress(job.number, drawing.share, preview))


def _note_step(
    drawing: RunningImage,
    scheduler: object,
    sampling: Sampling,
    step: Callable[..., object],
    /,
    *args: object,
    **kwargs: object,
) -> object:
    drawing.last_step = scheduler, sampling, *args[:3]
    return step(*args, **kwargs)
