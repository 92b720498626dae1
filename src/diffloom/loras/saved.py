"""Finding the LoRAs that a training run has saved, and giving LoRAs display names."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from diffloom.errors import InputError, some_of

ADAPTER_NAME = "pytorch_lora_weights.safetensors"
COMFYUI_NAME = "comfyui_lora_weights.safetensors"
KEPT_FOLDER = "adapters"
_SAVED = re.compile(rf"(.*/|)(?:{KEPT_FOLDER}/step-(\d+)\.safetensors|checkpoints/step-(\d+)/{ADAPTER_NAME})")


def is_run(path: Path) -> bool:
    """Return whether a path is the output folder of a training run."""
    return (path / "run.json").is_file()


def read_metrics(run: Path) -> Iterator[dict[str, Any]]:
    """Yield each complete line of a run's `metrics.jsonl`, or nothing if there is no such file."""
    with suppress(FileNotFoundError), (run / "metrics.jsonl").open("rb") as lines:
        for line in lines:
            with suppress(ValueError):  # A kill can cut the last line short.
                yield json.loads(line)


def kept_path(run: Path, step: int) -> Path:
    """Return the path of a training step's LoRA file in the run's `adapters` folder."""
    return run / KEPT_FOLDER / f"step-{step:06}.safetensors"


def run_and_step(path: Path) -> tuple[Path, int] | None:
    """Return the run folder and the step of a LoRA file that a run saved, or None for any other path."""
    match = _SAVED.fullmatch(path.as_posix())
    return (Path(match[1]), int(match[2] or match[3])) if match else None


def saved_adapters(run: Path) -> dict[int, Path]:
    """Return the LoRA files in a run's `adapters` folder and in its checkpoints, by step and in order."""
    paths = *run.glob(f"checkpoints/step-*/{ADAPTER_NAME}"), *run.glob(f"{KEPT_FOLDER}/step-*.safetensors")
    return dict(sorted({place[1]: path for path in paths if (place := run_and_step(path))}.items()))


def validation_losses(run: Path) -> dict[int, float]:
    """Return a run's validation loss at each step that has one."""
    return {row["step"]: row["validation_loss"] for row in read_metrics(run) if "validation_loss" in row}


def best_step(run: Path) -> int | None:
    """Return the step with the lowest validation loss among those whose LoRA is saved, or None."""
    losses = validation_losses(run)
    return min(sorted(losses.keys() & saved_adapters(run).keys()), key=losses.__getitem__, default=None)


def adapter_at(run: Path, step: str) -> Path:
    """Return the LoRA file that a run saved at a step, which is a number or `best`."""
    saved = saved_adapters(run)
    if not saved:
        raise InputError(f"{run} has no saved LoRAs; give the folder of a run with method=lora, dora or lokr")
    if step == "best":
        if (best := best_step(run)) is None:
            raise InputError(
                f"{run} has no validation loss to choose by; name a step, or train with validation.count=2"
            )
        return saved[best]
    if not (step.isdecimal() and len(step) < 20 and int(step) in saved):
        raise InputError(f"{run} has no LoRA of step {step}; it has {some_of(list(saved), 20)}, so name one of those")
    return saved[int(step)]


def adapter_name(place: str) -> str:
    """Return a short name for a LoRA, to show and to record. It leaves out the folders, which are private."""
    path = Path(place)
    if saved := run_and_step(path):
        return f"{saved[0].resolve().name}-{saved[1]}"
    if path.name in (ADAPTER_NAME, COMFYUI_NAME, "adapter_model.safetensors"):
        path = path.parent
    return (path.resolve().name if path.name in ("", "..") else path.name).removesuffix(".safetensors")
