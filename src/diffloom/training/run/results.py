"""Writing what a finished run leaves: its adapter or model, and its model card."""

from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file

from diffloom.assembly.model import Model
from diffloom.device.capabilities import TORCH_DTYPES
from diffloom.errors import InputError
from diffloom.io.logs import log
from diffloom.io.storage import atomically, copy_file
from diffloom.loras.choice import AdapterChoice
from diffloom.loras.saved import COMFYUI_NAME, KEPT_FOLDER, adapter_at, best_step, run_and_step
from diffloom.training.prepared import PreparedRun
from diffloom.training.run.model_card import write_model_card
from diffloom.training.state import TrainingState
from diffloom.weights.adapter_export import write_kohya, write_tensors
from diffloom.weights.adapters import read_adapter
from diffloom.weights.alphas import read_alpha_scales
from diffloom.weights.files import read_header, save_tensors


def write_results(run: PreparedRun, state: TrainingState, weights: Path) -> None:
    """Write the results from the last checkpoint, so that a run that is killed here finishes when started again."""
    assert state.checkpoint
    folder = run.folder.path
    record = state.checkpoint.record
    # A finished run may be started again for another title. The settings that it was trained with stay as they were.
    stored = run.settings.defaults() | record.settings
    trained = {key: stored[key] for key in run.settings.by_key() if not key.startswith(("publish.", "sample."))}
    publication = replace(run.publication, settings=run.settings.with_values(trained))
    for path in folder.glob(f"{KEPT_FOLDER}/*.safetensors"):
        if header := publication.renamed(read_header(path).metadata, path):
            with atomically(path) as partial:
                save_tensors(load_file(path), partial, header)

    step = state.step
    dtype = TORCH_DTYPES[run.settings.publish.dtype]
    if run.settings.publish.step != "last":
        chosen = adapter_at(folder, run.settings.publish.step)
        copy_file(chosen, weights)
        _, step = run_and_step(chosen) or (None, step)
    elif run.settings.trains_adapter:
        run.objective.write_adapter(run.trainable, state.result_in(state.checkpoint), weights, publication.header(step))
    else:
        run.objective.write_model(state.result_in(state.checkpoint), weights, dtype)
    if run.settings.trains_adapter:
        _write_for_comfyui(run.model, weights, dtype)
        if dtype != torch.float32:
            write_tensors(weights, load_file(weights), read_header(weights).metadata, dtype)
    write_model_card(run.folder, publication, run.sampler, record, step)
    log.info("finished: %s", weights)
    if best := best_step(folder):
        log.info("the best by validation is step %d: --lora %s@best", best, folder)


def _write_for_comfyui(model: Model, weights: Path, dtype: torch.dtype) -> None:
    """Write a copy of the adapter in kohya's format, since ComfyUI and A1111 read little or none of diffusers'."""
    target = model.adapter_target()
    path = weights.with_name(COMFYUI_NAME)
    try:
        adapter = read_adapter(AdapterChoice(str(weights)), target)
        write_kohya(path, adapter, target, read_header(weights).metadata, dtype, read_alpha_scales(weights, target))
    except InputError as error:
        path.unlink(missing_ok=True)
        log.warning("%s was not written: %s", COMFYUI_NAME, error)
