"""The one queue before all replicas. It runs in the web server's event loop."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from diffloom.serving.errors import queue_full
from diffloom.serving.messages import AdapterFile, Cancel, Drawn, Job, Order, Progress, Report
from diffloom.serving.metrics import Metrics
from diffloom.serving.settings import MAX_INPUT_PIXELS, ServerSettings


@dataclass(eq=False)
class Ticket:
    """A request's place. Its reports end with None if it is cancelled."""

    jobs: Sequence[Job]
    reports: asyncio.Queue[Report | None] = field(default_factory=asyncio.Queue)
    has_started: bool = False


@dataclass(eq=False)
class _Entry:
    job: Job
    ticket: Ticket
    since: float = field(default_factory=time.monotonic)
    replica: int = 0

    @property
    def length(self) -> int:
        """Jobs of one length differ in their work by less than a factor of two."""
        sampling = self.job.sampling
        return int(sampling.width * sampling.height * sampling.steps * (sampling.strength or 1)).bit_length()

    @property
    def adapters(self) -> set[AdapterFile]:
        return {file for file, _ in self.job.adapters}


class Dispatcher:
    """Each length of job has `max_batch` places on a replica, so a short one never waits for a long one to end."""

    def __init__(
        self, replicas: Sequence[Sequence[int]], send: Callable[[int, Order], None], settings: ServerSettings
    ) -> None:
        self._replicas, self._send, self._settings = replicas, send, settings
        self._waiting: list[_Entry] = []
        self._drawing: dict[int, _Entry] = {}
        self._last_seconds, self.drawn, self.metrics = 1.0, 0, Metrics()
        self.metrics.waiting.set_function(lambda: len(self._waiting))
        self.metrics.drawing.set_function(lambda: len(self._drawing))

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._drawing)

    @contextmanager
    def queued(self, jobs: Sequence[Job]) -> Iterator[Ticket]:
        """On leaving, whatever is unfinished is cancelled."""
        ticket = Ticket(jobs)
        self._waiting += [_Entry(job, ticket) for job in jobs]
        self._admit()
        if len({each.ticket for each in self._waiting if not each.ticket.has_started}) > self._settings.queue:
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
        self.metrics.pictures.labels("cancelled").inc(len(drawing) + len(waiting) - len(self._waiting))
        ticket.reports.put_nowait(None)
        self._admit()

    def receive(self, report: Report) -> None:
        if (entry := self._drawing.get(report.number)) is None:
            return
        entry.ticket.reports.put_nowait(report)
        if isinstance(report, Progress):
            return
        del self._drawing[report.number]
        self.metrics.pictures.labels("drawn" if isinstance(report, Drawn) else "failed").inc()
        if isinstance(report, Drawn):
            self._last_seconds, self.drawn = time.monotonic() - entry.since, self.drawn + 1
            self.metrics.drawing_seconds.observe(self._last_seconds)
            self.metrics.batch.observe(report.batch)
        self._admit()

    def _admit(self) -> None:
        needs_room, left = False, []
        for entry in self._waiting:
            loads = {index: self._on(index) for index in range(len(self._replicas))}
            free = [
                index
                for index, others in loads.items()
                if sum(self._places(each.job) for each in others if each.length == entry.length)
                < self._settings.max_batch
            ]
            roomy = [
                index
                for index in free
                if len(entry.adapters.union(*(each.adapters for each in loads[index]))) <= self._settings.max_loras
                and sum(each.job.inputs.reference_pixels for each in (entry, *loads[index])) <= MAX_INPUT_PIXELS
            ]
            # While one waits for room for its adapters or references, later ones must not keep that room filled.
            if roomy and not (needs_room and (entry.adapters or entry.job.inputs.reference_pixels)):
                self._start(entry, min(roomy, key=lambda index: sum(2**each.length for each in loads[index])))
            else:
                needs_room |= bool(free)
                left.append(entry)
        self._waiting = left

    def _places(self, job: Job) -> int:
        """One of which few fit in a step takes several, so that what is in flight fits in memory too."""
        return max(1, self._settings.max_batch // job.max_batch)

    def _on(self, replica: int) -> list[_Entry]:
        return [each for each in self._drawing.values() if each.replica == replica]

    def _start(self, entry: _Entry, replica: int) -> None:
        self.metrics.queue_seconds.observe(time.monotonic() - entry.since)
        entry.replica, entry.since, entry.ticket.has_started = replica, time.monotonic(), True
        self._drawing[entry.job.number] = entry
        self._order(replica, entry.job)

    def _order(self, replica: int, order: Order) -> None:
        for rank in self._replicas[replica]:
            self._send(rank, order)
