"""Starting the ranks for `train`. The launcher imports no model code."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from diffloom.errors import InputError
from diffloom.io.hub import local_model, local_path
from diffloom.launch.supervisor import run_on_ranks
from diffloom.options import MAX_RANKS, ModelChoice
from diffloom.training.settings import Settings


def start(
    model: ModelChoice,
    data: str,
    output: str,
    settings: Settings,
    devices: int | None,
    on_step: Callable[[dict[str, Any]], object] | None = None,
) -> dict[str, Any]:
    if devices is not None and not 1 <= devices <= MAX_RANKS:
        raise InputError(f"devices is {devices}; give a number from 1 to {MAX_RANKS}")
    # A mistyped path should not have to wait for the ranks to start.
    local_model(model.name)
    for path in filter(None, map(local_path, filter(None, (data, settings.prior.data)))):
        if path.resolve() == Path(output).resolve():
            raise InputError(f"{output} is the dataset's own folder; give the run another folder")
    arguments = {"model": model, "data": data, "output": output, "settings": settings}
    return run_on_ranks(
        "diffloom.training.job:train",
        arguments,
        devices,
        settings.device,
        saves=True,
        callbacks={"on_step": on_step} if on_step else {},
    )
