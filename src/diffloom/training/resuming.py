"""Starting a run in its folder: afresh, or from a checkpoint whose settings, model and data must still match."""

from typing import Any

from diffloom.errors import InputError
from diffloom.io.logs import log
from diffloom.loras.saved import ADAPTER_NAME, KEPT_FOLDER
from diffloom.training.prepared import PreparedRun
from diffloom.training.run.checkpoints import Checkpoint
from diffloom.training.stored_runs import RunRecord


def begin_or_resume(run: PreparedRun) -> Checkpoint | None:
    """Prepare the locked folder for training, and return the checkpoint to resume from. Only the main rank calls this.

    The run's record takes over the checkpoint's history, and what the checkpoint keeps.
    """
    folder = run.folder
    checkpoint = folder.checkpoints.newest()
    if checkpoint is None:
        if results := [name for name in (ADAPTER_NAME, "model", KEPT_FOLDER) if (folder.path / name).exists()]:
            raise InputError(
                f"{folder.path} has no checkpoint to resume from, and starting again would overwrite its "
                f"{results[0]}; give another folder"
            )
        folder.begin(run.settings, 0)
        return None
    stored = checkpoint.record
    step = checkpoint.state["step"]
    changes = _changed_settings(run, stored)
    _refuse_incompatible(run, stored, changes)
    if run.settings.steps < step:
        raise InputError(
            f"steps is {run.settings.steps}, but {folder.path} is already at step {step}; give that many or more"
        )
    log.info("resuming %s from step %d of %d", folder.path, step, run.settings.steps)
    for key, (before, after) in changes.items():
        log.info("changed %s from %s to %s", key, before, after)
    run.record.history = [*stored.history, {"step": step, "changes": changes}] if changes else stored.history
    run.record.kept_translation = stored.kept_translation
    run.record.kept_unset = [key for key in stored.kept_unset if key not in changes]
    folder.begin(run.settings, step)
    folder.tidy(run.settings, step)
    return checkpoint


def _changed_settings(run: PreparedRun, stored: RunRecord) -> dict[str, tuple[Any, Any]]:
    """Return the stored and the present value of each setting that differs."""
    before = run.settings.defaults() | stored.settings
    changes = {key: (before[key], value) for key, value in run.record.settings.items() if before[key] != value}
    if run.settings.lora.init and before["lora.init"]:  # The file may have moved. Its fingerprint is compared instead.
        changes.pop("lora.init", None)
    return changes


def _refuse_incompatible(run: PreparedRun, stored: RunRecord, changes: dict[str, tuple[Any, Any]]) -> None:
    """Refuse a change of a fixed setting, of the model or of the data."""
    refused = [f"{key} from {old} to {new}" for key, (old, new) in changes.items() if run.settings.described(key).fixed]
    different = [
        name
        for name, key in run.record.model.items()
        if stored.model.get(name, key) != key and (stored.identifies_single_files or not run.model.is_loose(name))
    ]
    if different:
        refused.append(f"the model (its {', '.join(different)})")
    if stored.data != run.record.data:
        refused.append("the data (an image or a caption was added, removed or edited)")
    if not refused:
        return
    remedy = "undo that change, or give another folder"
    if run.settings.method in ("lora", "dora") and not run.settings.merged_adapters:
        remedy += f", where lora.init={run.folder.path} continues from what this run has learnt"
    raise InputError(f"{run.folder.path} cannot resume, because this would change {'; '.join(refused)}; {remedy}")
