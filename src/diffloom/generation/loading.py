"""The pipeline that a program asks for, on the ranks that its launcher started."""

from collections.abc import Mapping
from typing import Any

from diffloom.assembly.model import Model
from diffloom.assembly.pipeline import Assembly
from diffloom.assembly.savings import resolve_fast
from diffloom.core.errors import InputError
from diffloom.core.options import LoadOptions, ModelChoice
from diffloom.generation.plans import follow_plan
from diffloom.split.mesh import Mesh
from diffloom.split.world import join, launched_ranks
from diffloom.weights.shards import chosen_split


def load_pipeline(choice: ModelChoice, options: LoadOptions, components: Mapping[str, Any]) -> Any:
    model, ranks = Model.open(choice, without=components), launched_ranks()
    split = options.ranks_of(chosen_split(model.source.shards, options), ranks)
    if split.ranks not in (1, ranks):
        raise InputError(
            f"the split {split} needs {split.ranks} ranks, but this job has {ranks or 1}; "
            f"start the program with `torchrun --nproc-per-node {split.ranks}`"
        )
    is_left_to_planner = options.max_memory and not (options.split or model.source.shards)
    alone = split.ranks == 1 and not is_left_to_planner
    world = join(options.torch_device, options.timeout, alone=alone, index_is_own=True)
    if options.max_memory:
        options = follow_plan(model, resolve_fast(options, world.device), world)
        split = chosen_split(model.source.shards, options)
    return Assembly(model, options, world, Mesh.of(world, split), components).build()
