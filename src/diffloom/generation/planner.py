"""Asking the memory planner about a generation request: for `plan`, before `generate`, and after memory has run out."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from diffloom.assembly.arguments import runs_both_branches
from diffloom.assembly.model import Model
from diffloom.assembly.pipeline import Assembly
from diffloom.assembly.plan import Plan, for_device
from diffloom.device.memory import is_out_of_memory, limit_cache
from diffloom.errors import DiffloomError, Message, as_flag, describe
from diffloom.generation.request import GenerationRequest
from diffloom.generation.sampling import completed, samplings_of
from diffloom.generation.start import settle_split
from diffloom.io.amounts import format_amount
from diffloom.io.logs import log, quiet_libraries
from diffloom.options import InputFiles, LoadOptions, ModelChoice, Split, parse_size
from diffloom.planning.capacity import Capacity
from diffloom.planning.derived_profile import profile_of
from diffloom.planning.generation import GenerationWorkload
from diffloom.planning.generation_costs import GenerationSize
from diffloom.planning.hardware import Hardware, whole_mib
from diffloom.planning.planner import Estimate, advice, choose, fitting, require_fitting
from diffloom.planning.profile import ModelProfile
from diffloom.spec import FewStepSettings, Sampling
from diffloom.split.world import World
from diffloom.weights.adapters import adapter_file

_JSON_KEYS = {"images": "pictures", "encodes_images": "encodes_pictures"}
"""The keys in `plan --json` that differ from the fields of `GenerationSize`."""


def usual_sampling(model: Model, request: GenerationRequest, preset: FewStepSettings | None = None) -> Sampling:
    """Return a request's size, steps and other settings for estimating memory, before its input images are read.

    It assumes the model's default task, such as text-to-image or editing.
    """
    size = model.image_size(parse_size(request.size) if request.size else None)
    task = model.own_task
    references = (model.family.pipelines.reference_size(model.source, size),) if task == "edit" else ()
    sampling = Sampling(*size, request.steps, request.guidance, task=task, references=references, preset=preset)
    return completed(model, request, sampling, has_last_frame=None)


def _workload(
    profile: ModelProfile,
    options: LoadOptions,
    hardware: Hardware,
    samplings: Sequence[Sampling],
    request: GenerationRequest | None,
    *,
    is_server: bool = False,
) -> GenerationWorkload:
    """Describe a generation job for the memory planner. Without a request, the job is one image of the native size."""
    model = profile.model
    family = model.family
    has_request = request is not None
    request = request or GenerationRequest()
    samplings = samplings or [usual_sampling(model, request)]
    largest = max(samplings, key=lambda sampling: sampling.width * sampling.height + sampling.further_pixels)
    branches = 2 if runs_both_branches(model, largest) else 1
    encodes_negative = (
        family.denoiser.interface.branches == "calls"
        or family.pipelines.negative_text(model.source.index, largest.negative) is not None
    )
    encodes_controls = family.controlnet.encodes_picture and model.control_images > 0
    job = GenerationSize(
        width=largest.width,
        height=largest.height,
        steps=largest.steps,
        branches=branches,
        images=len(request.prompts) * request.count,
        batch_size=1 if largest.task in family.pipelines.unbatched_tasks else request.batch_size,
        encodings=branches if encodes_negative else 1,
        references=largest.references,
        encodes_images=any(sampling.task != "text" for sampling in samplings) or encodes_controls,
        is_server=is_server,
        is_single_job=has_request and not is_server,
        switches_adapters=is_server or any(prompt.adapters for prompt in request.prompts),
        frames=largest.frames,
        further_passes=family.pipelines.further_passes(model.source, largest),
        lora_bytes=sum(adapter_file(lora.path).stat().st_size for lora in largest.loras),
    )
    return GenerationWorkload(profile, options, job, hardware, samplings, may_compile=has_request)


def plan(
    choice: ModelChoice, options: LoadOptions, request: GenerationRequest, devices: int | None, **figures: Any
) -> dict[str, Any]:
    """Return the ways to split and offload the model that fit in memory, best first, as `plan --json` prints them.

    `figures` describe hardware other than this machine's.
    """
    quiet_libraries()
    options = settle_split(choice, options)
    model = Model.open(
        choice, weights=False, adapters=options.adapters, preset=options.preset, raw_prompts=options.raw_prompts
    )
    model.require_complete()
    if split := options.split:
        split.require_ranks(devices)
    ranks = split.ranks if split else devices or 1
    hardware = Hardware.describe(options.device, options.dtype, ranks, options.max_memory, **figures)
    samplings = samplings_of(model, request).values() if request.hires or request.inputs != InputFiles() else ()
    passes = [call for sampling in samplings for call in sampling.passes]
    options = for_device(options, model, hardware.kind, hardware.products + hardware.slower_products)
    workload = _workload(profile_of(model), options, hardware, passes, request)
    estimates = require_fitting(workload)
    plans = [_as_data(workload, estimate) for estimate in estimates]
    return {
        **plans[0],
        "plans": plans,
        "lossy": workload.lossy_gain(estimates[0]),
        "model": model.family.title,
        "job": {_JSON_KEYS.get(name, name): value for name, value in vars(workload.job).items()},
        "hardware": vars(hardware),
    }


def _as_data(workload: GenerationWorkload, estimate: Estimate[LoadOptions]) -> dict[str, Any]:
    return {
        "split": (estimate.choice.split or Split()).degrees,
        "offload": estimate.offloads,
        "peak_bytes": estimate.peaks,
        "host_bytes": estimate.host_bytes,
        **{name: getattr(estimate, name) for name in ("traffic_bytes", "streamed_bytes", "moved_bytes", "seconds")},
        "options": Message("{options}", options=workload.words_for(estimate)).spelled(as_flag),
    }


class Plans:
    """Chooses how a running job splits and offloads its model. The first rank plans, for the smallest device."""

    def __init__(
        self,
        model: Model,
        options: LoadOptions,
        world: World,
        components: Mapping[str, object],
        request: GenerationRequest | None,
        samplings: Sequence[Sampling],
        *,
        is_server: bool,
    ) -> None:
        self._model = model
        self._options = options
        self._world = world
        self._components = components
        self._request = request
        self._samplings = samplings
        self._is_server = is_server
        self.hardware = Hardware.of_ranks(world, options.dtype, options.max_memory)
        limit_cache(world.device, options.max_memory)

    @property
    def request(self) -> GenerationRequest:
        """The job's request, in which each few-step LoRA without a scale has its recommended one."""
        assert self._request
        return self._request

    @functools.cached_property
    def _profile(self) -> ModelProfile:
        return profile_of(self._model, self._components)

    def _workload(self, split: Split | None) -> GenerationWorkload:
        options = replace(self._options, split=split)
        return _workload(
            self._profile, options, self.hardware, self._samplings, self._request, is_server=self._is_server
        )

    def are_needed_for(self, assembly: Assembly) -> bool:
        """Return whether the planner must run. It takes seconds, which a CPU with ample memory can save."""
        if self._options.engine == "onnx" or self._components.keys() & self._model.denoisers:
            return False
        autoencoder_folder = self._model.source.folder_of(self._model.family.autoencoder.name)
        if self._model.family.autoencoders and not (autoencoder_folder / "config.json").is_file():
            return False  # The program brings its own, or needs none.
        is_large = any(self._world.ranks.all_gather_object(assembly.weight_bytes > self.hardware.memory / 2))
        return self.hardware.kind != "cpu" or is_large

    def choose(self, split: Split | None) -> tuple[LoadOptions, Plan]:
        """Run the memory planner. Return the options with its choices filled in, and this rank's offloading plan.

        It chooses the split, the engine, the quantization and the offloading.
        """
        world = self._world
        chosen = None
        with world.ranks.sync_input_errors():
            if world.is_main:
                chosen = self._choose(self._workload(split))
        best: Estimate[LoadOptions] = world.ranks.broadcast_object(chosen)
        added = {name: getattr(best.choice, name) for name in ("split", "engine", "quantize")}
        return replace(self._options, **added, offload=best.offloads), best.plans[world.ranks.index]

    def _choose(self, workload: GenerationWorkload) -> Estimate[LoadOptions]:
        # Without a budget from the user, an estimate is no reason to refuse.
        best = choose(workload, may_exceed=not workload.options.max_memory)
        if best.offloads:
            step = format_amount(best.streamed_bytes) if best.streamed_bytes else "none"
            log.info(
                "the text encoders leave the device after encoding, and %s of the denoiser is fetched at each step",
                step,
            )
        for name in self._model.upsamplers:
            plan = best.plans[0].components[name]
            if plan.offloaded - plan.kept_between_steps:
                log.warning(
                    "the prompt upsampler does not fit on the device, and may take minutes for each prompt; "
                    "to do without it, write detailed prompts and add --raw-prompts"
                )
        if gain := workload.lossy_gain(best):
            log.info("%s", gain)
        return best

    def capacity(self, split: Split) -> Capacity:
        """Return the memory estimate that tells a server how many images it can batch in one denoising step."""
        return Capacity.of(self._workload(split))

    @contextmanager
    def advising_on_memory(self, assembly: Assembly) -> Iterator[None]:
        """Turn an out-of-memory error within this context into one that says which options would fit."""
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            workload = self._workload(assembly.split)
            needed = workload.candidates()[0].peak
            # Whatever the estimate, this did not fit, so a remedy must need clearly less.
            less = replace(self.hardware, memory=whole_mib(0.8 * min(self.hardware.memory, needed)))
            smaller = replace(workload, hardware=less)
            found = fitting(smaller)
            raise DiffloomError.about(
                "memory ran out on {device} ({cause}); the job needs about {needed} on each device; {remedy}",
                device=self._world.device,
                cause=describe(error).splitlines()[0][:200],
                needed=format_amount(needed),
                remedy=Message("try {options}", options=smaller.words_for(found[0])) if found else advice(smaller),
            ) from error
