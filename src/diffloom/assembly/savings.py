"""What the options that save time or memory do to the networks, beyond what every load does."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from diffloom.core.device import has_int8_products, quantizing_is_faster, release_memory
from diffloom.core.errors import InputError
from diffloom.core.options import FAST_STEP_CACHE, LoadOptions
from diffloom.core.wrapping import wrap
from diffloom.families.base import Family
from diffloom.optimize import quantize as int8
from diffloom.optimize.offload import offload, offloadable
from diffloom.optimize.step_cache import StepCache
from diffloom.optimize.text_cache import TextProjections
from diffloom.split.mesh import Mesh
from diffloom.weights.networks import Keeper


def resolve_fast(options: LoadOptions, device: torch.device) -> LoadOptions:
    """Spell out what `fast` selects on this device. An option that is given beats it."""
    if options.quantize and not has_int8_products(device):
        raise InputError(f"torch has no fast int8 products on this {device.type}; leave out --quantize")
    if not options.fast:
        return options
    quantizes = quantizing_is_faster(device) and not options.offload
    return dataclasses.replace(
        options,
        quantize=options.quantize or ("int8" if quantizes else None),
        step_cache=FAST_STEP_CACHE if options.step_cache is None else options.step_cache,
    )


def keepers(family: Family, name: str, network: Any, options: LoadOptions, device: torch.device) -> dict[str, Keeper]:
    """For the weights that are not kept as they are, what takes each as it is read."""

    def quantize(layer: Any, read: Callable[[], Tensor]) -> None:
        int8.quantize(layer, read(), device)
        release_memory(torch.device("cpu"))  # The holes that its steps leave would add up to the plain weights.

    if options.offload:
        layers = offloadable(network).items()
        return {f"{path}.weight": functools.partial(offload, layer, device=device) for path, layer in layers}
    if options.quantize and name == family.denoiser:
        blocks = int8.quantizable(network, family.blocks(network)).items()
        return {f"{path}.weight": functools.partial(quantize, layer) for path, layer in blocks}
    return {}


def project_text_once(pipeline: Any, denoiser: Any) -> None:
    projections = TextProjections(denoiser)
    _around_each_call(pipeline, projections.begin, projections.end)


def cache_steps(pipeline: Any, family: Family, threshold: float, mesh: Mesh) -> None:
    denoiser = getattr(pipeline, family.denoiser)
    cache = StepCache(
        denoiser,
        [(denoiser.get_submodule(layer.name), layer.stand_in) for layer in family.deep_layers(denoiser)],
        threshold,
        is_residual=family.deep_layers_are_residual,
        own_rows=mesh.batch.share,
        agree=functools.partial(mesh.replica.from_first, device=torch.device("cpu")),
    )
    _around_each_call(pipeline, cache.reset, cache.reset)


def _around_each_call(pipeline: Any, before: Callable[[], None], after: Callable[[], None]) -> None:
    """A call cannot be wrapped on an instance, but every pipeline begins and ends its loop with these methods."""

    def preceded(action: Callable[[], None], method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        action()
        return method(*args, **kwargs)

    wrap(pipeline, "prepare_latents", functools.partial(preceded, before))
    wrap(pipeline, "maybe_free_model_hooks", functools.partial(preceded, after))
