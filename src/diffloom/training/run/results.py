"""What a finished run leaves: its adapter or model, and its card."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file

from diffloom.assembly.export import write_stock_folder
from diffloom.device.capabilities import TORCH_DTYPES
from diffloom.errors import InputError
from diffloom.io.adapter_choice import AdapterChoice
from diffloom.io.logs import log
from diffloom.io.saved_adapters import COMFYUI_NAME, KEPT_FOLDER, adapter_at, best_step, run_and_step
from diffloom.io.storage import atomically, copy_file
from diffloom.training.run.folder import RunFolder
from diffloom.training.run.model_card import write_model_card
from diffloom.training.run.publishing import Publication
from diffloom.training.samples import Sampler
from diffloom.training.settings import Settings
from diffloom.training.state import TrainingState
from diffloom.weights.adapter_export import write_kohya, write_tensors
from diffloom.weights.adapters import read_adapter
from diffloom.weights.alphas import read_alpha_scales
from diffloom.weights.files import WeightFiles, read_header, save_tensors


def write_results(run: RunFolder, state: TrainingState, about: Publication, sampler: Sampler, weights: Path) -> None:
    """Write the results from what has been saved, so that a run killed here finishes when started again."""
    assert state.checkpoint
    # A finished run may be started again for another title. What it has learnt stays as it was.
    trained, step, asked = Settings.from_stored(state.checkpoint.state["settings"]), state.step, about.settings
    about = replace(about, settings=replace(trained, publish=asked.publish, sample=asked.sample))
    dtype = TORCH_DTYPES[asked.publish.dtype]
    for path in run.path.glob(f"{KEPT_FOLDER}/*.safetensors"):
        if "diffloom" in (header := read_header(path).metadata) and about.renamed(header) != header:
            with atomically(path) as partial:
                save_tensors(load_file(path), partial, about.renamed(header))
    if asked.publish.step != "last":
        copy_file(chosen := adapter_at(run.path, asked.publish.step), weights)
        _, step = run_and_step(chosen) or (None, step)
    elif trained.trains_adapter:
        state.write_adapter(state.checkpoint, run.path, about.header(step))
    else:
        files = state.result_in(state.checkpoint)
        trained_networks = {key.partition(".")[0] for key in files.shapes}
        with atomically(weights) as partial:
            write_stock_folder(
                about.model, partial, {name: _tensors_of(files, name, dtype) for name in trained_networks}
            )
    if trained.trains_adapter:
        _write_for_other_programs(about, weights, dtype)
        if dtype != torch.float32:
            write_tensors(weights, load_file(weights), read_header(weights).metadata, dtype)
    write_model_card(run, about, sampler, state.checkpoint.state, step)
    log.info("finished: %s", weights)
    if best := best_step(run.path):
        log.info("the best by validation is step %d: --lora %s@best", best, run.path)


def _tensors_of(files: WeightFiles, network: str, dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
    own = (key for key in files.shapes if key.startswith(f"{network}."))
    return ((key.removeprefix(f"{network}."), files.read(key).to(dtype)) for key in own)


def _write_for_other_programs(about: Publication, weights: Path, dtype: torch.dtype) -> None:
    """ComfyUI loads no UNet layer from diffusers' format, and A1111 none at all."""
    target, path = about.model.adapter_target(), weights.with_name(COMFYUI_NAME)
    try:
        adapter = read_adapter(AdapterChoice(str(weights)), target)
        write_kohya(path, adapter, target, read_header(weights).metadata, dtype, read_alpha_scales(weights, target))
    except InputError as error:
        path.unlink(missing_ok=True)
        log.warning("%s was not written: %s", COMFYUI_NAME, error)
