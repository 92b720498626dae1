"""What a model weighs and computes, from its configs alone."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from diffloom.assembly.model import Model
from diffloom.assembly.sharding import shard_network
from diffloom.core.options import Split
from diffloom.optimize.offload import offloadable
from diffloom.optimize.quantize import quantizable
from diffloom.planning.tracing import Trace, trace
from diffloom.split.mesh import Mesh
from diffloom.weights.networks import empty_network


@dataclass(frozen=True)
class Share:
    """One network, as the first rank of a tensor group holds it. No other rank holds more."""

    sizes: dict[str, int]
    """Elements, by parameter."""
    summed: frozenset[str]
    """The layers whose results the group adds up."""
    offloadable: frozenset[str]
    quantizable: frozenset[str]

    @property
    def total(self) -> int:
        return sum(self.sizes.values())


class ModelProfile:
    def __init__(self, model: Model) -> None:
        self.model, self.family = model, model.family
        self.denoiser = empty_network(model.source, model.family.denoiser)
        # Each is asked for once for every split that is considered.
        self.share, self.denoising = functools.cache(self._share), functools.cache(self._denoising)
        self.decoding = functools.cache(self._decoding)

    def _share(self, name: str, tensor: int) -> Share:
        is_denoiser, is_divided = name == self.family.denoiser, tensor > 1 and name in self.model.adaptable
        network = self.denoiser if is_denoiser and not is_divided else empty_network(self.model.source, name)
        held = {}
        if is_divided:
            held = shard_network(self.model, name, network, Mesh.unconnected(Split(tensor=tensor), 0), ())
        blocks = self.family.blocks(network) if self.family.role_of(name).is_quantized else []
        return Share(
            {key: parameter.numel() for key, parameter in network.named_parameters()},
            frozenset(key.removesuffix(".weight") for key, part in held.items() if part and part.dim == 1),
            frozenset(f"{path}.weight" for path in offloadable(network)),
            frozenset(f"{path}.weight" for path in quantizable(network, blocks)),
        )

    def _denoising(self, width: int, height: int) -> Trace:
        """For one row."""
        call = self.family.blank_call(self.denoiser.config, 1, *self.model.latent_space.shape(width, height)[-2:])
        call = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), call)
        return trace(self.denoiser, lambda: self.denoiser(**call))

    def _decoding(self, width: int, height: int, in_tiles: bool) -> Trace:
        """For one picture, or one tile of it."""
        vae: Any = empty_network(self.model.source, "vae")
        shape = self.model.latent_space.shape(
            *(min(side, self.family.tile_side(vae)) if in_tiles else side for side in (width, height))
        )
        return trace(vae, lambda: vae.decode(torch.empty(shape, device="meta")))
