"""Loading one network: plain, quantized, as its file packed it, or offloaded."""

import functools
from collections.abc import Collection
from typing import Any

import torch

from diffloom.assembly.model import Model
from diffloom.optimize.layers import tune_layers
from diffloom.optimize.offload import Schedule, Slot, Streamer, offloadable
from diffloom.optimize.packed_layers import keep_packed, packed_layers
from diffloom.optimize.quantize import Method
from diffloom.optimize.storing import store
from diffloom.weights.files import WeightFiles
from diffloom.weights.networks import NetworkReader, dtype_of_weight, empty_network, fill, load_by_library, shapes_of


def source_of(
    model: Model, name: str, network: Any, files: WeightFiles, shapes: Any, *share: Any
) -> NetworkReader | WeightFiles:
    """A reader, or the files themselves if they are in an old spelling that only their library knows."""
    if not (model.family.role_of(name).is_adapted or model.is_loose(name)) and not shapes.keys() <= files.shapes.keys():
        files.require_shapes(shapes)
        return files
    unread, replaced = (
        model.family.unread(name, network, model.source.index),
        model.replaced_weights(name, network, files),
    )
    reader = NetworkReader(network, files, shapes, *share, optional=unread, replaced=replaced)
    if name == model.family.denoiser:
        reader.warn_of_unused(shapes)
    return reader


def load_network(
    model: Model,
    name: str,
    network: Any,
    source: NetworkReader | WeightFiles | None,
    dtype: torch.dtype,
    device: torch.device,
    method: Method | None,
    schedule: Schedule,
    *,
    is_single_job: bool,
) -> tuple[Any, Streamer | None]:
    """The network with its weights, and the streamer that has yet to be installed if some are offloaded.

    With `is_single_job`, a CPU computes from the files' own pages. Any other must survive a save over its files.
    """
    family, streamer = model.family, None
    if isinstance(source, WeightFiles):
        network = load_by_library(model.source, name, source, dtype, device)
    elif source is None:
        fill(network, None, dtype, device)
    else:
        source.halves = source.files.halves if model.keeps_halves(name, dtype, device.type) else {}
        quantized = family.quantized_layers(name, network) if method else {}
        prefixes, offloaded = family.unread(name, network, model.source.index), schedule.offloaded.get(name, ())
        unread = {path for path in offloadable(network) if f"{path}.".startswith(prefixes)}
        source.device = device
        source.maps = is_single_job and device.type == "cpu" and not offloaded
        slots = _fill_and_store(network, source, dtype, device, method, quantized, offloaded, unread)
        if on_disk := {path: slots.pop(path) for path in unread & slots.keys()}:
            Streamer(network, on_disk, (), (), device, expected=False).install()
        if slots:
            visiting = schedule.visiting if name == family.denoiser else ()
            blocks = family.streamed_blocks(name, network) if schedule.by_block else ()
            streamer = Streamer(network, slots, blocks, visiting, device)
        source.rounding.warn_of_loss()
    tune_layers(network, device, family.tuned_layers)
    if (encoder := family.text_encoder(name)) and encoder.tune:
        encoder.tune(network, model.source.index)
    if name == "vae":
        family.tune_autoencoder(network)
    return network, streamer


def _fill_and_store(
    network: Any,
    reader: NetworkReader,
    dtype: torch.dtype,
    device: torch.device,
    method: Method | None,
    quantized: Collection[str],
    offloaded: Collection[str],
    unread: set[str],
) -> dict[str, Slot]:
    """Returns the slots of the offloaded and the unread layers, in the network's order."""
    quantized, offloaded = {*quantized} - unread, {*offloaded, *unread}
    plain = quantized | unread
    packed = {path: layer for path, layer in packed_layers(network, reader).items() if path not in plain}
    stored = {
        path: layer
        for path, layer in network.named_modules()
        if (path in offloaded or path in quantized) and path not in packed and f"{path}.weight" in reader.held
    }
    fill(network, reader, dtype, device, {f"{path}.weight" for path in packed | stored})
    slots = keep_packed(packed, reader, device, offloaded)
    for path, layer in stored.items():
        read = functools.partial(reader.read, f"{path}.weight", dtype_of_weight(network, f"{path}.weight", dtype))
        if slot := store(layer, read, device, method if path in quantized else None, is_offloaded=path in offloaded):
            slots[path] = slot
    return slots


def load_alone(model: Model, name: str, dtype: torch.dtype, device: torch.device, schedule: Schedule) -> Any:
    """The autoencoder or a text encoder, whole and without a pipeline."""
    shapes = shapes_of(network := empty_network(model.source, name))
    source = source_of(model, name, network, model.files_of(name), shapes, dict.fromkeys(shapes))
    dtype = model.dtype_of(name, dtype)
    network, streamer = load_network(model, name, network, source, dtype, device, None, schedule, is_single_job=True)
    if streamer:
        streamer.install()
    return network
