"""Asking the planner about a request: for `plan`, before `generate`, and after memory has run out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from diffloom.assembly.model import Model
from diffloom.assembly.pipeline import Assembly
from diffloom.core.device import is_out_of_memory
from diffloom.core.errors import DiffloomError, describe
from diffloom.core.logs import log, quiet_libraries
from diffloom.core.options import LoadOptions, ModelChoice, Prompt, Split, format_amount
from diffloom.families.base import Sampling
from diffloom.generation.drawing import samplings_of
from diffloom.generation.request import Request
from diffloom.generation.start import settle_split
from diffloom.planning.estimates import Estimate, Job
from diffloom.planning.hardware import Hardware
from diffloom.planning.planner import Planner, options_of
from diffloom.planning.profile import ModelProfile
from diffloom.split.world import World


def _planner(
    model: Model, options: LoadOptions, hardware: Hardware, samplings: Sequence[Sampling], request: Request
) -> Planner:
    samplings = samplings or list(samplings_of(model, request).values())
    largest = max(samplings, key=lambda each: each.width * each.height)
    branches, pictures = (
        1 + model.family.runs_both_branches(model.source, largest),
        len(request.prompts) * request.count,
    )
    job = Job(largest.width, largest.height, largest.steps, branches, pictures, request.batch_size)
    return Planner(ModelProfile(model), options, job, hardware, samplings)


def _hardware_of(world: World, options: LoadOptions) -> Hardware:
    device, ranks = str(world.device), world.ranks.size
    return Hardware.describe(device, options.dtype, ranks, options.max_memory, sharing=world.local_ranks)


def plan(
    choice: ModelChoice, options: LoadOptions, request: Request, devices: int | None, **figures: float | None
) -> dict[str, Any]:
    quiet_libraries()
    options, model = settle_split(choice, options), Model.open(choice, weights=False)
    model.require_complete()
    if split := options.split:
        split.require_ranks(devices)
    ranks = split.ranks if split else devices or 1
    hardware = Hardware.describe(options.device, options.dtype, ranks, options.max_memory, **figures)  # type: ignore[arg-type]
    planner = _planner(model, options, hardware, (), request)
    fitting = planner.fitting()
    return {
        **_as_data(fitting[0]),
        "plans": list(map(_as_data, fitting)),
        "model": model.family.title,
        "job": vars(planner.job),
        "hardware": vars(hardware),
    }


def _as_data(estimate: Estimate) -> dict[str, Any]:
    return vars(estimate) | {"split": estimate.split.degrees, "options": options_of(estimate)}


def follow_plan(
    model: Model, options: LoadOptions, world: World, request: Request | None, samplings: Sequence[Sampling]
) -> LoadOptions:
    """The options with the split, and the offloading, that the first rank's planner chooses."""
    chosen, request = None, request or Request([Prompt("")])
    with world.ranks.refusing_together():
        if world.is_main:
            chosen = _choose(_planner(model, options, _hardware_of(world, options), samplings, request))
    split, offload = world.ranks.from_first(chosen)
    return replace(options, split=split, offload=offload)


def _choose(planner: Planner) -> tuple[Split, bool]:
    estimates = planner.estimates()
    if planner.options.max_memory or any(map(planner.fits, estimates)):
        best = planner.fitting()[0]
    else:  # Without a budget from the user, an estimate is no reason to refuse.
        best = min(estimates, key=lambda each: each.peak)
    log.info("the planner chose %s, which needs about %s a rank", options_of(best), format_amount(best.peak))
    return best.split, best.offload


@contextmanager
def advising_on_memory(assembly: Assembly, request: Request, samplings: Sequence[Sampling]) -> Iterator[None]:
    world, options = assembly.world, replace(assembly.options, split=assembly.split)
    hardware = _hardware_of(world, options)

    def advice(budget: Callable[[int], int]) -> str | None:
        planner = _planner(assembly.model, options, hardware, samplings, request)
        needed = next(each for each in planner.estimates() if each.offload == options.offload).peak
        if needed <= budget(needed):
            return None
        smaller = replace(planner, hardware=replace(hardware, memory=budget(needed)))
        return f"the job needs about {format_amount(needed)} a rank; {smaller.advice()}"

    # The system kills a process that fills the host's memory, with no chance to explain. Planning takes seconds.
    is_large = world.device.type == "cpu" and world.is_main and assembly.weight_bytes > hardware.memory / 2
    if is_large and (warning := advice(lambda needed: hardware.memory)):
        log.warning("memory may run out, as a rank has %s: %s", format_amount(hardware.memory), warning)
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        # Whatever the estimate, this did not fit, so a remedy must need clearly less.
        remedy = advice(lambda needed: min(hardware.memory, round(0.8 * needed)))
        cause = describe(error).splitlines()[0][:200]
        raise DiffloomError(f"memory ran out on {world.device} ({cause}): {remedy}") from error
