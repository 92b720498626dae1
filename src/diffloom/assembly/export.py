"""Writing a copy of a model tensor by tensor, either as shards for each rank or as a stock diffusers folder."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from diffloom.assembly.model import Model
from diffloom.assembly.presets import INDEX_KEY
from diffloom.assembly.sharding import shard_network
from diffloom.assembly.validation import check_split, split_error
from diffloom.device.capabilities import TORCH_DTYPES
from diffloom.errors import InputError
from diffloom.io.logs import progress_bar
from diffloom.io.storage import filling, key_of, require_new_folder
from diffloom.layers.adapters.base import merge as merge_updates
from diffloom.layers.adapters.rounding import Dither
from diffloom.loras.choice import AdapterChoice
from diffloom.options import LoadOptions, Split
from diffloom.split.mesh import Mesh
from diffloom.weights.files import WeightFiles, files_without_weights, write_weights
from diffloom.weights.index import index_name, write_index
from diffloom.weights.networks import NetworkReader, dtype_of_weight, empty_network, shapes_of, stored_keys
from diffloom.weights.shards import Shards, position_name, recorded_slices, shard_metadata

Tensors = Iterator[tuple[str, Tensor]]


def shard(model: Model, options: LoadOptions, folder: Path) -> list[str]:
    """Save a model as shards, with one subfolder of weights for each rank. Return the subfolders' names."""
    source = model.source
    split = options.split or Split()
    if source.shards:
        raise InputError(f"{source.folder} is already sharded; run `diffloom merge` first")
    if split.ranks != split.tensor * split.stages:
        reason = "only tensor and stages divide weights, and `generate` can add the other axes"
        raise split_error(split, reason, data=1, cfg=1, sequence=1)
    require_new_folder(folder)
    cuts = check_split(model, empty_network(source, model.family.denoiser.name), split, options.cuts)
    loras = model.with_preset_scales(options.adapters)
    updates = model.read_adapters(loras)
    identity = key_of(
        {name: model.fingerprint(name) for name in source.components},
        model.adapters_identity(loras),
        [options.dtype, str(split) if split.ranks > 1 else "tensor=1", cuts],  # Stored identities hash this spelling.
    )
    positions = []
    with (
        filling(folder, index_name(model.source.index)) as partial,
        progress_bar("sharding", split.ranks, unit="rank") as bar,
    ):
        _copy_all_but_weights(model, partial, loras)
        for rank in range(split.ranks):
            mesh = Mesh.unconnected(split, rank)
            positions.append(position_name(mesh.stages.index, mesh.tensor.index))
            for name in source.networks:
                tensors, slices = _share_of(model, name, mesh, cuts, updates.get(name), _dtype_of(model, name, options))
                if tensors is not None:
                    target = partial / positions[-1] / name
                    write_weights(target, source.library_of(name), tensors, shard_metadata(identity, slices))
                    source.copy_config(name, target)
            bar.update()
        Shards.write_manifest(partial, identity, split, cuts)
    return positions


def _share_of(
    model: Model, name: str, mesh: Mesh, cuts: tuple[str, ...], updates: Any, dtype: torch.dtype | None
) -> tuple[Tensors | None, dict[str, Any]]:
    """Return the tensors of one rank's shard of a network, and the position of each slice in its full tensor.

    The tensors are None if the rank holds nothing of this network.
    """
    files = model.files_of(name)
    if name not in model.adaptable:
        is_held = mesh.leads or not model.family.component(name).on_lead
        return (((key, _cast(files.read(key), dtype)) for key in files.shapes) if is_held else None), {}
    network = empty_network(model.source, name)
    shapes = shapes_of(network)
    unread = model.family.component(name).unread_prefixes(network, model.source.index)
    used = stored_keys(network, shapes, files.shapes, files.folder, unread).values()
    # The lead also keeps the tensors that the network does not use, so that merging the shards loses nothing.
    unused = files.shapes.keys() - used if mesh.leads else set()
    held = shard_network(model, name, network, mesh, cuts)
    if not held:
        return None, {}
    reader = NetworkReader(network, files, shapes, held, updates, optional=unread)
    names = {key: parameter for parameter, key in reader.keys.items()}

    def tensors() -> Tensors:
        for key in files.shapes:
            if key in names:
                yield key, reader.read(names[key], dtype and dtype_of_weight(network, names[key], dtype))
            elif key in unused:
                yield key, _cast(files.read(key), dtype)

    return tensors(), {key: (held[parameter], shapes[parameter]) for key, parameter in names.items() if held[parameter]}


def merge(model: Model, options: LoadOptions, folder: Path) -> None:
    """Write a stock diffusers folder, with the model's shards joined and the options' LoRAs merged in."""
    require_new_folder(folder)
    if shards := model.source.shards:
        for position in shards.positions:
            shards.verify(position)
    loras = model.with_preset_scales(options.adapters)
    updates = model.read_adapters(loras)
    merged = {
        name: _merged(model, name, updates.get(name, {}), _dtype_of(model, name, options))
        for name in model.source.networks
    }
    with filling(folder, index_name(model.source.index)) as partial:
        write_stock_folder(model, partial, merged, loras)


def write_stock_folder(
    model: Model, folder: Path, changed: Mapping[str, Tensors], adapters: Sequence[AdapterChoice] = ()
) -> None:
    """Write a copy of the model as a diffusers folder, with new weights for the networks that `changed` names.

    `adapters` are the LoRAs that those weights include. They decide which few-step preset the copy records.
    """
    source = model.source
    with progress_bar("writing", len(source.networks), unit="component") as bar:
        _copy_all_but_weights(model, folder, adapters)
        for name in source.networks:
            write_weights(folder / name, source.library_of(name), changed.get(name) or _merged(model, name, {}, None))
            bar.update()


def _merged(model: Model, name: str, updates: Any, dtype: torch.dtype | None) -> Tensors:
    """Yield a network's whole tensors under their stored keys, with the LoRAs' `updates` merged in."""
    source = model.source
    holders: Sequence[str | None] = [None]
    if source.shards and name not in source.parts:
        holders = [position for position in source.shards.positions if (source.folder / position / name).is_dir()]
    shards = [(files, recorded_slices(files)) for files in (model.files_of(name, position) for position in holders)]
    keys = dict.fromkeys(key for files, _ in shards for key in files.shapes)
    network = empty_network(source, name)
    changed = {key: weight for weight, key in stored_keys(network, updates, keys, source.folder_of(name)).items()}
    for key in keys:
        tensor = _read_whole(shards, key)
        own_dtype = dtype_of_weight(network, key, dtype) if dtype else tensor.dtype
        if weight := changed.get(key):
            tensor = merge_updates(tensor, updates[weight], Dither.of(weight, tensor.shape), own_dtype)
        yield key, _cast(tensor, own_dtype)


def _read_whole(shards: Sequence[tuple[WeightFiles, Mapping[str, Any]]], key: str) -> Tensor:
    """Read a full tensor, reassembling it if it is sharded. `shards` pairs each shard's files with its slices."""
    whole = None
    for files, slices in shards:
        if key in files.shapes:
            tensor = files.read(key)
            if key not in slices:
                return tensor
            part, shape = slices[key]
            whole = tensor.new_empty(shape) if whole is None else whole
            part.put(tensor, whole)
    assert whole is not None
    return whole


def _copy_all_but_weights(model: Model, folder: Path, loras: Sequence[AdapterChoice]) -> None:
    """Copy a model's configs and tokenizers to a folder.

    The copy's `model_index.json` records the few-step preset, which its new name may no longer show.
    """
    source = model.source
    index = {key: value for key, value in source.index.items() if key != INDEX_KEY}
    settings = model.preset_with(loras).given
    # Empty settings matter too, where only a name such as "de-turbo" has overruled what the configs show.
    if settings or any(preset.shows_in_configs and preset.shows_in_configs(source) for preset in model.family.presets):
        index[INDEX_KEY] = settings
    folder.mkdir(exist_ok=True)
    write_index(folder, index)
    for name in source.components:
        (folder / name).mkdir()
        if name in source.networks:
            source.copy_config(name, folder / name)
        else:
            for path in files_without_weights(source.folder_of(name)):
                shutil.copyfile(path, folder / name / path.name)


def _dtype_of(model: Model, name: str, options: LoadOptions) -> torch.dtype | None:
    """Return the dtype in which to write a network, or None to keep the dtype of its files."""
    return model.dtype_of(name, TORCH_DTYPES[options.dtype]) if options.dtype in TORCH_DTYPES else None


def _cast(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor
