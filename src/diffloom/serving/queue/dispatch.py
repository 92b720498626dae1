"""The server's one job queue, for all models and replicas. It runs in the web server's event loop."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from diffloom.errors import Message
from diffloom.planning.capacity import Capacity
from diffloom.serving.http.errors import queue_full
from diffloom.serving.queue.messages import (
    Cancel,
    Command,
    Failed,
    Finished,
    ImageJob,
    ModelLoaded,
    MoveModel,
    Progress,
    Report,
)
from diffloom.serving.queue.metrics import Metrics
from diffloom.serving.queue.pool import ModelPool
from diffloom.serving.settings import MAX_INPUT_PIXELS, ServerSettings


@dataclass(eq=False)
class QueuedRequest:
    """The queued jobs of one HTTP request, and the progress and results that the workers report for them.

    A report of None means that the request was cancelled.
    """

    jobs: Sequence[ImageJob]
    reports: asyncio.Queue[Report | None] = field(default_factory=asyncio.Queue)
    queued_at: float = field(default_factory=time.monotonic)
    started_at: float | None = None


@dataclass(eq=False)
class _Entry:
    """A job that is waiting or running."""

    job: ImageJob
    request: QueuedRequest
    started_at: float = 0
    replica: int = 0


class Dispatcher:
    """The scheduler that decides when each job starts, and on which replica.

    A replica has `max_batch` slots for each cost class of job, so a short job never waits for a long one to end.
    Each API key always gets its share of those slots, even while another key still holds more than its own share.

    Args:
        replicas: The ranks of each copy of the model.
        send: Sends a command to one rank.
        cpu_budget: The bytes of CPU memory for models that have left the device.
    """

    def __init__(
        self,
        replicas: Sequence[Sequence[int]],
        send: Callable[[int, Command], None],
        settings: ServerSettings,
        capacities: Mapping[str, Capacity],
        cpu_budget: float = 0,
    ) -> None:
        self._replicas = replicas
        self._send = send
        self._settings = settings
        self.pool = ModelPool(capacities, cpu_budget, self._send_to_all)
        self._waiting: list[_Entry] = []
        self._running: dict[int, _Entry] = {}
        self._last_start: dict[str, int] = {}
        """For each API key, a number that is higher the more recently one of its jobs started."""
        self._last_job_seconds = 1.0
        self.generated = 0
        self.metrics = Metrics()

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._running)

    def update_gauges(self) -> None:
        """Write the queue's present state to the metrics."""
        self.metrics.waiting.set(len(self._waiting))
        self.metrics.running.set(len(self._running))
        self.metrics.set_places(self.pool.places)

    @contextmanager
    def queued(self, jobs: Sequence[ImageJob]) -> Iterator[QueuedRequest]:
        """Queue a request's jobs, or raise a 429 error if the queue is full. Unfinished jobs are cancelled on exit."""
        request = QueuedRequest(jobs)
        self._waiting += [_Entry(job, request) for job in jobs]
        self._start_jobs()
        unstarted = {entry.request for entry in self._waiting if entry.request.started_at is None}
        by_key = Counter(other.jobs[0].key for other in unstarted)
        is_full = len(unstarted) > self._settings.queue and by_key[jobs[0].key] > self._settings.queue // len(by_key)
        # One batch of requests may always wait for the model that is loading.
        awaits_loading = self.pool.loading == jobs[0].model and len(unstarted) <= self._settings.max_batch
        if request in unstarted and is_full and not awaits_loading:
            del self._waiting[-len(jobs) :]
            raise queue_full(self._last_job_seconds)
        try:
            yield request
        finally:
            self.cancel(request)

    def cancel(self, request: QueuedRequest) -> None:
        """Remove a request's waiting jobs, and tell the workers to abandon its running ones."""
        waiting = [entry for entry in self._waiting if entry.request is request]
        self._waiting = [entry for entry in self._waiting if entry.request is not request]
        running = [self._running.pop(job.number) for job in request.jobs if job.number in self._running]
        for entry in running:
            self._send_to_replica(entry.replica, Cancel(entry.job.number))
        self._count(request.jobs[0], "cancelled", len(waiting) + len(running))
        request.reports.put_nowait(None)
        self._start_jobs()

    def receive(self, report: Report | ModelLoaded) -> None:
        """Handle a worker's report of progress, a result or a loaded model. Reports on cancelled jobs are dropped."""
        if isinstance(report, ModelLoaded):
            self._on_model_loaded(report)
        elif entry := self._running.get(report.number):
            entry.request.reports.put_nowait(report)
            if not isinstance(report, Progress):
                self._on_job_ended(entry, report)

    def _on_job_ended(self, entry: _Entry, report: Finished | Failed) -> None:
        del self._running[report.number]
        self.pool.touch(entry.job.model)
        self._count(entry.job, "drawn" if isinstance(report, Finished) else "failed")
        if isinstance(report, Finished):
            self.generated += 1
            self._last_job_seconds = time.monotonic() - entry.started_at
            self.metrics.generation_seconds.labels(entry.job.key, entry.job.model).observe(self._last_job_seconds)
            self.metrics.batch_size.observe(report.mean_batch_size)
        self._start_jobs()

    def _on_model_loaded(self, report: ModelLoaded) -> None:
        self.pool.finish_loading(report.model, has_failed=report.error is not None)
        self.metrics.loads.labels(report.model, "failed" if report.error else "loaded").inc()
        failed = [entry for entry in self._waiting if report.error and entry.job.model == report.model]
        for entry in failed:
            self._waiting.remove(entry)
            self._count(entry.job, "failed")
            message = Message("the model {report.model!r} could not be loaded; {report.error}", report=report)
            entry.request.reports.put_nowait(Failed(entry.job.number, 503, message))
        # All jobs that waited for this model start first. Otherwise two models would swap places for every request.
        self._start_jobs(only_model=report.model)
        self._start_jobs()

    def _count(self, job: ImageJob, outcome: str, count: int = 1) -> None:
        self.metrics.images.labels(outcome, job.key, job.model).inc(count)

    def _in_fair_order(self) -> list[_Entry]:
        """Return the waiting jobs in round-robin order over the API keys, counting the jobs that already run.

        Ties go to the key that has waited longest since one of its jobs started.
        """
        counts = Counter(entry.job.key for entry in self._running.values())
        positions = {}
        for entry in self._waiting:
            positions[entry] = counts[entry.job.key]
            counts[entry.job.key] += 1
        return sorted(self._waiting, key=lambda entry: (positions[entry], self._last_start.get(entry.job.key, -1)))

    def _start_jobs(self, only_model: str | None = None) -> None:
        """Start every waiting job that can run now, and load or offload models for the first job that cannot."""
        may_move_models = only_model is None and self.pool.loading is None
        draining_models: set[str] = set()
        is_memory_reserved = False
        for entry in self._in_fair_order():
            job = entry.job
            if may_move_models and not self.pool.can_run(job):
                may_move_models = False
                draining_models = self.pool.make_room(job, [other.job for other in self._running.values()])
            if only_model not in (None, job.model) or job.model in draining_models or not self.pool.can_run(job):
                continue
            with_slot = [replica for replica in range(len(self._replicas)) if self._has_slot(job, replica)]
            with_memory = [replica for replica in with_slot if self._has_memory(job, replica)]
            # Once a job waits for memory for its LoRAs or references, later jobs must not keep that memory filled.
            if with_memory and not (is_memory_reserved and (job.adapters or job.inputs.reference_pixels)):
                self._start(entry, min(with_memory, key=self._work_on))
            elif with_slot:
                is_memory_reserved = True
        self._waiting = [entry for entry in self._waiting if entry.job.number not in self._running]
        if may_move_models and self._waiting:  # Larger batches for a backlog matter more than an idle model.
            in_use = {entry.job.model for entry in (*self._waiting, *self._running.values())}
            self.pool.evict_idle(self._waiting[0].job, in_use)

    def _jobs_on(self, replica: int) -> list[ImageJob]:
        return [entry.job for entry in self._running.values() if entry.replica == replica]

    def _work_on(self, replica: int) -> int:
        return sum(2**job.cost_class for job in self._jobs_on(replica))

    def _has_slot(self, job: ImageJob, replica: int) -> bool:
        """Return whether a replica has room in its batch for the job, among the running jobs of similar cost.

        If the batch is full, the job may still start if its API key has less than an equal share of the slots.
        """
        slots = self._settings.max_batch
        taken = Counter[str]()
        for other in self._jobs_on(replica):
            if other.cost_class == job.cost_class:
                # A large job takes several slots, so that all running jobs fit in memory.
                taken[other.key] += max(1, slots // other.max_batch)
        return taken.total() < slots or taken[job.key] < max(1, slots // len({*taken, job.key}))

    def _has_memory(self, job: ImageJob, replica: int) -> bool:
        """Return whether the replica can hold the job's LoRAs and reference images beside those of its other jobs."""
        jobs = [job, *self._jobs_on(replica)]
        adapters = {file for other in jobs if other.model == job.model for file, _ in other.adapters}
        reference_pixels = sum(other.inputs.reference_pixels for other in jobs)
        return len(adapters) <= self._settings.max_loras and reference_pixels <= MAX_INPUT_PIXELS

    def _start(self, entry: _Entry, replica: int) -> None:
        job = entry.job
        if (limit := self.pool.batch_limit(job)) < job.max_batch:
            job = entry.job = replace(job, max_batch=limit, may_pause=limit > 1)
        entry.replica = replica
        entry.started_at = time.monotonic()
        entry.request.started_at = entry.request.started_at or entry.started_at
        self.metrics.queue_seconds.labels(job.key, job.model).observe(entry.started_at - entry.request.queued_at)
        self._running[job.number] = entry
        self._last_start[job.key] = max(self._last_start.values(), default=0) + 1
        self.pool.touch(job.model)
        self._send_to_replica(replica, job)

    def _send_to_all(self, command: MoveModel) -> None:
        for replica in range(len(self._replicas)):
            self._send_to_replica(replica, command)

    def _send_to_replica(self, replica: int, command: Command) -> None:
        for rank in self._replicas[replica]:
            self._send(rank, command)
