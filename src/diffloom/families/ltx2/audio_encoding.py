"""Encoding sound for training as LTX-2's own trainer does: a log-mel spectrogram, and then the audio autoencoder."""

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.audio_utils import mel_filter_bank

from diffloom.runtime.stock import Config, Network

_WINDOW = 1024
"""The samples in each frame of the spectrogram, which diffusers' config leaves out."""
_QUIETEST = 1e-5


def log_mel(config: Config, waveform: Tensor) -> Tensor:
    """Return the spectrogram of a waveform of [batch, channels, samples], as [batch, channels, time, mel bins].

    It has magnitudes, not powers, in Slaney's filters from 0 Hz to half the sample rate.
    """
    rate = config["sample_rate"]
    filters = mel_filter_bank(_WINDOW // 2 + 1, config["mel_bins"], 0, rate / 2, rate, "slaney", "slaney")
    # Mirroring the ends needs more than half a window, which the sound of a still may not have.
    waveform = F.pad(waveform, (0, max(0, _WINDOW // 2 + 1 - waveform.shape[-1])))
    window = torch.hann_window(_WINDOW)
    spectrum = torch.stft(waveform.flatten(0, 1), _WINDOW, config["mel_hop_length"], window=window, return_complex=True)
    mel = spectrum.abs().mT @ torch.from_numpy(filters).float()
    return mel.clamp(min=_QUIETEST).log().unflatten(0, waveform.shape[:2])


def encode_audio(vae: Network, waveform: Tensor) -> tuple[Tensor, Tensor]:
    """Return a waveform's normalised latents, as many as the pipeline generates in that time, and no deviation."""
    mel = log_mel(vae.config, waveform).to(vae.device, vae.dtype)
    samples_per_latent = vae.config.mel_hop_length * vae.temporal_compression_ratio
    length = max(1, round(waveform.shape[-1] / samples_per_latent))
    latents = vae.encode(mel).latent_dist.mode()[:, :, :length].float()
    by_channel_and_bin = latents.shape[1], 1, latents.shape[3]
    mean = vae.latents_mean.float().view(by_channel_and_bin)
    std = vae.latents_std.float().view(by_channel_and_bin)
    return (latents - mean) / std, torch.zeros_like(latents)
