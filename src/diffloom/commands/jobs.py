"""The description of a job, and the one function that runs it for the command line and the Python API."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

from pydantic import Field

from diffloom.commands import explaining_imports
from diffloom.commands.caption import CaptionJob, run_captioning
from diffloom.commands.generate import GenerateJob, generate
from diffloom.errors import require_choice
from diffloom.io.versions import StoredFormat
from diffloom.training.request import DistillJob, TrainJob, run_training

JobSpec = Annotated[TrainJob | DistillJob | GenerateJob | CaptionJob, Field(discriminator="kind")]
"""What a user asked for, in plain values. `model_dump(mode="json")` stores it, and `read_job` reads it back."""
_KINDS: dict[str, Any] = {"train": TrainJob, "distill": DistillJob, "generate": GenerateJob, "caption": CaptionJob}
_FORMAT = StoredFormat()


def read_job(stored: Mapping[str, Any]) -> JobSpec:
    """Validate a job's description that was stored as JSON."""
    content = _FORMAT.migrate(dict(stored), "the job")
    require_choice("kind of job", content.get("kind", ""), _KINDS)
    return _KINDS[content["kind"]].parse(content)


@explaining_imports()
def run_job(job: JobSpec, on_step: Callable[[dict[str, Any]], object] | None = None) -> dict[str, Any]:
    """Run a job, and return what its command prints with `--json`. `on_step` gets each training step's metrics."""
    if isinstance(job, GenerateJob):
        return generate(job)
    if isinstance(job, CaptionJob):
        return run_captioning(job)
    return run_training(job, on_step)
