"""Settling the number of ranks for `generate`, and starting them. The launcher imports no model code."""

from pathlib import Path
from typing import Any

from diffloom.core.hub import local_model
from diffloom.core.options import LoadOptions
from diffloom.launch.supervisor import run_on_ranks
from diffloom.split.world import launched_ranks
from diffloom.weights.shards import Shards, chosen_split


def start(
    model: dict[str, Any], options: dict[str, Any], request: dict[str, Any], output: str, devices: int | None
) -> dict[str, Any]:
    folder: Path | None = local_model(model["name"])
    shards, loading = Shards.open(folder) if folder else None, LoadOptions.parse(**options)
    ranks = devices or launched_ranks()
    if loading.split or shards:
        split = chosen_split(shards, loading)
        options = options | {"split": str(split)}
        needed = loading.ranks_of(split, ranks).ranks
        if ranks != needed:
            split.require_ranks(ranks, f"{folder} was sharded for {shards.split}, and " if shards else "")
        ranks = needed
    arguments = {"model": model, "options": options, "request": request, "output": output}
    return run_on_ranks("diffloom.generation.job:generate", arguments, ranks or 1, loading.torch_device)
