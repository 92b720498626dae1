"""A training run as a workload for the planner: for `train`, and for `plan --train`."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from diffloom.assembly.model import Model
from diffloom.assembly.plan import Plan
from diffloom.device.capabilities import TORCH_DTYPES
from diffloom.device.memory import limit_cache
from diffloom.io.amounts import exact_amount, parse_amount
from diffloom.io.logs import quiet_libraries
from diffloom.options import ModelChoice, Split
from diffloom.planning.hardware import Hardware
from diffloom.planning.planner import Estimate, choose, require_fitting
from diffloom.split.stages import count_weights
from diffloom.split.world import World
from diffloom.training.placement import resident_training_plan
from diffloom.training.resolution import resolve
from diffloom.training.settings import Settings, as_typed
from diffloom.training.sizing import Sizer
from diffloom.training.video import longest_video
from diffloom.weights.networks import empty_network

# No model has come near these, with all of its weights trained and all of its activations kept.
_MOST_BYTES_A_WEIGHT, _MOST_BYTES_A_PIXEL = 24, 100_000


@dataclass(frozen=True)
class Training:
    model: Model
    settings: Settings
    hardware: Hardware
    has_priors: bool
    sized_like: "Training | None" = None
    """A workload with the same networks and images, whose traces this one shares."""

    @functools.cached_property
    def _sizer(self) -> Sizer:
        if self.sized_like:
            return self.sized_like._sizer
        return Sizer(self.model, self.settings, self.hardware, has_priors=self.has_priors)

    def variants(self) -> Iterator[Settings]:
        """Yield what the settings leave open, from the fastest to the smallest."""
        settings = self.settings
        may_offload = settings.trains_adapter and settings.parallel == "ddp"
        for checkpoints, offloads in ((False, False), (True, False), (True, True))[: 2 + may_offload]:
            if settings.gradient_checkpointing in (None, checkpoints) and settings.offload in (None, offloads):
                # Offloading that nobody asked for goes no further than it must.
                budget = settings.max_memory if settings.offload else exact_amount(self.hardware.memory)
                yield replace(settings, gradient_checkpointing=checkpoints, offload=offloads, max_memory=budget)

    def candidates(self) -> list[Estimate[Settings]]:
        settings, found = self.settings, []
        may_compile = self.hardware.compiles and not settings.deterministic and settings.parallel != "zero3"
        for variant in self.variants():
            engines = variant, *[replace(variant, engine="compile")] * (may_compile and settings.engine == "auto")
            found.append(min(map(self._sizer.estimate, engines), key=lambda each: each.seconds))
            if found[-1].peak <= self.hardware.memory:  # The later ones are only slower.
                break
        return found

    def remedies(self) -> Iterator[tuple[str, "Training"]]:
        settings, half = self.settings, self.settings.resolutions[-1] // 2
        remedies: dict[str, tuple[object, dict[str, Any]]] = {
            "micro_batch_size=1": (True, {"micro_batch_size": 1}),
            "": (True, {"gradient_checkpointing": None, "offload": None}),  # `words_for` names these two.
            "parallel=fsdp": (not settings.quantize and not settings.offload, {"parallel": "fsdp"}),
            "sample.prompts=[]": (settings.sample.prompts, {"sample": replace(settings.sample, prompts=[])}),
            "dtype=bf16": (settings.dtype == "fp32", {"dtype": "bf16"}),
            "quantize=int8": (settings.may_quantize and settings.parallel == "ddp", {"quantize": "int8"}),
            "quantize=nf4": (settings.may_quantize and settings.parallel == "ddp", {"quantize": "nf4"}),
            f"resolution={half}": (half, {"resolution": half}),
        }
        for change, values in ((change, values) for change, (applies, values) in remedies.items() if applies):
            hardware = replace(self.hardware, dtype=values.get("dtype", self.hardware.dtype))
            like = self if values.keys().isdisjoint({"dtype", "resolution"}) else None
            yield change, replace(self, settings=replace(settings, **values), hardware=hardware, sized_like=like)

    def words_for(self, estimate: Estimate[Settings]) -> str:
        chosen = estimate.choice
        words = [f"{name}={as_typed(getattr(chosen, name))}" for name in ("gradient_checkpointing", "offload")]
        # Without a budget, every block is offloaded.
        if chosen.offload and (budget := _budget(chosen)) and estimate.peak <= self.hardware.memory:
            words.append(f"max_memory={exact_amount(budget)}")
        return " ".join(words + ["engine=compile"] * (chosen.engine == "compile"))


def _is_ample(model: Model, settings: Settings, hardware: Hardware) -> bool:
    """Planning takes seconds, which a small run on a CPU can save."""
    if hardware.kind != "cpu" or settings.max_memory or settings.offload:
        return False
    weights = sum(count_weights(empty_network(model.source, name)) for name in model.adaptable)
    pixels = settings.resolutions[-1] ** 2 * 2 * (settings.micro_batch_size or 1) * (longest_video(settings) or 1)
    most = hardware.idle_bytes + weights * _MOST_BYTES_A_WEIGHT + pixels * _MOST_BYTES_A_PIXEL
    return most * TORCH_DTYPES[hardware.dtype].itemsize / 4 < hardware.memory / 2


def follow_plan(model: Model, settings: Settings, world: World, *, has_priors: bool) -> tuple[Settings, Plan]:
    """Return the settings with all that the first rank's planner chooses, and the plan that they mean."""
    hardware, chosen = Hardware.of_ranks(world, settings.dtype, _budget(settings)), None
    training = Training(model, settings, hardware, has_priors)
    limit_cache(world.device, _budget(settings))
    with world.ranks.sync_input_errors():
        if world.is_main and _is_ample(model, settings, hardware):
            chosen = next(training.variants()), resident_training_plan(model, settings, hardware)
        elif world.is_main:
            best = choose(training)
            chosen = best.choice, best.plans[0]
    planned, plan = world.ranks.broadcast_object(chosen)
    added = {name: getattr(planned, name) for name in ("gradient_checkpointing", "offload", "engine")}
    return replace(settings, **added), plan


def _budget(settings: Settings) -> int | None:
    return parse_amount(settings.max_memory) if settings.max_memory else None


def plan(choice: ModelChoice, asked: Settings, devices: int | None, **figures: Any) -> dict[str, Any]:
    quiet_libraries()
    model, ranks = Model.open(choice, weights=False), devices or 1
    model.require_complete()
    hardware = Hardware.describe(asked.device, asked.dtype, ranks, _budget(asked), **figures)
    settings = resolve(asked, model, hardware.dtype, ranks)
    best = require_fitting(
        training := Training(model, settings, hardware, bool(settings.prior.data) and not settings.prior.mixed)
    )[0]
    return {
        "split": Split(data=ranks).degrees,
        "peak_bytes": best.peaks,
        **{name: getattr(best, name) for name in ("phases", "streamed_bytes", "host_bytes", "seconds")},
        **{name: getattr(best.choice, name) for name in ("gradient_checkpointing", "offload")},
        "options": training.words_for(best),
        "model": model.family.title,
        "job": {name: getattr(settings, name) for name in ("method", "resolution", "batch_size", "steps", "parallel")},
        "hardware": vars(hardware),
    }
