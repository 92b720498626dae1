"""Choosing the split and the number of ranks for generation, and starting them. This imports no model code."""

from dataclasses import replace
from typing import Any

from diffloom.assembly.validation import check_options
from diffloom.io.hub import local_model
from diffloom.launch.supervisor import run_on_ranks
from diffloom.options import LoadOptions, ModelChoice
from diffloom.split.world import launched_ranks
from diffloom.weights.shards import Shards, chosen_split


def settle_split(choice: ModelChoice, options: LoadOptions) -> LoadOptions:
    """Return the options with the split for which the model was sharded, if it was, and refuse conflicting options."""
    folder = local_model(choice.name)
    if shards := folder and Shards.open(folder):
        options = replace(options, split=chosen_split(shards, options))
    check_options(options)
    return options


def start(
    job: str,
    choice: ModelChoice,
    options: LoadOptions,
    devices: int | None,
    *,
    finishes_first: bool = False,
    **arguments: object,
) -> dict[str, Any]:
    """Run `job`, a function named as `module:name`, on as many ranks as the split needs.

    With `finishes_first`, a signal lets the ranks finish their work before they are ended.
    """
    asked = options.split
    options = settle_split(choice, options)
    ranks = devices or launched_ranks()
    if split := options.split:
        needed = options.ranks_of(split, ranks).ranks
        if ranks != needed:
            split.require_ranks(ranks, "" if split == asked else f"{choice.name} was sharded for {split}, and ")
        ranks = needed
    arguments |= {"choice": choice, "options": options}
    return run_on_ranks(job, arguments, ranks or 1, options.torch_device, saves=finishes_first)
