"""Opening, checking and planning a model for generation. `generate`, `serve` and `diffloom.load` all start here."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from diffloom.assembly.kernel_choice import choose_kernels_for
from diffloom.assembly.model import Model
from diffloom.assembly.pipeline import Assembly
from diffloom.assembly.plan import for_device
from diffloom.assembly.schedulers import check_steps
from diffloom.assembly.validation import check_sampling
from diffloom.device.capabilities import TORCH_DTYPES, choose_dtype, dtype_name, quantized_matmuls
from diffloom.errors import InputError
from diffloom.generation.planner import Plans
from diffloom.generation.prompts import check_prompts, with_scales
from diffloom.generation.request import GenerationRequest
from diffloom.generation.sampling import BatchKey, samplings_of
from diffloom.generation.start import settle_split
from diffloom.options import LoadOptions, ModelChoice, Split
from diffloom.planning.hardware import common_dtype
from diffloom.spec import Sampling
from diffloom.split.mesh import Mesh
from diffloom.split.world import World, join, launched_ranks
from diffloom.weights.networks import LOADING


def assemble(
    choice: ModelChoice,
    options: LoadOptions,
    world: World,
    components: Mapping[str, object],
    request: GenerationRequest | None = None,
    *,
    is_server: bool = False,
) -> tuple[Assembly, dict[BatchKey, Sampling], Plans]:
    """Open a model, check all input, and plan its memory if that is needed. No weights are loaded yet.

    Return the assembly, the request's settings by batch key, and the planner. With a request, replicas generate
    different batches; without one, every rank makes every pipeline call. A server's request holds its defaults, which
    only tell the planner what to expect.
    """
    dtype = common_dtype(world, options.dtype)
    if dtype != dtype_name(choose_dtype(options.dtype, world.device)):
        options = replace(options, dtype=dtype)
    with world.ranks.sync_input_errors():
        # Half-precision files are half the download. ONNX stages are tied to the weights that they were exported from.
        variants = () if dtype == "fp32" or options.engine == "onnx" else tuple(dict.fromkeys((dtype, "fp16", "bf16")))
        model = Model.open(
            choice,
            components,
            variants=variants,
            adapters=options.adapters,
            preset=options.preset,
            raw_prompts=options.raw_prompts,
        )
        options = for_device(options, model, world.device.type, quantized_matmuls(world.device))
        options = replace(options, adapters=model.with_preset_scales(options.adapters))
        if request:
            model.require_complete()
            request = with_scales(model, request)
        samplings = samplings_of(model, request) if request and not is_server else {}
    passes = [call for sampling in samplings.values() for call in sampling.passes]
    choose_kernels_for(options, world, TORCH_DTYPES[dtype])  # The planner weighs only the formats that proved faster.
    plans = Plans(model, options, world, components, request, passes, is_server=is_server)
    planned = None
    if options.max_memory or (world.ranks.size > 1 and options.split is None):
        planned = plans.choose(options.split)
        options = replace(options, split=planned[0].split)
    split = options.split or Split()
    for sampling in passes:
        check_sampling(model, split, sampling)
    mesh = Mesh.of(world, options.ranks_of(split, world.ranks.size), separate_replicas=request is not None)
    assembly = Assembly(model, options, world, mesh, components)
    if assembly.graphs:
        for sampling in passes:
            if sampling.references:
                raise InputError.about("ONNX stages cannot take a reference image; use $engine eager or compile")
            assembly.graphs.require_shapes(assembly.graphs.blank_inputs((sampling.width, sampling.height)))
    if request:
        with world.ranks.sync_input_errors():
            check_prompts(model, options, request, assembly.ready)
            switched = [lora for prompt in request.prompts for lora in prompt.adapters]
            assembly.check_switchable(dict.fromkeys([*switched, *request.hires_loras]))
    schedules = ((key.scheduler, key.shift, key.preset, sampling.steps) for key, sampling in samplings.items())
    for name, shift, preset, steps in dict.fromkeys(schedules):
        check_steps(model, assembly.scheduler(name, shift, preset), steps)
    if planned or plans.are_needed_for(assembly):
        assembly.follow(*planned or plans.choose(split))
    return assembly, samplings, plans


def load_pipeline(choice: ModelChoice, options: LoadOptions, components: Mapping[str, object], task: str | None) -> Any:
    """Load a pipeline for `diffloom.load`, on the ranks that the program's own launcher has started."""
    options = settle_split(choice, options)
    ranks = launched_ranks()
    split = options.ranks_of(options.split or Split(), ranks)
    if split.ranks not in (1, ranks):
        raise InputError(
            f"the split {split} needs {split.ranks} processes, but this job has {ranks or 1}; "
            f"start the program with `torchrun --nproc-per-node {split.ranks}`"
        )
    alone = split.ranks == 1 and not (options.max_memory and options.split is None)
    world = join(options.torch_device, options.timeout, alone=alone, index_is_own=True)
    with LOADING:
        return assemble(choice, options, world, components)[0].build_for_program(task)
