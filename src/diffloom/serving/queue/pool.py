"""Which models are on the device, and which must leave it for another. This only keeps the accounts."""

from collections.abc import Callable, Collection, Iterable, Mapping

from diffloom.planning.capacity import Capacity
from diffloom.serving.queue.messages import ImageJob, Move, Place


class Pool:
    """`host_budget` is the bytes for models that have left the device. It is 0 on a CPU, which has no other memory."""

    def __init__(self, capacities: Mapping[str, Capacity], host_budget: float, send: Callable[[Move], None]) -> None:
        self._capacities, self._host_budget, self._send = capacities, host_budget, send
        self._budget = min(each.budget for each in capacities.values())
        self.places: dict[str, Place] = dict.fromkeys(capacities, "disk")
        """The model that was used longest ago comes first."""
        self.arriving: str | None = None

    def touch(self, name: str) -> None:
        self.places[name] = self.places.pop(name)

    def is_ready(self, name: str) -> bool:
        return self.places[name] == "device" and name != self.arriving

    def _at(self, place: Place) -> list[str]:
        return [name for name, own in self.places.items() if own == place]

    def batch_of(self, job: ImageJob, beside: Iterable[str] | None = None) -> int:
        """Return how many images like this one can share a step beside other models, by default those present."""
        others = [name for name in (self._at("device") if beside is None else beside) if name != job.model]
        if not others:
            return job.max_batch
        taken, own = sum(self._capacities[name].footprint for name in others), self._capacities[job.model]
        return min(job.max_batch, own.beside(taken).images(*job.pixels)) * (taken + own.footprint <= self._budget)

    def staying(self, job: ImageJob, busy: Iterable[str]) -> list[str]:
        """Return the models that can be on the device with this job's. Busy ones are the last to be left out."""
        at_work = set(busy)
        others = sorted((name for name in self._at("device") if name != job.model), key=at_work.__contains__)
        while not self.batch_of(job, others):
            del others[0]
        return [*others, job.model]

    def leaving(self, staying: Iterable[str]) -> list[str]:
        return [name for name in self._at("device") if name not in set(staying)]

    def arrange(self, name: str, staying: list[str]) -> None:
        """Order the moves that leave just these models on the device."""
        for other in self.leaving(staying):
            self._vacate(other, name)
        if self.places[name] != "device":
            self.arriving = name
            self._move(name, "device")
            self._trim_host(0, name)

    def widen(self, job: ImageJob, in_use: Collection[str]) -> None:
        """Move idle models off the device until this job's batches have their full size."""
        for other in self.leaving(in_use):
            if self.batch_of(job) < job.max_batch:
                self._vacate(other, job.model)

    def _vacate(self, name: str, wanted: str) -> None:
        size = self._capacities[name].footprint
        # The wanted model is still on the host while this one joins it there.
        needed = self._on_host(wanted) + sum(self._capacities[each].offloaded for each in self._at("device"))
        fits = 0 < self._host_budget >= size + needed
        if fits:
            self._trim_host(size, wanted)
        self._move(name, "host" if fits else "disk")

    def _on_host(self, name: str) -> float:
        own = self._capacities[name]
        return {"host": own.footprint + own.offloaded, "device": own.offloaded, "disk": 0}[self.places[name]]

    def _trim_host(self, more: float, wanted: str) -> None:
        for name in (each for each in self._at("host") if each != wanted):
            if sum(map(self._on_host, self.places)) + more > self._host_budget:
                self._move(name, "disk")

    def _move(self, name: str, place: Place) -> None:
        self.places[name] = place
        self._send(Move(name, place))

    def note_arrival(self, name: str, *, has_failed: bool) -> None:
        self.arriving, self.places[name] = None, "disk" if has_failed else "device"
        self.touch(name)
