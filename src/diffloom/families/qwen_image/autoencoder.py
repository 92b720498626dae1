"""Qwen-Image's autoencoder, which Krea 2 shares. It was made for video, and gets a single frame."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from diffusers.models.autoencoders.autoencoder_kl_qwenimage import QwenImageCausalConv3d
from torch import Tensor

from diffloom.device.capabilities import prefers_channels_last
from diffloom.errors import DiffloomError
from diffloom.families.encoders import posterior
from diffloom.families.joint import PATCH, JointFamily
from diffloom.runtime.interface import LatentSpace
from diffloom.runtime.wrapping import wrap
from diffloom.weights.loose import Place
from diffloom.weights.source import Source


class SingleFrameConv3d(QwenImageCausalConv3d):
    """The frames before the first are zeros, so only the last of the kernel's three slices counts."""

    def forward(self, x: Tensor, cache_x: None = None) -> Tensor:
        layout = torch.channels_last if prefers_channels_last(x.device) else torch.contiguous_format
        frame, kernel = (each[:, :, -1].contiguous(memory_format=layout) for each in (x, self.weight))
        return F.conv2d(frame, kernel, self.bias, self.stride[1:], (self._padding[2], self._padding[0])).unsqueeze(2)


def _of_one_frame(method: Callable[..., Any], /, video: Tensor, *args: Any, **kwargs: Any) -> Any:
    if video.shape[2] != 1:
        raise DiffloomError("this autoencoder is tuned for single frames; for video, give a stock one as vae=")
    return method(video, *args, **kwargs)


def _without_cache(forward: Callable[..., Any], /, frame: Tensor, **cache: Any) -> Tensor:
    """Each layer would keep its input for the next frame."""
    return forward(frame)


class WithQwenAutoencoder(JointFamily):
    reads_originals_in_place = True

    def latent_space(self, source: Source) -> LatentSpace:
        factor = 2 ** len(source.config_of("vae")["temperal_downsample"])
        channels = source.config_of("transformer")["in_channels"] // PATCH**2
        return LatentSpace(channels, factor, PATCH * factor, PATCH * factor, 128 * factor, frames=(1,))

    def autoencoder_channels(self, config: Mapping[str, Any]) -> int:
        return config.get("z_dim") or super().autoencoder_channels(config)

    def tile_side(self, vae: Any) -> int:
        return vae.tile_sample_min_height

    def places(self, name: str, network: Any, keys: Collection[str]) -> dict[str, Place]:
        """ComfyUI's file has the names of Wan, whose autoencoder this is."""
        from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers

        places = super().places(name, network, keys)
        return convert_wan_vae_to_diffusers(places) if name == "vae" and "conv1.weight" in places else places

    def encode_image(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        statistics = torch.tensor([vae.config.latents_mean, vae.config.latents_std], device=pixels.device)
        shift, spread = statistics[..., None, None, None]
        mean, std = posterior(vae, pixels.unsqueeze(2), shift, 1 / spread)
        return mean.squeeze(2), std.squeeze(2)

    def tune_autoencoder(self, vae: Any) -> None:
        for module in vae.modules():
            if type(module) is QwenImageCausalConv3d:
                module.__class__ = SingleFrameConv3d
        for method, half in (("encode", vae.encoder), ("decode", vae.decoder)):
            wrap(vae, method, _of_one_frame)
            wrap(half, "forward", _without_cache)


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
