"""The one queue before all replicas and models. It runs in the web server's event loop."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from diffloom.planning.capacity import Capacity
from diffloom.serving.http.errors import queue_full
from diffloom.serving.metrics import Metrics
from diffloom.serving.queue.messages import (
    AdapterFile,
    Arrived,
    Cancel,
    Drawn,
    Failed,
    ImageJob,
    Move,
    Order,
    Progress,
    Report,
)
from diffloom.serving.queue.pool import Pool
from diffloom.serving.settings import MAX_INPUT_PIXELS, ServerSettings


@dataclass(eq=False)
class Ticket:
    """A request's place. Its reports end with None if it is cancelled."""

    jobs: Sequence[ImageJob]
    reports: asyncio.Queue[Report | None] = field(default_factory=asyncio.Queue)
    queued: float = field(default_factory=time.monotonic)
    started: float | None = None


@dataclass(eq=False)
class _Entry:
    job: ImageJob
    ticket: Ticket
    since: float = field(default_factory=time.monotonic)
    replica: int = 0

    @property
    def adapters(self) -> set[AdapterFile]:
        return {file for file, _ in self.job.adapters}


class Dispatcher:
    """Each length of job has `max_batch` places on a replica, so a short one never waits for a long one to end.

    A key always gets its share of those places, even while another key still holds more than its own.
    """

    def __init__(
        self,
        replicas: Sequence[Sequence[int]],
        send: Callable[[int, Order], None],
        settings: ServerSettings,
        capacities: Mapping[str, Capacity],
        host_budget: float = 0,
    ) -> None:
        self._replicas, self._send, self._settings = replicas, send, settings
        self.pool = Pool(capacities, host_budget, self._move)
        self._waiting: list[_Entry] = []
        self._drawing: dict[int, _Entry] = {}
        self._turns: dict[str, int] = {}
        """For each key, the order in which it last started an image."""
        self._last_seconds, self.drawn, self.metrics = 1.0, 0, Metrics()
        self.metrics.waiting.set_function(lambda: len(self._waiting))
        self.metrics.drawing.set_function(lambda: len(self._drawing))
        self.metrics.watch_places(self.pool.places)

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._drawing)

    @contextmanager
    def queued(self, jobs: Sequence[ImageJob]) -> Iterator[Ticket]:
        """On leaving, whatever is unfinished is cancelled."""
        ticket, most = Ticket(jobs), self._settings.queue
        self._waiting += [_Entry(job, ticket) for job in jobs]
        self._admit()
        unstarted = {each.ticket for each in self._waiting if each.ticket.started is None}
        by_key = Counter(each.jobs[0].key for each in unstarted)
        is_loading = self.pool.arriving == jobs[0].model and len(unstarted) <= self._settings.max_batch
        if (
            ticket in unstarted
            and len(unstarted) > most
            and by_key[jobs[0].key] > most // len(by_key)
            and not is_loading
        ):
            del self._waiting[-len(jobs) :]
            raise queue_full(self._last_seconds)
        try:
            yield ticket
        finally:
            self.cancel(ticket)

    def cancel(self, ticket: Ticket) -> None:
        waiting, self._waiting = self._waiting, [each for each in self._waiting if each.ticket is not ticket]
        drawing = [self._drawing.pop(job.number) for job in ticket.jobs if job.number in self._drawing]
        for entry in drawing:
            self._order(entry.replica, Cancel(entry.job.number))
        self._count(ticket.jobs[0], "cancelled", len(drawing) + len(waiting) - len(self._waiting))
        ticket.reports.put_nowait(None)
        self._admit()

    def receive(self, report: Report | Arrived) -> None:
        if isinstance(report, Arrived):
            self._welcome(report)
            return
        if (entry := self._drawing.get(report.number)) is None:
            return
        entry.ticket.reports.put_nowait(report)
        if isinstance(report, Progress):
            return
        del self._drawing[report.number]
        self.pool.touch(entry.job.model)
        self._count(entry.job, "drawn" if isinstance(report, Drawn) else "failed")
        if isinstance(report, Drawn):
            self._last_seconds, self.drawn = time.monotonic() - entry.since, self.drawn + 1
            self.metrics.drawing_seconds.labels(entry.job.key, entry.job.model).observe(self._last_seconds)
            self.metrics.batch.observe(report.batch)
        self._admit()

    def _count(self, job: ImageJob, outcome: str, count: int = 1) -> None:
        self.metrics.images.labels(outcome, job.key, job.model).inc(count)

    def _welcome(self, news: Arrived) -> None:
        self.pool.note_arrival(news.model, has_failed=news.error is not None)
        self.metrics.loads.labels(news.model, "failed" if news.error else "loaded").inc()
        for entry in [each for each in self._waiting if each.job.model == news.model and news.error]:
            self._waiting.remove(entry)
            self._count(entry.job, "failed")
            message = f"the model {news.model!r} could not be loaded; {news.error}"
            entry.ticket.reports.put_nowait(Failed(entry.job.number, 503, message))
        # Those that have gathered for it start together, or two models would change places for every request.
        self._admit(only=news.model)
        self._admit()

    def _in_fair_order(self) -> list[_Entry]:
        """Each key's first image comes before any key's second, counting those that are being drawn.

        Between equals, the key that has gone without for longest comes first.
        """
        counts, places = Counter(each.job.key for each in self._drawing.values()), {}
        for entry in self._waiting:
            places[entry] = counts[entry.job.key]
            counts[entry.job.key] += 1
        return sorted(self._waiting, key=lambda each: (places[each], self._turns.get(each.job.key, -1)))

    def _admit(self, only: str | None = None) -> None:
        needs_room, held, started = False, set[str](), set[_Entry]()
        may_move = only is None and self.pool.arriving is None
        for entry in (each for each in self._in_fair_order() if only in (None, each.job.model)):
            job = entry.job
            if may_move and not self._can_run(job):  # Only the first in line may claim the device.
                may_move, held = False, self._make_room(job)
            if job.model in held or not self._can_run(job):
                continue
            loads = {index: self._on(index) for index in range(len(self._replicas))}
            free = [index for index, others in loads.items() if self._has_place(job, others)]
            roomy = [index for index in free if self._has_room(entry, loads[index])]
            # While one waits for room for its adapters or references, later ones must not keep that room filled.
            if roomy and not (needs_room and (entry.adapters or job.inputs.reference_pixels)):
                self._start(entry, min(roomy, key=lambda index: sum(2**each.job.length for each in loads[index])))
                started.add(entry)
            else:
                needs_room |= bool(free)
        self._waiting = [each for each in self._waiting if each not in started]
        if may_move and self._waiting:  # A backlog is worth more than a model that nobody is asking for.
            self.pool.widen(
                self._waiting[0].job, {each.job.model for each in (*self._waiting, *self._drawing.values())}
            )

    def _can_run(self, job: ImageJob) -> bool:
        return self.pool.is_ready(job.model) and self.pool.batch_of(job) > 0

    def _make_room(self, job: ImageJob) -> set[str]:
        """Move models for a job, or return those that must first finish their images and take no more."""
        running = [each.job for each in self._drawing.values()]
        staying = self.pool.staying(job, (each.model for each in running))
        leaving = set(self.pool.leaving(staying))
        crowded = {each.model for each in running if self.pool.batch_of(each, staying) < each.max_batch}
        if crowded or any(each.model in leaving for each in running):
            return leaving | crowded
        self.pool.arrange(job.model, staying)
        return set()

    def _has_place(self, job: ImageJob, others: Sequence[_Entry]) -> bool:
        taken, most = Counter[str](), self._settings.max_batch
        for other in (each.job for each in others if each.job.length == job.length):
            # A large job takes several places, so that what is in flight fits in memory too.
            taken[other.key] += max(1, most // other.max_batch)
        return taken.total() < most or taken[job.key] < max(1, most // len({*taken, job.key}))

    def _has_room(self, entry: _Entry, others: Sequence[_Entry]) -> bool:
        adapters = entry.adapters.union(*(each.adapters for each in others if each.job.model == entry.job.model))
        references = sum(each.job.inputs.reference_pixels for each in (entry, *others))
        return len(adapters) <= self._settings.max_loras and references <= MAX_INPUT_PIXELS

    def _on(self, replica: int) -> list[_Entry]:
        return [each for each in self._drawing.values() if each.replica == replica]

    def _start(self, entry: _Entry, replica: int) -> None:
        job, now = entry.job, time.monotonic()
        if (batch := self.pool.batch_of(job)) < job.max_batch:
            job = entry.job = replace(job, max_batch=batch, has_room=batch > 1)
        self.metrics.queue_seconds.labels(job.key, job.model).observe(now - entry.since)
        entry.replica, entry.since, entry.ticket.started = replica, now, entry.ticket.started or now
        self._drawing[job.number], self._turns[job.key] = entry, max(self._turns.values(), default=0) + 1
        self.pool.touch(job.model)
        self._order(replica, job)

    def _move(self, move: Move) -> None:
        for replica in range(len(self._replicas)):
            self._order(replica, move)

    def _order(self, replica: int, order: Order) -> None:
        for rank in self._replicas[replica]:
            self._send(rank, order)
