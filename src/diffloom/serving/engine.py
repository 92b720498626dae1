"""One rank's drawing loop. Between any two steps, pictures join and leave."""

import copy
import functools
import itertools
import traceback
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from datetime import timedelta
from queue import SimpleQueue
from typing import Any

import greenlet
import torch
import torch.distributed as dist

from diffloom.assembly.pipeline import Assembly
from diffloom.device.memory import HOST, is_out_of_memory, release_memory
from diffloom.errors import DiffloomError, InputError, describe
from diffloom.generation.drawing import draw
from diffloom.generation.records import Identities, settings_of
from diffloom.io.logs import log
from diffloom.options import Prompt
from diffloom.runtime.wrapping import wrap
from diffloom.serving.adapters import ResidentAdapters
from diffloom.serving.batching import Batcher, Turn, meet
from diffloom.serving.messages import Cancel, Drawn, Failed, Job, Order, Progress, Report
from diffloom.serving.previews import Previewer

_AGREEING = timedelta(seconds=5)
_TIDY_EVERY = 32


@dataclass(eq=False)
class _Drawing:
    job: Job
    task: greenlet.greenlet = field(init=False)
    turn: Turn = field(init=False)
    kind: Hashable = None
    batches: list[int] = field(default_factory=list)
    share: float = 0
    previews: int = 0
    last_step: tuple[Any, ...] = ()


class Engine:
    """All ranks of a replica get the same orders, and so do the same things in the same sequence."""

    def __init__(self, assembly: Assembly, max_loras: int) -> None:
        self._assembly, self._replica, self._family = assembly, assembly.mesh.replica, assembly.model.family
        assembly.batching_hook, self._identities = meet, Identities(assembly).of(Prompt(""))
        self._idle: dict[tuple[str, str], list[Any]] = defaultdict(list)
        """Pipelines over the shared networks, by task and prompt syntax. Each draws one picture at a time."""
        for task in assembly.model.tasks:
            syntax = assembly.options.prompt_syntax
            self._idle[task, syntax].append(pipeline := assembly.build(task, syntax))
        self._scheduler = functools.lru_cache(64)(assembly.scheduler)
        self._adapters = ResidentAdapters(assembly.adapter_loader(pipeline), self._replica, max_loras)
        with torch.no_grad():
            self._previewer = Previewer(assembly.model, pipeline.vae, assembly.world.device)
        by_branch = self._family.interface.branches == "batch" and assembly.mesh.cfg.size > 1
        self._batcher = Batcher(self._family.interface, by_branch=by_branch, after_failure=self._recover)
        self._drawings: dict[int, _Drawing] = {}
        self._side_group, self._finished = None, itertools.count(1)
        if self._replica.size > 1:
            teams = [
                list(team) for team in dict.fromkeys(assembly.world.ranks.all_gather_object(self._replica.members))
            ]
            self._side_group = dist.new_subgroups_by_enumeration(teams, assembly.world.timeout, "gloo")[0]

    @torch.no_grad()
    def run(self, inbox: SimpleQueue[Order], report: Callable[[Report], None]) -> None:
        self._report = report if self._assembly.mesh.leads else lambda message: None
        orders: list[Order] = []
        while True:
            # An idle rank waits here, and not in a collective, which would time out.
            while not (orders or self._drawings) or not inbox.empty():
                orders.append(inbox.get())
            count = self._count_for_all(len(orders))
            cancelled = {order.number for order in orders[:count] if isinstance(order, Cancel)}
            for _ in range(count):
                match orders.pop(0):
                    case Job() as job:
                        if job.number not in cancelled:
                            self._start(job)
                    case Cancel(number):
                        if drawing := self._drawings.pop(number, None):
                            drawing.task.throw()
                    case _:
                        return
            self._step()

    def _count_for_all(self, count: int) -> int:
        """How many orders have reached every rank."""
        counts, drawings = zip(*self._replica.all_gather_object((count, tuple(self._drawings))), strict=True)
        if len(set(drawings)) > 1:
            raise DiffloomError("a picture failed on only some of the ranks, which can no longer work together")
        return min(counts)

    def _start(self, job: Job) -> None:
        drawing = self._drawings[job.number] = _Drawing(job)
        drawing.task = greenlet.greenlet(self._draw)
        self._resume(drawing, drawing)

    def _step(self) -> None:
        drawings = list(self._drawings.values())
        self._batcher.run([drawing.turn for drawing in drawings])
        for drawing in drawings:
            drawing.batches.append(drawing.turn.batch)
            self._resume(drawing, drawing.turn.result)

    def _resume(self, drawing: _Drawing, value: Any) -> None:
        job, task = drawing.job, drawing.task
        try:
            outcome = task.throw(value) if isinstance(value, Exception) else task.switch(value)
        except Exception as error:
            outcome = _failure(job.number, error)
            traceback.clear_frames(error.__traceback__)
            release_memory(self._assembly.world.device)
        if isinstance(outcome, Turn):
            drawing.turn, outcome.kind, outcome.max_batch = outcome, drawing.kind, job.max_batch
        else:
            del self._drawings[job.number]
            self._report(outcome)
            if next(self._finished) % _TIDY_EVERY == 0:  # Batches of ever new shapes leave holes in the heap.
                release_memory(HOST)

    def _recover(self, error: Exception) -> None:
        """Ranks can go on only if all have failed alike. Any other is still waiting in a collective."""
        traceback.clear_frames(error.__traceback__)
        release_memory(self._assembly.world.device)
        if self._side_group:
            try:
                dist.monitored_barrier(self._side_group, _AGREEING)
            except RuntimeError:
                raise DiffloomError(f"the denoiser failed on only some of the ranks: {describe(error)}") from error

    def _draw(self, drawing: _Drawing) -> Drawn:
        job, assembly, scales = drawing.job, self._assembly, {}
        in_use = {file for each in self._drawings.values() for file, _ in each.job.adapters}
        for file, scale in job.adapters:
            scales[self._adapters.name_of(file, in_use)] = [scale]
        drawing.kind = self._kind_of(job, list(scales))
        idle, runs = self._idle[job.sampling.task, job.prompt_syntax], assembly.compiled and assembly.compiled.runs
        pipeline = idle.pop() if idle else assembly.build(job.sampling.task, job.prompt_syntax)
        try:
            pipeline.scheduler = copy.deepcopy(self._scheduler(job.scheduler, job.shift))
            if job.previews:
                wrap(pipeline.scheduler, "step", functools.partial(_note_step, drawing))
            on_step = functools.partial(self._on_step, drawing, pipeline.scheduler) if job.reports_steps else None
            (image,) = draw(
                pipeline,
                self._family,
                job.sampling,
                [job.seed],
                on_step,
                scales,
                job.inputs.unpacked(),
                prompt=[job.prompt],
            )
        finally:
            pipeline.scheduler = assembly.ready["scheduler"]  # The picture's own holds its latents and inputs.
            idle.append(pipeline)
        was_compiled = bool(assembly.compiled and assembly.compiled.runs != runs)
        settings = settings_of(assembly, job.sampling, was_compiled=was_compiled) | {"identities": self._identities}
        batch = sum(drawing.batches) / max(1, len(drawing.batches))
        return Drawn(job.number, image, settings, batch, tuple(map(self._adapters.digests.__getitem__, scales)))

    def _kind_of(self, job: Job, adapters: list[str]) -> Hashable:
        assembly, sampling = self._assembly, job.sampling
        # There, a longer text would move the picture's tokens to other ranks than those that have cached them.
        if assembly.options.step_cache and assembly.split.sequence > 1 and self._family.text_in_deep_layers:
            return job.number
        is_ordered = len(adapters) > 1 and not self._adapters.rescaling.isdisjoint(adapters)
        return sampling.width, sampling.height, sampling.references, tuple(adapters) * is_ordered

    def _on_step(self, drawing: _Drawing, scheduler: Any, share: float) -> None:
        job, preview = drawing.job, None
        drawing.share += share
        is_due = drawing.previews + 1 <= drawing.share * (job.previews + 1) + 1e-6 and drawing.share < 1 - 1e-6
        if is_due and self._assembly.mesh.leads:
            drawing.previews += 1
            preview = self._previewer.of_step(scheduler, job.sampling, *drawing.last_step)
        self._report(Progress(job.number, drawing.share, preview))


def _note_step(drawing: _Drawing, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    drawing.last_step = args[:3]
    return step(*args, **kwargs)


def _failure(number: int, error: Exception) -> Failed:
    if is_out_of_memory(error):
        return Failed(number, 507, "memory ran out for this picture; ask for a smaller one, or try again later")
    if isinstance(error, DiffloomError):  # Also values that are not finite, which scales and guidance cause.
        return Failed(number, 400 if isinstance(error, InputError) else 422, str(error))
    log.error("a picture failed", exc_info=error)
    return Failed(number, 500, f"drawing failed with a {type(error).__name__}; the server's log has the details")
