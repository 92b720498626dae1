"""Training the starter's autoencoder: 64 × 64 pixels to 8 × 8 × 16 latents."""

import random

import diffusers
import numpy as np
import torch
from images import draw_for_autoencoder
from muon import Muon
from tqdm import trange

STEPS, BATCH_SIZE, LR = 2400, 8, 6e-3
# The decoder learns to shrug off errors of this size, which the denoiser will make.
_LATENT_NOISE = 0.15


def _batch(glyphs, chance, size):
    pixels = np.stack([draw_for_autoencoder(glyphs, chance) for _ in range(size)])
    return torch.from_numpy(pixels).movedim(-1, 1) / 127.5 - 1


def train_autoencoder(glyphs):
    torch.manual_seed(0)
    levels = {"block_out_channels": (32, 32, 64, 64), "qkv_multiscales": ((),) * 4}
    network = diffusers.AutoencoderDC(
        latent_channels=16,
        encoder_layers_per_block=(0, 1, 1, 1),
        decoder_layers_per_block=(0, 1, 1, 2),
        decoder_conv_act_fn="silu",
        **{f"{half}_{name}": value for half in ("encoder", "decoder") for name, value in levels.items()},
    )
    for name, weight in network.named_parameters():
        if name.endswith(".norm.weight"):  # Blocks that start near the identity learn much sooner.
            weight.data.fill_(0.1)
    torch.nn.Module.to(network, memory_format=torch.channels_last)
    optimizer, chance = Muon(network.parameters(), LR), random.Random(0)
    for step in (bar := trange(STEPS, desc="autoencoder", mininterval=20)):
        optimizer.param_groups[0]["lr"] = LR * min((step + 1) / 30, 1 - step / STEPS)
        pixels = _batch(glyphs, chance, BATCH_SIZE)
        latents = network.encoder(pixels)
        error = network.decoder(latents + _LATENT_NOISE * torch.randn_like(latents)) - pixels
        drift = latents.mean((0, 2, 3)).square().mean() + (latents.square().mean() - 1).square()
        (error.square().mean() * 4 + error.abs().mean() + 0.02 * drift).backward()
        optimizer.step()
        optimizer.zero_grad()
        bar.set_postfix_str(f"PSNR {-10 * (error.detach().square().mean() / 4).log10():.1f} dB", refresh=False)
    with torch.no_grad():
        network.register_to_config(
            scaling_factor=round(1 / network.encoder(_batch(glyphs, chance, 256)).std().item(), 4)
        )
    return torch.nn.Module.to(network, memory_format=torch.contiguous_format)
