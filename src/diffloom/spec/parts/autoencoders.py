"""The spec of diffusers' `AutoencoderKL`, which most families use, and helpers for other autoencoders."""

import functools
import math

from torch import Tensor

from diffloom.runtime.interface import LatentSpace
from diffloom.runtime.stock import Network
from diffloom.spec.components import AutoencoderSpec
from diffloom.weights.original_layout import prefixed_places
from diffloom.weights.source import Source

DECODER_KEYS = r"(vae\.)?decoder\."
"""The `file_keys` of an autoencoder whose single files can all be read without diffusers' conversion."""
vae_places = functools.partial(prefixed_places, ("vae.",), {})


def posterior(vae: Network, pixels: Tensor, shift: Tensor | float, scale: Tensor | float) -> tuple[Tensor, Tensor]:
    """Encode pixels, and return the mean and the standard deviation of `(latents - shift) * scale`, in fp32."""
    distribution = vae.encode(pixels).latent_dist
    return (distribution.mean.float() - shift) * scale, distribution.std.float() * scale


def transformer_latents(source: Source, multiple: int = 8) -> LatentSpace:
    """Return the latent space of a transformer whose config has its `patch_size` and its native `sample_size`.

    `multiple` is the number of which the pipeline checks that the width and the height are multiples.
    """
    config = source.config_of("transformer")
    factor = pixels_per_latent(source)
    stride = factor * config["patch_size"]
    side = factor * config["sample_size"]
    return LatentSpace(config["in_channels"], factor, stride, math.lcm(multiple, stride), native_side=side)


def pixels_per_latent(source: Source) -> int:
    """Return the downsampling factor of a model's `AutoencoderKL` or `AutoencoderDC`."""
    config = source.config_of("vae")
    return 2 ** (len(config.get("encoder_block_out_channels") or config["block_out_channels"]) - 1)


def _encode_shifted(vae: Network, pixels: Tensor) -> tuple[Tensor, Tensor]:
    return posterior(vae, pixels, vae.config.shift_factor or 0.0, vae.config.scaling_factor)


SHIFTED_VAE = AutoencoderSpec(encode=_encode_shifted, places=vae_places)
"""The spec of an `AutoencoderKL` whose latents are normalized by its config's `shift_factor` and `scaling_factor`."""
