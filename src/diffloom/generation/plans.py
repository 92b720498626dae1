"""Asking the planner about a request: for `plan`, before `generate`, and after memory has run out."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from diffloom.assembly.model import Model
from diffloom.assembly.pipeline import Assembly
from diffloom.assembly.validation import for_device
from diffloom.device.memory import is_out_of_memory, limit_cache
from diffloom.errors import DiffloomError, describe
from diffloom.families.base import Sampling
from diffloom.generation.request import Request
from diffloom.generation.sampling import samplings_of
from diffloom.generation.start import settle_split
from diffloom.io.amounts import format_amount
from diffloom.io.logs import log, quiet_libraries
from diffloom.optimize.offload import Schedule
from diffloom.options import InputFiles, LoadOptions, ModelChoice, Prompt, Split, parse_size
from diffloom.planning.capacity import Capacity
from diffloom.planning.estimates import Estimate, Job
from diffloom.planning.hardware import Hardware, whole_mib
from diffloom.planning.planner import Planner
from diffloom.planning.profile import ModelProfile
from diffloom.split.world import World


def usual_sampling(model: Model, request: Request) -> Sampling:
    """For the model's own task, whose input pictures are not known."""
    size = model.picture_size(parse_size(request.size) if request.size else None)
    sampling = Sampling(*size, request.steps, request.guidance, request.true_cfg, task=model.own_task)
    references = (model.family.reference_size(model.source, size),) if sampling.task == "edit" else ()
    return model.family.complete(model.source, replace(sampling, references=references))


def _planner(
    profile: ModelProfile,
    options: LoadOptions,
    hardware: Hardware,
    samplings: Sequence[Sampling],
    request: Request | None,
    *,
    is_server: bool = False,
) -> Planner:
    """Without a request, for one picture of the native size."""
    model, is_known, request = profile.model, request is not None, request or Request([Prompt("")])
    samplings = samplings or [usual_sampling(model, request)]
    largest = max(samplings, key=lambda each: each.width * each.height + sum(map(math.prod, each.references)))
    branches, pictures = (
        1 + model.family.runs_both_branches(model.source, largest),
        len(request.prompts) * request.count,
    )
    family = model.family
    has_negative = (
        family.interface.branches == "calls"
        or family.embeds_for_negative(model.source.index, largest.negative) is not None
    )
    job = Job(
        largest.width,
        largest.height,
        largest.steps,
        branches,
        pictures,
        request.batch_size if family.takes_batches(largest.task) else 1,
        branches if has_negative else 1,
        largest.references,
        any(each.task != "text" for each in samplings)
        or (family.encodes_control and family.control_pictures(model.source) > 0),
        is_server,
        is_known and not is_server,
        is_server or any(each.adapters for each in request.prompts),
    )
    return Planner(profile, options, job, hardware, samplings, may_compile=is_known)


def plan(
    choice: ModelChoice, options: LoadOptions, request: Request, devices: int | None, **figures: Any
) -> dict[str, Any]:
    quiet_libraries()
    options, model = settle_split(choice, options), Model.open(choice, weights=False, adapters=options.adapters)
    model.require_complete()
    if split := options.split:
        split.require_ranks(devices)
    ranks = split.ranks if split else devices or 1
    hardware = Hardware.describe(options.device, options.dtype, ranks, options.max_memory, **figures)
    samplings = list(samplings_of(model, request).values()) if request.inputs != InputFiles() else []
    options = for_device(options, hardware.kind, hardware.products)
    planner = _planner(ModelProfile(model), options, hardware, samplings, request)
    fitting = planner.fitting()
    plans = [_as_data(planner, each) for each in fitting]
    return {
        **plans[0],
        "plans": plans,
        "lossy": planner.lossy_gain(fitting[0]),
        "model": model.family.title,
        "job": vars(planner.job),
        "hardware": vars(hardware),
    }


def _as_data(planner: Planner, estimate: Estimate) -> dict[str, Any]:
    return {
        "split": (estimate.options.split or Split()).degrees,
        "offload": estimate.offloads,
        "peak_bytes": [each.peak for each in estimate.placements],
        "host_bytes": sum(each.host for each in estimate.placements),
        **{name: getattr(estimate, name) for name in ("traffic_bytes", "streamed_bytes", "moved_bytes", "seconds")},
        "options": planner.options_of(estimate),
    }


class Plans:
    """The planner for the ranks of a job. The first rank plans, for the one that has least memory."""

    def __init__(
        self,
        model: Model,
        options: LoadOptions,
        world: World,
        given: Mapping[str, Any],
        request: Request | None,
        samplings: Sequence[Sampling],
        *,
        is_server: bool,
    ) -> None:
        self._model, self._options, self._world, self._given = model, options, world, given
        self._samplings, self._is_server, self._request = samplings, is_server, request
        self.hardware = Hardware.of_ranks(world, options.dtype, options.max_memory)
        limit_cache(world.device, options.max_memory)

    @property
    def request(self) -> Request:
        """The job's request, with the settings that its adapters need."""
        assert self._request
        return self._request

    @functools.cached_property
    def _profile(self) -> ModelProfile:
        return ModelProfile(self._model, self._given)

    def _planner(self, options: LoadOptions) -> Planner:
        return _planner(
            self._profile, options, self.hardware, self._samplings, self._request, is_server=self._is_server
        )

    def are_needed_for(self, assembly: Assembly) -> bool:
        """Planning takes seconds, which a CPU with ample memory can save."""
        options, source = self._options, self._model.source
        if options.engine == "onnx" or self._model.family.denoiser in self._given:
            return False
        if not (source.folder_of("vae") / "config.json").is_file():  # The program brings its own, or needs none.
            return False
        is_large = any(self._world.ranks.all_gather_object(assembly.weight_bytes > self.hardware.memory / 2))
        return self.hardware.kind != "cpu" or is_large

    def choose(self, split: Split | None) -> tuple[LoadOptions, Schedule]:
        """The options as the planner completes them, and this rank's schedule."""
        world, chosen = self._world, None
        with world.ranks.sync_input_errors():
            if world.is_main:
                chosen = self._choose(self._planner(replace(self._options, split=split)))
        best: Estimate = world.ranks.broadcast_object(chosen)
        added = {name: getattr(best.options, name) for name in ("split", "engine", "quantize")}
        return replace(self._options, **added, offload=best.offloads), best.placements[world.ranks.index].schedule

    def _choose(self, planner: Planner) -> Estimate:
        estimates, memory = planner.estimates(), format_amount(self.hardware.memory)
        if planner.options.max_memory or any(map(planner.fits, estimates)):
            best = planner.fitting()[0]
        else:  # Without a budget from the user, an estimate is no reason to refuse.
            best = min(estimates, key=lambda each: each.peak)
            log.warning("memory may run out, as a rank has %s; %s", memory, planner.advice())
        log.info(
            "the planner chose %s, which needs about %s of a rank's %s",
            planner.options_of(best),
            format_amount(best.peak),
            memory,
        )
        if best.offloads:
            step = format_amount(best.streamed_bytes) if best.streamed_bytes else "none"
            log.info("the text encoders leave after encoding, and %s of the denoiser is fetched at each step", step)
        if gain := planner.lossy_gain(best):
            log.info("%s", gain)
        return best

    def capacity(self, split: Split) -> Capacity:
        return Capacity.of(self._planner(replace(self._options, split=split)))

    @contextmanager
    def advising_on_memory(self, assembly: Assembly) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            planner = self._planner(replace(self._options, split=assembly.split))
            needed = planner.estimates()[0].peak
            # Whatever the estimate, this did not fit, so a remedy must need clearly less.
            smaller = replace(
                planner, hardware=replace(self.hardware, memory=whole_mib(0.8 * min(self.hardware.memory, needed)))
            )
            best = next(filter(smaller.fits, smaller.estimates()), None)
            remedy = f"try {smaller.options_of(best)}" if best else smaller.advice()
            raise DiffloomError(
                f"memory ran out on {self._world.device} ({describe(error).splitlines()[0][:200]}): "
                f"the job needs about {format_amount(needed)} a rank; {remedy}"
            ) from error
