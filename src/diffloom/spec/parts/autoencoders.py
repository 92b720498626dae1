"""diffusers' `AutoencoderKL`, which most families use."""

import functools

from torch import Tensor

from diffloom.runtime.stock import Network
from diffloom.spec.components import AutoencoderSpec
from diffloom.weights.original_layout import prefixed_places
from diffloom.weights.source import Source

DECODER_KEYS = r"(vae\.)?decoder\."
vae_places = functools.partial(prefixed_places, ("vae.",), {})


def posterior(vae: Network, pixels: Tensor, shift: Tensor | float, scale: Tensor | float) -> tuple[Tensor, Tensor]:
    distribution = vae.encode(pixels).latent_dist
    return (distribution.mean.float() - shift) * scale, distribution.std.float() * scale


def pixels_per_latent(source: Source) -> int:
    return 2 ** (len(source.config_of("vae")["block_out_channels"]) - 1)


def _encode_shifted(vae: Network, pixels: Tensor) -> tuple[Tensor, Tensor]:
    return posterior(vae, pixels, vae.config.shift_factor or 0.0, vae.config.scaling_factor)


SHIFTED_VAE = AutoencoderSpec(encode=_encode_shifted, places=vae_places)
