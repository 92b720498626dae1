"""What else fits beside a model that was placed for one image."""

import math
from dataclasses import dataclass, replace

from diffloom.planning.generation import GenerationWorkload
from diffloom.planning.generation_costs import Estimator


@dataclass(frozen=True)
class Capacity:
    """Activations are taken to grow with the pixels, so that the answer takes no time."""

    room: float
    """The bytes for activations."""
    decoding: float
    """The bytes for each pixel; 0 if tiles bound them."""
    step: float
    keeps_graphs: bool
    """If so, the graphs hold the largest step's memory at all times."""
    budget: float = math.inf
    """The device's bytes for all the models of a server."""
    footprint: float = 0
    """What this model takes of them while it draws one image."""
    offloaded: float = 0
    """What it keeps on the host even then."""

    @classmethod
    def of(cls, drawing: GenerationWorkload) -> "Capacity":
        job, placed = drawing.job, drawing.candidates()[0]
        decoding, step = Estimator(drawing.profile, placed.choice, job, drawing.hardware).working_bytes()
        pixels, seen = job.width * job.height, sum(width * height for width, height in job.references)
        seen += pixels * ((job.frames or 1) - 1)
        keeps_graphs = placed.plans[0].keeps_graphs
        room = max(0, drawing.hardware.memory - placed.peak) + max(decoding, step) + step * keeps_graphs
        by_pixel, idle = (
            (0 if placed.choice.vae_tiling else decoding / pixels, step / (pixels + seen)),
            drawing.hardware.idle_bytes,
        )
        return cls(room, *by_pixel, keeps_graphs, drawing.hardware.memory - idle, placed.peak - idle, placed.host_bytes)

    def beside(self, others: float) -> "Capacity":
        """Return the capacity that is left when other models take these bytes."""
        return replace(self, room=self.room - others)

    def images(self, pixels: int, further_pixels: int) -> int:
        """Return how many images can share a step, or 0 if even one does not fit. They are decoded one by one."""
        room, step = self.room + 1, self.step * (pixels + further_pixels)
        if (beside_decoding := room - self.decoding * pixels) < 0:
            return 0
        return int(min(room / 2, beside_decoding) // step if self.keeps_graphs else room // step)
