"""The generation loop of one rank. Between any two denoising steps, it starts and cancels jobs, and moves models."""

import functools
import gc
import itertools
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Mapping
from datetime import timedelta
from queue import SimpleQueue

import torch
import torch.distributed as dist

from diffloom.assembly.pipeline import Assembly
from diffloom.device.memory import HOST, is_out_of_memory, release_memory
from diffloom.errors import DiffloomError, InputError, Message, as_flag, describe
from diffloom.io.logs import log
from diffloom.serving.queue.messages import (
    AdapterFile,
    Cancel,
    Command,
    Failed,
    ImageJob,
    ModelLoaded,
    MoveModel,
    Report,
    Stop,
)
from diffloom.serving.worker.batching import DenoiserCall
from diffloom.serving.worker.loaded import LoadedModel, RunningJob

_FAILURE_BARRIER_TIMEOUT = timedelta(seconds=5)
_JOBS_PER_HEAP_TRIM = 32
SHORTEST_SLICE = 0.05
"""The seconds that a job may encode or decode before it pauses, unless the last denoising step took longer."""


class Engine:
    """The worker that runs jobs on one rank.

    All ranks of a replica get the same commands, and so run the same operations in the same order.
    """

    def __init__(self, assemblies: Mapping[str, Assembly], max_loras: int) -> None:
        first = next(iter(assemblies.values()))
        self._assemblies = assemblies
        self._never_loaded = dict(assemblies)
        self._max_loras = max_loras
        self._world = first.world
        self._mesh = first.mesh
        self._models: dict[str, LoadedModel] = {}
        self._running: dict[int, RunningJob] = {}
        self._ended_jobs = itertools.count(1)
        self._step_seconds = 0.0
        self._last_stepped: dict[tuple[str, int], int] = {}
        """For each API key and cost class, the round in which one of its jobs last took a step."""
        self._failure_group = None
        if self._mesh.replica.size > 1:
            replicas = list(map(list, dict.fromkeys(self._world.ranks.all_gather_object(self._mesh.replica.members))))
            self._failure_group = dist.new_subgroups_by_enumeration(replicas, self._world.timeout, "gloo")[0]

    @torch.no_grad()
    def run(self, inbox: SimpleQueue[Command], report: Callable[[Report | ModelLoaded], None]) -> None:
        """Execute commands and step the running jobs, until a `Stop` arrives."""
        self._report = report if self._mesh.leads else lambda message: None
        commands: list[Command] = []
        while True:
            # An idle rank blocks here and not in a collective, which would time out.
            while not (commands or self._running) or not inbox.empty():
                commands.append(inbox.get())
            count = self._count_received_by_all(len(commands))
            cancelled = {command.number for command in commands[:count] if isinstance(command, Cancel)}
            for _ in range(count):
                match commands.pop(0):
                    case ImageJob() as job if job.number not in cancelled:
                        self._start(job)
                    case Cancel(number) if number in self._running:
                        self._running.pop(number).task.throw()
                    case MoveModel(name, "device"):
                        error = self.try_loading(name)
                        if self._world.is_main:
                            report(ModelLoaded(name, error))
                    case MoveModel(name, "host"):
                        log.info("moving %s to CPU memory", name)
                        self._models[name].move_to_cpu()
                    case MoveModel(name):
                        log.info("unloading %s", name)
                        self._unload(name)
                    case Stop():
                        return
            self._step()

    def load(self, name: str) -> None:
        """Load a model onto the device, from CPU memory or from its files. Every rank must call this."""
        started = time.perf_counter()
        if name in self._models:
            self._models[name].move_to_device()
            log.info("%s is back from CPU memory after %.2f s", name, time.perf_counter() - started)
            return
        assembly = self._never_loaded.pop(name, None) or self._assemblies[name].again()
        log.info("loading %s (%s) on %s", name, assembly.model.family.title, self._world.device.type)
        try:
            self._models[name] = LoadedModel(assembly, self._max_loras, self._recover)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            assembly.close()
            raise
        log.info("%s is loaded after %.2f s", name, time.perf_counter() - started)

    def try_loading(self, name: str) -> str | None:
        """Load a model, and return None or the reason why that failed. An error on only some ranks is raised."""
        try:
            self.load(name)
        except Exception as error:
            if self._world.ranks.size > 1 and not isinstance(error, InputError):
                raise
            log.error("%s could not be loaded: %s", name, describe(error, as_flag))
            self._unload(name)
            return "it ran out of memory" if is_out_of_memory(error) else "the server's log has the reason"
        return None

    def _unload(self, name: str) -> None:
        if name in self._models:
            self._models.pop(name).assembly.close()
            gc.collect()
            release_memory(HOST)

    def _count_received_by_all(self, count: int) -> int:
        """Return how many commands every rank of the replica has received, and check that all run the same jobs."""
        counts, jobs = zip(*self._mesh.replica.all_gather_object((count, tuple(self._running))), strict=True)
        if len(set(jobs)) > 1:
            raise DiffloomError("an image failed on only some devices, which are now out of sync; restart the server")
        return min(counts)

    def _start(self, job: ImageJob) -> None:
        running = self._running[job.number] = RunningJob(job)
        in_use = functools.partial(self._adapters_in_use, job.model)
        running.task.run = functools.partial(self._models[job.model].generate, running, in_use, self._report)
        running.task.may_pause = job.may_pause
        self._resume(running)

    def _adapters_in_use(self, model: str) -> set[AdapterFile]:
        jobs = [running.job for running in self._running.values() if running.job.model == model]
        return {file for job in jobs for file, _ in job.adapters}

    def _step(self) -> None:
        """Advance the running jobs: run one denoiser call for a fair selection of them, and resume each paused job."""
        paused = [running for running in self._running.values() if running.pending is None]
        stepping = self._choose_fairly()
        started = time.monotonic()
        for name in dict.fromkeys(running.job.model for running in stepping):
            self._models[name].batcher.run([running.pending for running in stepping if running.job.model == name])
        self._step_seconds = time.monotonic() - started
        for running in stepping:
            running.batch_sizes.append(running.pending.batch_size)
        for running in (*stepping, *paused):
            self._resume(running)

    def _choose_fairly(self) -> list[RunningJob]:
        """Choose the jobs for this round: equally many for each API key, so that a busy key slows no other down."""
        by_key: dict[str, list[RunningJob]] = defaultdict(list)
        for running in self._running.values():
            if running.pending is not None:
                by_key[running.job.key].append(running)
        quota = min(map(len, by_key.values()), default=0)
        chosen = []
        for key, jobs in by_key.items():  # A key's short and long jobs take turns.
            chosen += sorted(jobs, key=lambda running: self._last_stepped.get((key, running.job.cost_class), 0))[:quota]
        this_round = max(self._last_stepped.values(), default=0) + 1
        self._last_stepped |= {(running.job.key, running.job.cost_class): this_round for running in chosen}
        return sorted(chosen, key=lambda running: running.job.number)

    def _resume(self, running: RunningJob) -> None:
        """Run a job's greenlet until it calls the denoiser, pauses or ends."""
        running.task.deadline = time.monotonic() + max(SHORTEST_SLICE, self._step_seconds)
        running.pending = None
        try:
            outcome = running.task.switch()
        except Exception as error:
            outcome = _failure(running.job.number, error)
            traceback.clear_frames(error.__traceback__)
            release_memory(self._world.device)
        if isinstance(outcome, DenoiserCall):
            outcome.key = running.batch_key
            outcome.max_batch = running.job.max_batch
            running.pending = outcome
        elif running.task.dead:
            del self._running[running.job.number]
            self._report(outcome)
            if next(self._ended_jobs) % _JOBS_PER_HEAP_TRIM == 0:  # Batches of changing shapes fragment the heap.
                release_memory(HOST)

    def _recover(self, error: Exception) -> None:
        """Free memory after the denoiser has failed. Raise if only some ranks failed, as the others are stuck."""
        traceback.clear_frames(error.__traceback__)
        release_memory(self._world.device)
        if self._failure_group:
            try:
                dist.monitored_barrier(self._failure_group, _FAILURE_BARRIER_TIMEOUT)
            except RuntimeError:
                raise DiffloomError(
                    f"the denoiser failed on only some of the devices: {describe(error)}; restart the server"
                ) from error


def _failure(number: int, error: Exception) -> Failed:
    """Return the report for a job's error. An unexpected error's text goes only to the log."""
    if is_out_of_memory(error):
        return Failed(number, 507, Message("the server ran out of memory; ask for a smaller size, or try again later"))
    if isinstance(error, DiffloomError):  # 422 is mostly NaN in the image, from too much guidance or LoRA scale.
        return Failed(number, 400 if isinstance(error, InputError) else 422, Message("{error}", error=error))
    log.error("an image failed", exc_info=error)
    kind = type(error).__name__
    return Failed(number, 500, Message("generation failed with a {kind}; the server's log has the details", kind=kind))
