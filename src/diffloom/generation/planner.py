"""Asking the planner about a request: for `plan`, before `generate`, and after memory has run out."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from diffloom.assembly.arguments import runs_both_branches, with_defaults
from diffloom.assembly.model import Model
from diffloom.assembly.pipeline import Assembly
from diffloom.assembly.plan import Plan, for_device
from diffloom.device.memory import is_out_of_memory, limit_cache
from diffloom.errors import DiffloomError, describe
from diffloom.generation.request import Request
from diffloom.generation.sampling import samplings_of, with_video
from diffloom.generation.start import settle_split
from diffloom.io.amounts import format_amount
from diffloom.io.logs import log, quiet_libraries
from diffloom.options import InputFiles, LoadOptions, ModelChoice, Prompt, Split, parse_size
from diffloom.planning.capacity import Capacity
from diffloom.planning.generation import GenerationWorkload
from diffloom.planning.generation_costs import GenerationSize
from diffloom.planning.hardware import Hardware, whole_mib
from diffloom.planning.planner import Estimate, advice, choose, fitting, require_fitting
from diffloom.planning.profile import ModelProfile
from diffloom.spec import FewStepSettings, Sampling
from diffloom.split.world import World


def usual_sampling(model: Model, request: Request, preset: FewStepSettings | None = None) -> Sampling:
    """Return the settings for the model's own task, whose input images are not known."""
    size = model.image_size(parse_size(request.size) if request.size else None)
    sampling = Sampling(*size, request.steps, request.guidance, request.true_cfg, task=model.own_task, preset=preset)
    sampling = with_video(model, request, sampling)
    references = (model.family.pipelines.reference_size(model.source, size),) if sampling.task == "edit" else ()
    return with_defaults(model, replace(sampling, references=references))


def _workload(
    profile: ModelProfile,
    options: LoadOptions,
    hardware: Hardware,
    samplings: Sequence[Sampling],
    request: Request | None,
    *,
    is_server: bool = False,
) -> GenerationWorkload:
    """Describe the job to the planner. Without a request, it is one image of the native size."""
    model, is_known, request = profile.model, request is not None, request or Request([Prompt("")])
    samplings = samplings or [usual_sampling(model, request)]
    largest = max(samplings, key=lambda each: each.width * each.height + each.further_pixels)
    branches, images = (
        1 + runs_both_branches(model, largest),
        len(request.prompts) * request.count,
    )
    family = model.family
    has_negative = (
        family.denoiser.interface.branches == "calls"
        or family.pipelines.negative_text(model.source.index, largest.negative) is not None
    )
    job = GenerationSize(
        largest.width,
        largest.height,
        largest.steps,
        branches,
        images,
        1 if largest.task in family.pipelines.unbatched_tasks else request.batch_size,
        branches if has_negative else 1,
        largest.references,
        any(each.task != "text" for each in samplings)
        or (family.controlnet.encodes_picture and model.control_images > 0),
        is_server,
        is_known and not is_server,
        is_server or any(each.adapters for each in request.prompts),
        largest.frames,
    )
    return GenerationWorkload(profile, options, job, hardware, samplings, may_compile=is_known)


def plan(
    choice: ModelChoice, options: LoadOptions, request: Request, devices: int | None, **figures: Any
) -> dict[str, Any]:
    quiet_libraries()
    options, model = (
        settle_split(choice, options),
        Model.open(choice, weights=False, adapters=options.adapters, preset=options.preset),
    )
    model.require_complete()
    if split := options.split:
        split.require_ranks(devices)
    ranks = split.ranks if split else devices or 1
    hardware = Hardware.describe(options.device, options.dtype, ranks, options.max_memory, **figures)
    kinds = samplings_of(model, request).values() if request.hires or request.inputs != InputFiles() else ()
    samplings = [each for sampling in kinds for each in sampling.passes]
    options = for_device(options, hardware.kind, hardware.products + hardware.slower_products)
    drawing = _workload(ModelProfile(model), options, hardware, samplings, request)
    estimates = require_fitting(drawing)
    plans = [_as_data(drawing, each) for each in estimates]
    return {
        **plans[0],
        "plans": plans,
        "lossy": drawing.lossy_gain(estimates[0]),
        "model": model.family.title,
        "job": {"pictures" if name == "images" else name: value for name, value in vars(drawing.job).items()},
        "hardware": vars(hardware),
    }


def _as_data(drawing: GenerationWorkload, estimate: Estimate[LoadOptions]) -> dict[str, Any]:
    return {
        "split": (estimate.choice.split or Split()).degrees,
        "offload": estimate.offloads,
        "peak_bytes": estimate.peaks,
        "host_bytes": estimate.host_bytes,
        **{name: getattr(estimate, name) for name in ("traffic_bytes", "streamed_bytes", "moved_bytes", "seconds")},
        "options": drawing.words_for(estimate),
    }


class Plans:
    """The planner for the ranks of a job. The first rank plans, for the one that has least memory."""

    def __init__(
        self,
        model: Model,
        options: LoadOptions,
        world: World,
        given: Mapping[str, object],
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
        """The job's request, with its LoRAs' scales settled."""
        assert self._request
        return self._request

    @functools.cached_property
    def _profile(self) -> ModelProfile:
        return ModelProfile(self._model, self._given)

    def _workload(self, options: LoadOptions) -> GenerationWorkload:
        return _workload(
            self._profile, options, self.hardware, self._samplings, self._request, is_server=self._is_server
        )

    def are_needed_for(self, assembly: Assembly) -> bool:
        """Planning takes seconds, which a CPU with ample memory can save."""
        options, source = self._options, self._model.source
        if options.engine == "onnx" or self._given.keys() & self._model.denoisers:
            return False
        if not (
            source.folder_of(self._model.family.autoencoder.name) / "config.json"
        ).is_file():  # The program brings its own, or needs none.
            return False
        is_large = any(self._world.ranks.all_gather_object(assembly.weight_bytes > self.hardware.memory / 2))
        return self.hardware.kind != "cpu" or is_large

    def choose(self, split: Split | None) -> tuple[LoadOptions, Plan]:
        """Return the options as the planner completes them, and this rank's plan."""
        world, chosen = self._world, None
        with world.ranks.sync_input_errors():
            if world.is_main:
                chosen = self._choose(self._workload(replace(self._options, split=split)))
        best: Estimate[LoadOptions] = world.ranks.broadcast_object(chosen)
        added = {name: getattr(best.choice, name) for name in ("split", "engine", "quantize")}
        return replace(self._options, **added, offload=best.offloads), best.plans[world.ranks.index]

    def _choose(self, drawing: GenerationWorkload) -> Estimate[LoadOptions]:
        # Without a budget from the user, an estimate is no reason to refuse.
        best = choose(drawing, may_exceed=not drawing.options.max_memory)
        if best.offloads:
            step = format_amount(best.streamed_bytes) if best.streamed_bytes else "none"
            log.info(
                "the text encoders leave the device after encoding, and %s of the denoiser is fetched at each step",
                step,
            )
        if gain := drawing.lossy_gain(best):
            log.info("%s", gain)
        return best

    def capacity(self, split: Split) -> Capacity:
        return Capacity.of(self._workload(replace(self._options, split=split)))

    @contextmanager
    def advising_on_memory(self, assembly: Assembly) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            drawing = self._workload(replace(self._options, split=assembly.split))
            needed = drawing.candidates()[0].peak
            # Whatever the estimate, this did not fit, so a remedy must need clearly less.
            less = replace(self.hardware, memory=whole_mib(0.8 * min(self.hardware.memory, needed)))
            found = fitting(smaller := replace(drawing, hardware=less))
            remedy = f"try {smaller.words_for(found[0])}" if found else advice(smaller)
            raise DiffloomError(
                f"memory ran out on {self._world.device} ({describe(error).splitlines()[0][:200]}); "
                f"the job needs about {format_amount(needed)} on each device; {remedy}"
            ) from error
