"""What else fits beside a model that was placed for one picture."""

from dataclasses import dataclass

from diffloom.planning.estimates import Estimator
from diffloom.planning.planner import Planner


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

    @classmethod
    def of(cls, planner: Planner) -> "Capacity":
        job, placed = planner.job, planner.estimates()[0]
        decoding, step = Estimator(planner.profile, placed.options, job, planner.hardware).working_bytes()
        pixels, seen = job.width * job.height, sum(width * height for width, height in job.references)
        keeps_graphs = placed.placements[0].schedule.keeps_graphs
        room = max(0, planner.hardware.memory - placed.peak) + max(decoding, step) + step * keeps_graphs
        return cls(room, 0 if placed.options.vae_tiling else decoding / pixels, step / (pixels + seen), keeps_graphs)

    def pictures(self, pixels: int, reference_pixels: int) -> int:
        """How many can share a step. They are decoded one by one. 0 if even one does not fit."""
        room, step = self.room + 1, self.step * (pixels + reference_pixels)
        if (beside_decoding := room - self.decoding * pixels) < 0:
            return 0
        return int(min(room / 2, beside_decoding) // step if self.keeps_graphs else room // step)
