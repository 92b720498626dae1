"""Finding the adapters that a run has saved, and naming adapters for people."""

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
    return (path / "run.json").is_file()


def read_metrics(run: Path) -> Iterator[dict[str, Any]]:
    with suppress(FileNotFoundError), (run / "metrics.jsonl").open("rb") as lines:
        for line in lines:
            with suppress(ValueError):  # A kill can cut the last line short.
                yield json.loads(line)


def kept_path(run: Path, step: int) -> Path:
    return run / KEPT_FOLDER / f"step-{step:06}.safetensors"


def run_and_step(path: Path) -> tuple[Path, int] | None:
    match = _SAVED.fullmatch(path.as_posix())
    return (Path(match[1]), int(match[2] or match[3])) if match else None


def saved_adapters(run: Path) -> dict[int, Path]:
    """Return a run's adapters by step, in order. A run of the first release has them only in its checkpoints."""
    paths = *run.glob(f"checkpoints/step-*/{ADAPTER_NAME}"), *run.glob(f"{KEPT_FOLDER}/step-*.safetensors")
    return dict(sorted({place[1]: path for path in paths if (place := run_and_step(path))}.items()))


def validation_losses(run: Path) -> dict[int, float]:
    return {row["step"]: row["validation_loss"] for row in read_metrics(run) if "validation_loss" in row}


def best_step(run: Path) -> int | None:
    """Return the best step among those whose adapter is still there."""
    losses = validation_losses(run)
    return min(sorted(losses.keys() & saved_adapters(run).keys()), key=losses.__getitem__, default=None)


def adapter_at(run: Path, step: str) -> Path:
    """`step` is a number, or `best`."""
    if not (saved := saved_adapters(run)):
        raise InputError(f"{run} has no saved adapters; give the folder of a run with method=lora, dora or lokr")
    number = best_step(run) if step == "best" else int(step) if step.isdecimal() and len(step) < 20 else -1
    if number is None:
        raise InputError(f"{run} has no validation loss to choose by; name a step, or train with validation.count=2")
    if number not in saved:
        raise InputError(f"{run} has no adapter of step {step}; it has {some_of(list(saved), 20)}")
    return saved[number]


def adapter_name(place: str) -> str:
    """Return an adapter's name without its folders, which are private."""
    path = Path(place)
    if saved := run_and_step(path):
        return f"{saved[0].resolve().name}-{saved[1]}"
    if path.name in (ADAPTER_NAME, COMFYUI_NAME, "adapter_model.safetensors"):
        path = path.parent
    return (path.resolve().name if path.name in ("", "..") else path.name).removesuffix(".safetensors")
