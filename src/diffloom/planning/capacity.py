"""Estimating how many images, and which other models, fit on a server's device beside a loaded model."""

import math
from dataclasses import dataclass, replace

from diffloom.planning.generation import GenerationWorkload
from diffloom.planning.generation_costs import Estimator


@dataclass(frozen=True)
class Capacity:
    """The memory that a loaded model takes and leaves free, in bytes. Activations are taken as linear in pixels."""

    room: float
    """The memory that is free for activations."""
    decoding: float
    """The activations of decoding for each pixel, or 0 if tiling bounds them."""
    step: float
    """The activations of a step for each pixel."""
    keeps_graphs: bool
    """Whether CUDA graphs are kept, which hold the largest step's memory at all times."""
    budget: float = math.inf
    """The device's memory for all the models of a server."""
    footprint: float = 0
    """The part of the budget that this model takes while it generates one image."""
    offloaded: float = 0
    """The weights that this model keeps in CPU memory even while it runs."""

    @classmethod
    def of(cls, workload: GenerationWorkload) -> "Capacity":
        """Estimate the memory that a server's model takes and leaves free, when it is loaded in the fastest way."""
        job = workload.job
        hardware = workload.hardware
        best = workload.candidates()[0]
        decoding, step = Estimator(workload.profile, best.choice, job, hardware).working_bytes()
        pixels = job.width * job.height
        keeps_graphs = best.plans[0].has_room_for_graphs
        return cls(
            room=max(0, hardware.memory - best.peak) + max(decoding, step) + (step if keeps_graphs else 0),
            decoding=0 if best.choice.vae_tiling else decoding / pixels,
            step=step / (pixels * (job.frames or 1) + sum(map(math.prod, job.references))),
            keeps_graphs=keeps_graphs,
            budget=hardware.memory - hardware.idle_bytes,
            footprint=best.peak - hardware.idle_bytes,
            offloaded=best.host_bytes,
        )

    def beside(self, others: float) -> "Capacity":
        """Return the capacity that is left when other models take this many bytes."""
        return replace(self, room=self.room - others)

    def images(self, pixels: int, further_pixels: int) -> int:
        """Return how many images of this size fit in memory in one denoising batch, or 0 if not even one does.

        The images are decoded one by one.
        """
        room = self.room + 1  # Rounding must not refuse the very image that the room was computed for.
        beside_decoding = room - self.decoding * pixels
        if beside_decoding < 0:
            return 0
        for_steps = min(room / 2, beside_decoding) if self.keeps_graphs else room
        return int(for_steps // (self.step * (pixels + further_pixels)))
