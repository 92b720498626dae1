"""Deciding which models stay on the device, which wait in CPU memory, and which are unloaded."""

from collections.abc import Callable, Collection, Iterable, Mapping

from diffloom.planning.capacity import Capacity
from diffloom.serving.queue.messages import ImageJob, MoveModel, Place


class ModelPool:
    """A least-recently-used cache of models. It only tracks where they are, and tells the workers to move them.

    Args:
        cpu_budget: The bytes of CPU memory for models that have left the device. It is 0 if the device is the CPU.
        send: Sends a command to every rank.
    """

    def __init__(
        self, capacities: Mapping[str, Capacity], cpu_budget: float, send: Callable[[MoveModel], None]
    ) -> None:
        self._capacities = capacities
        self._cpu_budget = cpu_budget
        self._send = send
        self._device_budget = min(capacity.budget for capacity in capacities.values())
        self.places: dict[str, Place] = dict.fromkeys(capacities, "disk")
        """Where each model is, with the least recently used one first."""
        self.loading: str | None = None
        """The model that is being moved to the device."""

    def touch(self, name: str) -> None:
        """Mark a model as the most recently used."""
        self.places[name] = self.places.pop(name)

    def finish_loading(self, name: str, *, has_failed: bool) -> None:
        """Record that the workers have moved a model to the device, or have failed to."""
        self.loading = None
        self.places[name] = "disk" if has_failed else "device"
        self.touch(name)

    def can_run(self, job: ImageJob) -> bool:
        """Return whether the job's model is on the device, with enough free memory for the job."""
        return self.places[job.model] == "device" and job.model != self.loading and self.batch_limit(job) > 0

    def batch_limit(self, job: ImageJob, beside: Iterable[str] | None = None) -> int:
        """Return the job's largest batch size when it runs beside these models, by default those on the device."""
        others = [name for name in (self._at("device") if beside is None else beside) if name != job.model]
        if not others:
            return job.max_batch
        taken = sum(self._capacities[name].footprint for name in others)
        capacity = self._capacities[job.model]
        if taken + capacity.footprint > self._device_budget:
            return 0
        largest = job.sampling.passes[-1]
        return min(job.max_batch, capacity.beside(taken).images(largest.width * largest.height, largest.further_pixels))

    def make_room(self, job: ImageJob, running: Collection[ImageJob]) -> set[str]:
        """Load the job's model onto the device, and offload other models until it fits.

        If running jobs prevent that, move nothing, and return the models whose jobs must finish first.
        """
        busy = {other.model for other in running}
        # Idle models are evicted before busy ones.
        staying = sorted((name for name in self._at("device") if name != job.model), key=lambda name: name in busy)
        while not self.batch_limit(job, staying):
            del staying[0]
        staying.append(job.model)
        leaving = [name for name in self._at("device") if name not in staying]
        crowded = {other.model for other in running if self.batch_limit(other, staying) < other.max_batch}
        if crowded or busy.intersection(leaving):
            return crowded.union(leaving)
        for name in leaving:
            self._evict(name, job.model)
        if self.places[job.model] != "device":
            self.loading = job.model
            self._move(job.model, "device")
            self._free_cpu_memory(0, job.model)
        return set()

    def evict_idle(self, job: ImageJob, in_use: Collection[str]) -> None:
        """Move idle models off the device until the job can run at its full batch size."""
        for name in self._at("device"):
            if name not in in_use and self.batch_limit(job) < job.max_batch:
                self._evict(name, job.model)

    def _at(self, place: Place) -> list[str]:
        return [name for name in self.places if self.places[name] == place]

    def _evict(self, name: str, wanted: str) -> None:
        """Move a model to CPU memory if it fits there, or else unload it."""
        size = self._capacities[name].footprint
        # The wanted model may still be in CPU memory when this one gets there.
        reserved = self._cpu_bytes(wanted) + sum(self._capacities[other].offloaded for other in self._at("device"))
        fits = self._cpu_budget > 0 and size + reserved <= self._cpu_budget
        if fits:
            self._free_cpu_memory(size, wanted)
        self._move(name, "host" if fits else "disk")

    def _cpu_bytes(self, name: str) -> float:
        model = self._capacities[name]
        return {"host": model.footprint + model.offloaded, "device": model.offloaded, "disk": 0}[self.places[name]]

    def _free_cpu_memory(self, needed: float, wanted: str) -> None:
        """Unload models from CPU memory, except the wanted one, until `needed` more bytes fit in the budget."""
        for name in self._at("host"):
            if name != wanted and sum(map(self._cpu_bytes, self.places)) + needed > self._cpu_budget:
                self._move(name, "disk")

    def _move(self, name: str, place: Place) -> None:
        self.places[name] = place
        self._send(MoveModel(name, place))
