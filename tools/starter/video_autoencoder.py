"""Training the video starter's autoencoder: 9 frames of 64 × 64 pixels to 3 × 4 × 4 × 32 latents."""

import copy
import random

import diffusers
import numpy as np
import torch
from clips import draw_for_autoencoder
from diffusers.models.autoencoders.autoencoder_kl_wan import WanResample, patchify, unpatchify
from muon import Muon
from tqdm import trange

STEPS, DECODER_STEPS, BATCH_SIZE, LR = 3600, 2000, 6, 4e-3
_PATCH, _CHANNELS = 4, 32
# The decoder learns to shrug off errors of this size, which the denoiser will make.
_LATENT_NOISE = 0.15


class _WholeClip(WanResample):
    """The stock layer changes the rate only if it is given one latent frame at a time, which is slow to train."""

    def forward(self, x, feat_cache=None, feat_idx=None):
        if self.mode == "upsample3d":
            pairs = self.time_conv(x[:, :, 1:]).unflatten(1, (2, -1))
            x = torch.cat([x[:, :, :1], pairs.movedim(1, 3).flatten(2, 3)], 2)
        x = super().forward(x)
        return torch.cat([x[:, :, :1], self.time_conv(x)], 2) if self.mode == "downsample3d" else x


def _network():
    return diffusers.AutoencoderKLWan(
        base_dim=24,
        decoder_base_dim=32,
        dim_mult=[1, 2, 2],
        num_res_blocks=1,
        temperal_downsample=[True, True],
        is_residual=True,
        z_dim=_CHANNELS,
        patch_size=_PATCH,
        in_channels=3 * _PATCH**2,
        out_channels=3 * _PATCH**2,
        scale_factor_spatial=4 * _PATCH,
    )


def _batch(glyphs, chance, size):
    clips = np.stack([np.stack(draw_for_autoencoder(glyphs, chance)) for _ in range(size)])
    return torch.from_numpy(clips).movedim(-1, 1) / 127.5 - 1


def _optimize(network, steps, losses):
    """`losses` returns a batch's error, and whatever else is to be kept small."""
    optimizer = Muon(network.parameters(), LR)
    for step in (bar := trange(steps, desc=type(network).__name__, mininterval=20)):
        optimizer.param_groups[0]["lr"] = LR * min((step + 1) / 30, 1 - step / steps)
        with torch.autocast("cpu", torch.bfloat16):
            error, more = losses()
        (error.square().mean() + more).backward()
        optimizer.step()
        optimizer.zero_grad()
        bar.set_postfix_str(f"PSNR {-10 * (error.detach().square().mean() / 4).log10():.1f} dB", refresh=False)


def _trainable(stock):
    network = copy.deepcopy(stock).requires_grad_()
    for module in network.modules():
        if type(module) is WanResample:
            module.__class__ = _WholeClip
    for weight in (each for each in network.parameters() if each.ndim == 5):
        weight.data = weight.data.contiguous(memory_format=torch.channels_last_3d)
    return network


def _encode(network, pixels):
    return network.quant_conv(network.encoder(patchify(pixels, _PATCH)))[:, :_CHANNELS].float()


def _decode(network, latents):
    noisy = latents + _LATENT_NOISE * torch.randn_like(latents)
    return unpatchify(network.decoder(network.post_quant_conv(noisy), first_chunk=True), _PATCH)


def train_autoencoder(glyphs):
    torch.manual_seed(0)
    stock, chance = _network().requires_grad_(False), random.Random(0)
    for name, weight in stock.named_parameters():
        if name.endswith("conv2.weight"):  # Blocks that start near the identity learn much sooner.
            weight *= 0.1
    network = _trainable(stock)

    def losses():
        latents = _encode(network, pixels := _batch(glyphs, chance, BATCH_SIZE))
        drift = latents.mean((0, 2, 3, 4)).square().mean() + (latents.square().mean() - 1).square()
        return _decode(network, latents) - pixels, 0.002 * drift

    _optimize(network, STEPS, losses)
    stock.load_state_dict(network.state_dict())
    # No variance was learnt, so every sample of the posterior should be its mean.
    stock.quant_conv.weight[_CHANNELS:], stock.quant_conv.bias[_CHANNELS:] = 0, -20
    latents = stock.encode(_batch(glyphs, chance, 128)).latent_dist.mean.movedim(1, 0).flatten(1)
    mean, spread = ([round(value, 4) for value in each.tolist()] for each in (latents.mean(1), latents.std(1)))
    stock.register_to_config(latents_mean=mean, latents_std=spread)
    return stock


def sharpen_decoder(stock, glyphs):
    """Go on with the decoder alone, whose steps are cheaper. The latents keep their meaning."""
    network, chance = _trainable(stock), random.Random(1)
    pixels = _batch(glyphs, chance, 2400)
    with torch.no_grad():
        latents = torch.cat([_encode(network, each) for each in pixels.split(16)])

    def losses():
        chosen = torch.randint(len(pixels), (BATCH_SIZE,))
        return _decode(network, latents[chosen]) - pixels[chosen], 0

    _optimize(network.decoder, DECODER_STEPS, losses)
    stock.decoder.load_state_dict(network.decoder.state_dict())
