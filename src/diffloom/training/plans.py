"""Choosing how a run fits its devices: for `train`, and for `plan --train`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from diffloom.assembly.model import Model
from diffloom.device.capabilities import TORCH_DTYPES
from diffloom.device.memory import limit_cache
from diffloom.errors import InputError
from diffloom.io.amounts import exact_amount, format_amount, parse_amount
from diffloom.io.logs import log, quiet_libraries
from diffloom.optimize.offload import Schedule
from diffloom.options import ModelChoice, Split
from diffloom.planning.hardware import Hardware
from diffloom.split.stages import count_weights
from diffloom.split.world import World
from diffloom.training.resolution import resolve
from diffloom.training.settings import Settings
from diffloom.training.sizing import RunEstimate, Sizer
from diffloom.weights.networks import empty_network

# No model has come near these, with all of its weights trained and all of its activations kept.
_MOST_BYTES_A_WEIGHT, _MOST_BYTES_A_PIXEL = 24, 100_000


def _variants(settings: Settings, hardware: Hardware) -> Iterator[Settings]:
    """What the settings leave open, from the fastest to the smallest."""
    may_offload = settings.trains_adapter and settings.parallel == "ddp"
    for checkpoints, offloads in ((False, False), (True, False), (True, True)):
        if (
            settings.gradient_checkpointing in (None, checkpoints)
            and settings.offload in (None, offloads)
            and may_offload >= offloads
        ):
            # Offloading that nobody asked for goes no further than it must.
            budget = settings.max_memory if settings.offload else exact_amount(hardware.memory)
            yield replace(settings, gradient_checkpointing=checkpoints, offload=offloads, max_memory=budget)


def _best(sizer: Sizer, settings: Settings, hardware: Hardware) -> RunEstimate:
    """The first variant that fits, or else the last."""
    may_compile = (
        settings.engine == "auto" and hardware.compiles and not settings.deterministic and settings.parallel != "zero3"
    )
    for variant in _variants(settings, hardware):
        engines = (variant, *[replace(variant, engine="compile")] * may_compile)
        if (best := min(map(sizer.estimate, engines), key=lambda each: each.seconds)).peak <= hardware.memory:
            break
    return best


def _choose(model: Model, settings: Settings, hardware: Hardware, *, has_priors: bool) -> RunEstimate:
    sizer = Sizer(model, settings, hardware, has_priors=has_priors)
    if (best := _best(sizer, settings, hardware)).peak <= hardware.memory:
        return best
    remedies = [f"max_memory={format_amount(best.peak)}, if a rank really has that much"]
    for change, values in _remedies(settings).items():
        changed, smaller = replace(settings, **values), replace(hardware, dtype=values.get("dtype", hardware.dtype))
        is_alike = values.keys().isdisjoint({"dtype", "resolution"})
        other = _best(sizer if is_alike else Sizer(model, changed, smaller, has_priors=has_priors), changed, smaller)
        if other.peak <= hardware.memory:
            remedies.append(change)
    phase = max(best.phases, key=best.phases.__getitem__)
    raise InputError(
        f"nothing fits in {format_amount(hardware.memory)} a rank: the run needs about {format_amount(best.peak)} "
        f"for its {phase}; by estimate, this would fit: {'; or '.join(reversed(remedies))}"
    )


def _remedies(settings: Settings) -> dict[str, dict[str, Any]]:
    half, sample = (settings.resolution or 2) // 2, settings.sample
    remedies: dict[str, tuple[Any, dict[str, Any]]] = {
        f"resolution={half}": (half, {"resolution": half}),
        "quantize=int8": (settings.method in ("lora", "lokr") and settings.parallel == "ddp", {"quantize": "int8"}),
        "dtype=bf16": (settings.dtype == "fp32", {"dtype": "bf16"}),
        "no sample.prompts": (sample.prompts, {"sample": replace(sample, prompts=[])}),
        "parallel=fsdp": (not settings.quantize and not settings.offload, {"parallel": "fsdp"}),
        "gradient_checkpointing=null offload=null": (True, {"gradient_checkpointing": None, "offload": None}),
        "micro_batch_size=1": (True, {"micro_batch_size": 1}),
    }
    return {change: values for change, (applies, values) in remedies.items() if applies}


def _options_of(settings: Settings) -> str:
    words = [f"{name}={str(getattr(settings, name)).lower()}" for name in ("gradient_checkpointing", "offload")]
    if settings.offload and (budget := _budget(settings)):  # Without one, every block would be offloaded.
        words.append(f"max_memory={exact_amount(budget)}")
    return " ".join(words + ["engine=compile"] * (settings.engine == "compile"))


def _is_ample(model: Model, settings: Settings, hardware: Hardware) -> bool:
    """Planning takes seconds, which a small run on a CPU can save."""
    if hardware.kind != "cpu" or settings.max_memory or settings.offload:
        return False
    weights = sum(count_weights(empty_network(model.source, name)) for name in model.adaptable)
    pixels = (settings.resolution or 0) ** 2 * 2 * (settings.micro_batch_size or 1)
    most = hardware.idle_bytes + weights * _MOST_BYTES_A_WEIGHT + pixels * _MOST_BYTES_A_PIXEL
    return most * TORCH_DTYPES[hardware.dtype].itemsize / 4 < hardware.memory / 2


def follow_plan(model: Model, settings: Settings, world: World, *, has_priors: bool) -> tuple[Settings, Schedule]:
    """The settings with all that the first rank's planner chooses, and what it offloads."""
    hardware, chosen = Hardware.of_ranks(world, settings.dtype, _budget(settings)), None
    limit_cache(world.device, _budget(settings))
    with world.ranks.sync_input_errors():
        if world.is_main and _is_ample(model, settings, hardware):
            chosen = next(_variants(settings, hardware)), Schedule()
        elif world.is_main:
            best = _choose(model, settings, hardware, has_priors=has_priors)
            amounts = map(format_amount, (best.peak, hardware.memory))
            log.info("the planner chose %s, which needs about %s of a rank's %s", _options_of(best.settings), *amounts)
            chosen = best.settings, best.schedule
    planned, schedule = world.ranks.broadcast_object(chosen)
    return replace(
        settings, **{name: getattr(planned, name) for name in ("gradient_checkpointing", "offload", "engine")}
    ), schedule


def _budget(settings: Settings) -> int | None:
    return parse_amount(settings.max_memory) if settings.max_memory else None


def plan(choice: ModelChoice, asked: Settings, devices: int | None, **figures: Any) -> dict[str, Any]:
    quiet_libraries()
    model, ranks = Model.open(choice, weights=False), devices or 1
    model.require_complete()
    hardware = Hardware.describe(asked.device, asked.dtype, ranks, _budget(asked), **figures)
    settings = resolve(asked, model, hardware.dtype, ranks)
    best = _choose(model, settings, hardware, has_priors=bool(settings.prior.data))
    return {
        "split": Split(data=ranks).degrees,
        "peak_bytes": [best.peak] * ranks,
        **{name: getattr(best, name) for name in ("phases", "streamed_bytes", "host_bytes", "seconds")},
        **{name: getattr(best.settings, name) for name in ("gradient_checkpointing", "offload")},
        "options": _options_of(best.settings),
        "model": model.family.title,
        "job": {name: getattr(settings, name) for name in ("method", "resolution", "batch_size", "steps", "parallel")},
        "hardware": vars(hardware),
    }
