"""Wan's video autoencoder as Qwen-Image and Krea 2 use it, on a single frame, and the parts that Wan shares."""

from collections.abc import Callable, Collection
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from diffusers.models.autoencoders.autoencoder_kl_qwenimage import QwenImageCausalConv3d
from torch import Tensor

from diffloom.device.capabilities import prefers_channels_last
from diffloom.errors import DiffloomError
from diffloom.families.shared.joint import PATCH, patched_latents, replace_class
from diffloom.runtime.wrapping import wrap
from diffloom.spec import AutoencoderSpec, Config, LatentSpace, Network, Place, Source
from diffloom.spec.parts.autoencoders import DECODER_KEYS, posterior, vae_places

TINY_STATISTICS = {"latents_mean": [0.3, -0.2, 0.1, 0.0], "latents_std": [1.5, 0.8, 2.0, 1.0]}


class SingleFrameConv3d(QwenImageCausalConv3d):
    """A causal 3D convolution of one frame, computed in 2D. Earlier frames are zeros, so one kernel slice counts."""

    @property
    def taps(self) -> int:
        """The kernel's height times its width, from which this convolution's FLOPs are estimated."""
        return self.weight.shape[3:].numel()

    def forward(self, x: Tensor, cache_x: None = None) -> Tensor:
        layout = torch.channels_last if prefers_channels_last(x.device) else torch.contiguous_format
        frame, kernel = (tensor[:, :, -1].contiguous(memory_format=layout) for tensor in (x, self.weight))
        return F.conv2d(frame, kernel, self.bias, self.stride[1:], (self._padding[2], self._padding[0])).unsqueeze(2)


def _require_one_frame(method: Callable[..., object], /, video: Tensor, *args: object, **kwargs: object) -> object:
    if video.shape[2] != 1:
        raise DiffloomError(
            "this autoencoder is optimized for single frames; for video, pass a stock one to diffloom.load as vae="
        )
    return method(video, *args, **kwargs)


def _without_cache(forward: Callable[..., Any], /, frame: Tensor, **cache: object) -> Tensor:
    """Run the encoder or decoder without its cache, in which each layer would keep its input for the next frame."""
    return forward(frame)


def latent_space(source: Source) -> LatentSpace:
    """Return the latent space of an image model with this autoencoder."""
    halves_time = source.config_of("vae")["temperal_downsample"]
    channels = source.config_of("transformer")["in_channels"] // PATCH**2
    return patched_latents(channels, 2 ** len(halves_time), temporal_factor=2 ** sum(halves_time))


def _places(vae: Network, keys: Collection[str]) -> dict[str, Place]:
    """Map each autoencoder parameter to its key in a file with diffusers' names, or with Wan's as ComfyUI uses."""
    from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers

    places = vae_places(vae, keys)
    return convert_wan_vae_to_diffusers(places) if "conv1.weight" in places else places


def encode_video(vae: Network, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and standard deviation of a video's normalized latents. An image counts as one frame."""
    statistics = torch.tensor([vae.config.latents_mean, vae.config.latents_std], device=pixels.device)
    mean, std = statistics[..., None, None, None]
    return posterior(vae, pixels if pixels.ndim == 5 else pixels.unsqueeze(2), mean, 1 / std)


def _encode_image(vae: Network, pixels: Tensor) -> tuple[Tensor, Tensor]:
    mean, std = encode_video(vae, pixels)
    return mean.squeeze(2), std.squeeze(2)


def _tune(vae: Network, index: Config) -> None:
    replace_class(vae, QwenImageCausalConv3d, SingleFrameConv3d)
    for method, half in (("encode", vae.encoder), ("decode", vae.decoder)):
        wrap(vae, method, _require_one_frame)
        wrap(half, "forward", _without_cache)


QWEN_VAE = AutoencoderSpec(
    encode=_encode_image,
    file_keys=DECODER_KEYS,
    places=_places,
    tune=_tune,
    channels=lambda config: config.get("z_dim") or config["latent_channels"],
    tile_side=lambda vae: vae.tile_sample_min_height,
)


def tiny_autoencoder() -> Any:
    """Build Qwen-Image's autoencoder at a tiny size, with random weights."""
    vae = diffusers.AutoencoderKLQwenImage(
        base_dim=8, z_dim=4, dim_mult=[1, 1, 2], num_res_blocks=1, temperal_downsample=[False, True], **TINY_STATISTICS
    )
    vae.decoder.conv_out.weight.data *= 2  # A single frame meets only a third of each kernel, and would be too faint.
    return vae
