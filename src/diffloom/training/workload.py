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
from diffloom.training.resolution import require_trainable, resolve
from diffloom.training.settings import Settings, as_typed
from diffloom.training.sizing import Sizer
from diffloom.training.video import longest_video
from diffloom.weights.networks import empty_network

# Upper bounds that no model has come near, even with all weights trained and all activations kept.
_MAX_BYTES_PER_WEIGHT = 24
_MAX_BYTES_PER_PIXEL = 100_000


@dataclass(frozen=True)
class Training:
    """The ways to fit a training run into memory, such as offloading, with the estimated memory and time of each."""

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
        """Yield the allowed combinations of gradient checkpointing and offloading, the fastest first."""
        settings = self.settings
        options = [(False, False), (True, False)]
        if settings.trains_adapter and settings.parallel == "ddp":
            options.append((True, True))
        for checkpoints, offloads in options:
            if settings.gradient_checkpointing in (None, checkpoints) and settings.offload in (None, offloads):
                # Offloading that nobody asked for goes no further than it must.
                budget = settings.max_memory if settings.offload else exact_amount(self.hardware.memory)
                yield settings.with_values(
                    {"gradient_checkpointing": checkpoints, "offload": offloads, "max_memory": budget}
                )

    def candidates(self) -> list[Estimate[Settings]]:
        """Estimate each combination of gradient checkpointing and offloading, up to the first that fits into memory.

        The later ones are only slower. Each estimate is for the faster of the allowed `engine` values.
        """
        settings = self.settings
        may_compile = self.hardware.compiles and not settings.deterministic and settings.parallel != "zero3"
        engines = ["auto", "compile"] if may_compile and settings.engine == "auto" else [settings.engine]
        found = []
        for variant in self.variants():
            estimates = [self._sizer.estimate(variant.with_values({"engine": engine})) for engine in engines]
            found.append(min(estimates, key=lambda estimate: estimate.seconds))
            if found[-1].peak <= self.hardware.memory:
                break
        return found

    def remedies(self) -> Iterator[tuple[str, "Training"]]:
        """Yield each change that would save memory, as a user would type it, with the changed workload."""
        settings = self.settings
        half = settings.resolutions[-1] // 2
        remedies: dict[str, tuple[object, dict[str, Any]]] = {
            "micro_batch_size=1": (True, {"micro_batch_size": 1}),
            "": (True, {"gradient_checkpointing": None, "offload": None}),  # `words_for` names these two.
            "parallel=fsdp": (not settings.quantize and not settings.offload, {"parallel": "fsdp"}),
            "sample.prompts=[]": (settings.sample.prompts, {"sample.prompts": []}),
            "dtype=bf16": (settings.dtype == "fp32", {"dtype": "bf16"}),
            "quantize=int8": (settings.keeps_packed, {"quantize": "int8"}),
            "quantize=nf4": (settings.keeps_packed, {"quantize": "nf4"}),
            f"resolution={half}": (half, {"resolution": half}),
        }
        for change, (applies, values) in remedies.items():
            if applies:
                hardware = replace(self.hardware, dtype=values.get("dtype", self.hardware.dtype))
                like = self if values.keys().isdisjoint({"dtype", "resolution"}) else None
                yield change, replace(self, settings=settings.with_values(values), hardware=hardware, sized_like=like)

    def words_for(self, estimate: Estimate[Settings]) -> str:
        """Return the KEY=VALUE arguments that make `diffloom train` use the settings that an estimate was made for."""
        chosen = estimate.choice
        words = [f"{name}={as_typed(getattr(chosen, name))}" for name in ("gradient_checkpointing", "offload")]
        budget = _budget(chosen)  # Without a budget, every block is offloaded.
        if chosen.offload and budget and estimate.peak <= self.hardware.memory:
            words.append(f"max_memory={exact_amount(budget)}")
        if chosen.engine == "compile":
            words.append("engine=compile")
        return " ".join(words)


def _is_ample(model: Model, settings: Settings, hardware: Hardware) -> bool:
    """Return whether a run on a CPU clearly fits, so that it can skip the seconds that planning takes."""
    if hardware.kind != "cpu" or settings.max_memory or settings.offload:
        return False
    weights = sum(count_weights(empty_network(model.source, name)) for name in model.adaptable)
    pixels = settings.resolutions[-1] ** 2 * 2 * (settings.micro_batch_size or 1) * (longest_video(settings) or 1)
    most = hardware.idle_bytes + weights * _MAX_BYTES_PER_WEIGHT + pixels * _MAX_BYTES_PER_PIXEL
    return most * TORCH_DTYPES[hardware.dtype].itemsize / 4 < hardware.memory / 2


def follow_plan(model: Model, settings: Settings, world: World, *, has_priors: bool) -> tuple[Settings, Plan]:
    """Choose `gradient_checkpointing`, `offload` and `engine` on the main rank, so that the run fits into memory.

    Return the settings with those filled in, and the plan of how each network is loaded.
    """
    hardware = Hardware.of_ranks(world, settings.dtype, _budget(settings))
    chosen = None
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
    return settings.with_values(added), plan


def _budget(settings: Settings) -> int | None:
    return parse_amount(settings.max_memory) if settings.max_memory else None


def plan(choice: ModelChoice, asked: Settings, devices: int | None, **figures: Any) -> dict[str, Any]:
    """Estimate a run from configs alone, and return what `plan --train --json` prints."""
    quiet_libraries()
    model = Model.open(choice, weights=False, raw_prompts=True)
    require_trainable(model)
    ranks = devices or 1
    model.require_complete()
    hardware = Hardware.describe(asked.device, asked.dtype, ranks, _budget(asked), **figures)
    settings = resolve(asked, model, hardware.dtype, ranks)
    training = Training(model, settings, hardware, has_priors=bool(settings.prior.data) and not settings.prior.mixed)
    best = require_fitting(training)[0]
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
