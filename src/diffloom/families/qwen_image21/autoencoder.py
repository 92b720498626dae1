"""Qwen-Image 2.1's RGBA autoencoder, which is Wan 2.2's design with 2D convolutions."""

import functools
from collections.abc import Callable, Collection
from dataclasses import replace

import torch
from diffusers.models.autoencoders.autoencoder_kl_qwenimage21 import (
    QwenImage21CausalConv3d,
    QwenImage21DupUp3D,
    QwenImage21RMS_norm,
    QwenImage21Upsample,
)
from torch import Tensor

from diffloom.device.capabilities import prefers_channels_last
from diffloom.families.shared.qwen_autoencoder import QWEN_VAE
from diffloom.families.wan.autoencoder import SPEC as WAN_VAE
from diffloom.families.wan.autoencoder import NormByKernel, UpsampleWithoutCast
from diffloom.kernels import dispatch
from diffloom.runtime.wrapping import wrap
from diffloom.spec import Config, LatentSpace, Network, Place, Source

_FACTOR = 16
"""The downsampling factor, which the pipeline assumes whatever the config says."""


class _FrameConv(QwenImage21CausalConv3d):
    """A convolution of one frame that pads as it computes, and so needs no padded copy of its input."""

    def forward(self, x: Tensor, cache_x: None = None) -> Tensor:
        frame = x.squeeze(2)
        if frame.is_cpu and not torch.is_grad_enabled():
            return dispatch.apply(self, frame, self.weight, self.bias).unsqueeze(2)
        return self._conv_forward(frame, self.weight, self.bias).unsqueeze(2)


class _ChannelNorm(NormByKernel, QwenImage21RMS_norm):
    """The RMS norm with the C++ kernel."""


class _Upsample(UpsampleWithoutCast, QwenImage21Upsample):
    """The upsampling without a cast."""


class _Shortcut(QwenImage21DupUp3D):
    """An up block's shortcut for one frame, which picks each output pixel's channels and keeps them last in memory."""

    def forward(self, x: Tensor, first_chunk: bool = False) -> Tensor:
        if x.shape[2] != 1 or not (first_chunk or self.factor_t == 1):
            return super().forward(x, first_chunk)
        side = self.factor_s
        sources = torch.arange(self.out_channels * self.factor).view(-1, self.factor_t, side, side) // self.repeats
        picked = x[:, :, 0].movedim(1, -1).index_select(-1, sources[:, -1].permute(1, 2, 0).flatten())
        enlarged = picked.unflatten(-1, (side, side, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)
        return enlarged.movedim(-1, 1).unsqueeze(2)


TUNED_ON_A_CPU: dict[type, type] = {
    QwenImage21RMS_norm: _ChannelNorm,
    QwenImage21Upsample: _Upsample,
    QwenImage21DupUp3D: _Shortcut,
}


def _without_cache(flags: dict[str, bool], forward: Callable[..., Tensor], /, frame: Tensor, **cache: object) -> Tensor:
    """Run the encoder or decoder without its cache, in which each layer would keep its input for a next frame."""
    return forward(frame, **flags)


def _tune(vae: Network, index: Config) -> None:
    for module in vae.modules():
        if type(module) is QwenImage21CausalConv3d:
            module.__class__ = _FrameConv
            module.padding = module._padding[2], module._padding[0]
            if prefers_channels_last(module.weight.device):
                module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)
    wrap(vae.encoder, "forward", functools.partial(_without_cache, {}))
    wrap(vae.decoder, "forward", functools.partial(_without_cache, {"first_chunk": True}))


def _places(vae: Network, keys: Collection[str]) -> dict[str, Place]:
    """Map each parameter to its key. ComfyUI's file has Wan 2.2's names, and kernels with a time axis of length 1."""
    shapes = {name: weight.shape for name, weight in vae.named_parameters()}
    return {name: (key, shapes.get(name)) for name, (key, _) in WAN_VAE.places(vae, keys).items()}


def latent_space(source: Source) -> LatentSpace:
    """Return the latent space. A token is one position, but the text encoder's slots make sides multiples of two."""
    channels = source.config_of("transformer")["in_channels"]
    return LatentSpace(
        channels, _FACTOR, stride=_FACTOR, multiple=2 * _FACTOR, native_side=1024, largest_side=2048, temporal_factor=1
    )


SPEC = replace(QWEN_VAE, has_alpha=True, places=_places, tune=_tune)
