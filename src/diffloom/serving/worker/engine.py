"""One rank's drawing loop. Between any two steps, images join and leave, and models come and go."""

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
from diffloom.errors import DiffloomError, InputError, describe
from diffloom.io.logs import log
from diffloom.serving.queue.messages import AdapterFile, Arrived, Cancel, Failed, ImageJob, Move, Order, Report
from diffloom.serving.worker.batching import Turn
from diffloom.serving.worker.loaded import LoadedModel, RunningImage
from diffloom.serving.worker.pauses import PAUSED

_AGREEING = timedelta(seconds=5)
_TIDY_EVERY = 32
SHORTEST_SLICE = 0.05
"""The seconds for which an image may encode or decode before the others step. It gets as long as their last step."""


class Engine:
    """All ranks of a replica get the same orders, and so do the same things in the same sequence."""

    def __init__(self, assemblies: Mapping[str, Assembly], max_loras: int) -> None:
        first = next(iter(assemblies.values()))
        self._assemblies, self._max_loras, self._world, self._mesh = assemblies, max_loras, first.world, first.mesh
        self._replica, self._unused = first.mesh.replica, dict(assemblies)
        self._models: dict[str, LoadedModel] = {}
        self._drawings: dict[int, RunningImage] = {}
        self._side_group, self._finished, self._step_seconds = None, itertools.count(1), 0.0
        self._rounds, self._last_stepped = itertools.count(1), defaultdict[tuple[str, int], int](int)
        if self._replica.size > 1:
            teams = [list(team) for team in dict.fromkeys(self._world.ranks.all_gather_object(self._replica.members))]
            self._side_group = dist.new_subgroups_by_enumeration(teams, self._world.timeout, "gloo")[0]

    @torch.no_grad()
    def run(self, inbox: SimpleQueue[Order], report: Callable[[Report | Arrived], None]) -> None:
        self._report = report if self._mesh.leads else lambda message: None
        orders: list[Order] = []
        while True:
            # An idle rank waits here, and not in a collective, which would time out.
            while not (orders or self._drawings) or not inbox.empty():
                orders.append(inbox.get())
            count = self._count_for_all(len(orders))
            cancelled = {order.number for order in orders[:count] if isinstance(order, Cancel)}
            for _ in range(count):
                match orders.pop(0):
                    case ImageJob() as job:
                        if job.number not in cancelled:
                            self._start(job)
                    case Cancel(number):
                        if number in self._drawings:
                            self._drawings.pop(number).task.throw()
                    case Move(name, "device"):
                        error = self.try_loading(name)
                        if self._world.is_main:
                            report(Arrived(name, error))
                    case Move(name, place):
                        log.info("%s leaves %s", name, "the device for the host" if place == "host" else "memory")
                        self._models[name].park() if place == "host" else self._close(name)
                    case _:
                        return
            self._step()

    def load(self, name: str) -> None:
        """Bring a model to the device. Every rank of the job takes part."""
        started = time.perf_counter()
        if is_parked := name in self._models:
            self._models[name].unpark()
        else:
            assembly = self._unused.pop(name, None) or self._assemblies[name].again()
            log.info("loading %s (%s) on %s", name, assembly.model.family.title, self._world.device.type)
            try:
                self._models[name] = LoadedModel(assembly, self._max_loras, self._recover)
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)
                assembly.close()
                raise
        log.info(
            "%s is %s after %.2f s",
            name,
            "back from the host" if is_parked else "loaded",
            time.perf_counter() - started,
        )

    def try_loading(self, name: str) -> str | None:
        """Return why it could not be loaded. After a failure that not all ranks share, they cannot go on."""
        try:
            self.load(name)
        except Exception as error:
            if self._world.ranks.size > 1 and not isinstance(error, InputError):
                raise
            log.error("%s could not be loaded: %s", name, describe(error))
            self._close(name)
            return "memory ran out" if is_out_of_memory(error) else "the server's log has the reason"
        return None

    def _close(self, name: str) -> None:
        if name in self._models:
            self._models.pop(name).assembly.close()
            gc.collect()
            release_memory(HOST)

    def _count_for_all(self, count: int) -> int:
        """Count how many orders have reached every rank."""
        counts, drawings = zip(*self._replica.all_gather_object((count, tuple(self._drawings))), strict=True)
        if len(set(drawings)) > 1:
            raise DiffloomError("an image failed on only some of the devices, which can no longer work together")
        return min(counts)

    def _start(self, job: ImageJob) -> None:
        drawing = self._drawings[job.number] = RunningImage(job)
        in_use = functools.partial(self._adapters_in_use, job.model)
        drawing.task.run = functools.partial(self._models[job.model].draw, drawing, in_use, self._report)
        drawing.task.may_pause = job.has_room
        self._resume(drawing)

    def _adapters_in_use(self, model: str) -> set[AdapterFile]:
        jobs = (each.job for each in self._drawings.values() if each.job.model == model)
        return {file for job in jobs for file, _ in job.adapters}

    def _step(self) -> None:
        paused, stepping = [each for each in self._drawings.values() if each.turn is None], self._fair_share()
        started = time.monotonic()
        for name in dict.fromkeys(each.job.model for each in stepping):
            self._models[name].batcher.run([each.turn for each in stepping if each.job.model == name])
        self._step_seconds = time.monotonic() - started
        for drawing in stepping:
            drawing.batches.append(drawing.turn.batch)
            self._resume(drawing, drawing.turn.result)
        for drawing in paused:
            self._resume(drawing)

    def _fair_share(self) -> list[RunningImage]:
        """Choose who takes this step: as many images of each key, so that many of one key slow no other down."""
        by_key: dict[str, list[RunningImage]] = defaultdict(list)
        for drawing in (each for each in self._drawings.values() if each.turn is not None):
            by_key[drawing.job.key].append(drawing)
        quota, now, chosen = min(map(len, by_key.values()), default=0), next(self._rounds), []
        for key, own in by_key.items():  # A key's short and long images take turns.
            chosen += sorted(own, key=lambda each: self._last_stepped[key, each.job.length])[:quota]
        self._last_stepped |= {(each.job.key, each.job.length): now for each in chosen}
        return sorted(chosen, key=lambda each: each.job.number)

    def _resume(self, drawing: RunningImage, *value: object) -> None:
        job, task = drawing.job, drawing.task
        task.deadline = time.monotonic() + max(SHORTEST_SLICE, self._step_seconds)
        try:
            outcome = task.throw(value[0]) if value and isinstance(value[0], Exception) else task.switch(*value)
        except Exception as error:
            outcome = _failure(job.number, error)
            traceback.clear_frames(error.__traceback__)
            release_memory(self._world.device)
        drawing.turn = outcome if isinstance(outcome, Turn) else None
        if isinstance(outcome, Turn):
            outcome.kind, outcome.max_batch = (outcome.denoiser, drawing.kind), job.max_batch
        elif outcome is not PAUSED:
            del self._drawings[job.number]
            self._report(outcome)
            if next(self._finished) % _TIDY_EVERY == 0:  # Batches of ever new shapes leave holes in the heap.
                release_memory(HOST)

    def _recover(self, error: Exception) -> None:
        """Ranks can go on only if all have failed alike. Any other is still waiting in a collective."""
        traceback.clear_frames(error.__traceback__)
        release_memory(self._world.device)
        if self._side_group:
            try:
                dist.monitored_barrier(self._side_group, _AGREEING)
            except RuntimeError:
                raise DiffloomError(f"the denoiser failed on only some of the devices: {describe(error)}") from error


def _failure(number: int, error: Exception) -> Failed:
    if is_out_of_memory(error):
        return Failed(number, 507, "memory ran out for this image; ask for a smaller one, or try again later")
    if isinstance(error, DiffloomError):  # Also values that are not finite, which scales and guidance cause.
        return Failed(number, 400 if isinstance(error, InputError) else 422, str(error))
    log.error("an image failed", exc_info=error)
    return Failed(number, 500, f"drawing failed with a {type(error).__name__}; the server's log has the details")
