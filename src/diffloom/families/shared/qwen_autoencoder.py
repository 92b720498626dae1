"""Qwen-Image's autoencoder, which Krea 2 shares. It was made for video, and gets a single frame."""

from collections.abc import Callable, Collection
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from diffusers.models.autoencoders.autoencoder_kl_qwenimage import QwenImageCausalConv3d
from torch import Tensor

from diffloom.device.capabilities import prefers_channels_last
from diffloom.errors import DiffloomError
from diffloom.families.shared.joint import PATCH, patched_latents
from diffloom.runtime.interface import LatentSpace
from diffloom.runtime.stock import Config, Network
from diffloom.runtime.wrapping import wrap
from diffloom.spec import AutoencoderSpec
from diffloom.spec.parts.autoencoders import DECODER_KEYS, posterior, vae_places
from diffloom.weights.loose import Place
from diffloom.weights.source import Source


class SingleFrameConv3d(QwenImageCausalConv3d):
    """The frames before the first are zeros, so only the last of the kernel's three slices counts."""

    @property
    def taps(self) -> int:
        """The planner counts this many products for each pair of channels."""
        return self.weight.shape[3:].numel()

    def forward(self, x: Tensor, cache_x: None = None) -> Tensor:
        layout = torch.channels_last if prefers_channels_last(x.device) else torch.contiguous_format
        frame, kernel = (each[:, :, -1].contiguous(memory_format=layout) for each in (x, self.weight))
        return F.conv2d(frame, kernel, self.bias, self.stride[1:], (self._padding[2], self._padding[0])).unsqueeze(2)


def _of_one_frame(method: Callable[..., object], /, video: Tensor, *args: object, **kwargs: object) -> object:
    if video.shape[2] != 1:
        raise DiffloomError("this autoencoder is tuned for single frames; for video, give a stock one as vae=")
    return method(video, *args, **kwargs)


def _without_cache(forward: Callable[..., Any], /, frame: Tensor, **cache: object) -> Tensor:
    """Each layer would keep its input for the next frame."""
    return forward(frame)


def latent_space(source: Source) -> LatentSpace:
    halvings = source.config_of("vae")["temperal_downsample"]
    channels = source.config_of("transformer")["in_channels"] // PATCH**2
    return patched_latents(channels, 2 ** len(halvings), temporal_factor=2 ** sum(halvings))


def _places(vae: Network, keys: Collection[str]) -> dict[str, Place]:
    """ComfyUI's file has the names of Wan, whose autoencoder this is."""
    from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers

    places = vae_places(vae, keys)
    return convert_wan_vae_to_diffusers(places) if "conv1.weight" in places else places


def _encode(vae: Network, pixels: Tensor) -> tuple[Tensor, Tensor]:
    statistics = torch.tensor([vae.config.latents_mean, vae.config.latents_std], device=pixels.device)
    shift, spread = statistics[..., None, None, None]
    mean, std = posterior(vae, pixels.unsqueeze(2), shift, 1 / spread)
    return mean.squeeze(2), std.squeeze(2)


def _tune(vae: Network, index: Config) -> None:
    for module in vae.modules():
        if type(module) is QwenImageCausalConv3d:
            module.__class__ = SingleFrameConv3d
    for method, half in (("encode", vae.encoder), ("decode", vae.decoder)):
        wrap(vae, method, _of_one_frame)
        wrap(half, "forward", _without_cache)


QWEN_VAE = AutoencoderSpec(
    encode=_encode,
    file_keys=DECODER_KEYS,
    places=_places,
    tune=_tune,
    channels=lambda config: config.get("z_dim") or config["latent_channels"],
    tile_side=lambda vae: vae.tile_sample_min_height,
)


def tiny_autoencoder() -> Any:
    vae = diffusers.AutoencoderKLQwenImage(
        base_dim=8,
        z_dim=4,
        dim_mult=[1, 1, 2],
        num_res_blocks=1,
        temperal_downsample=[False, True],
        latents_mean=[0.3, -0.2, 0.1, 0.0],
        latents_std=[1.5, 0.8, 2.0, 1.0],
    )
    vae.decoder.conv_out.weight.data *= 2  # A single frame meets only a third of each kernel.
    return vae
