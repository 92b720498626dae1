"""A baseline for training: a peft LoRA on a stock denoiser, trained as in diffusers' example scripts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import peft
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffloom.assembly.model import Model
from diffloom.baseline.stock import load_network
from diffloom.layers.layer import is_layer
from diffloom.runtime.stock import Network
from diffloom.spec import Condition, DenoiserSpec

LORA_RANK = 16
_TIMESTEPS = 1000


@dataclass(frozen=True)
class EncodedExample:
    """One encoded image with its encoded caption."""

    latents: Tensor
    condition: Condition
    sound: Tensor | None = None
    """The latents of a video's sound, if the model generates any."""


@torch.no_grad()
def encode_example(
    model: Model, caption: str, size: tuple[int, int], dtype: torch.dtype, device: torch.device, frames: int = 1
) -> EncodedExample:
    """Encode a caption and an image or video of seeded noise, with one network in memory at a time."""

    def load(name: str) -> Any:
        if name not in model.source.networks:
            return model.load_helper(name)
        return load_network(model, name, model.dtype_of(name, dtype), device)

    family = model.family
    width, height = size
    vae = load(family.autoencoder.name)
    channels = 4 if family.autoencoder.has_alpha else 3
    generator = torch.Generator().manual_seed(0)
    time = [frames] if frames > 1 else []
    pixels = torch.rand(1, channels, *time, height, width, generator=generator) * 2 - 1
    latents, _ = family.autoencoder.encode(vae, pixels.to(device, vae.dtype))
    del vae

    condition = {"frame": torch.tensor([[height, width, 0, 0, height, width]], dtype=torch.float32, device=device)}
    sound = None
    if fps := model.latent_space.fps:
        condition["fps"] = torch.tensor(fps)
        for spec in family.autoencoders.values():
            if spec.sample_rate:
                samples = round(frames / fps * spec.sample_rate(model.source.config_of(spec.name)))
                sound, _ = spec.encode(load(spec.name), torch.rand(1, 2, samples, generator=generator) - 0.5)
    for encoder in family.text_encoders:
        network = load(encoder.name)
        companions = {name: load(name) for name in encoder.companions}
        condition |= encoder.encode(network, load(encoder.tokenizer), [caption], model.source.index, **companions)
        del network, companions
    return EncodedExample(latents.float(), condition, sound)


def add_lora(denoiser: Network, spec: DenoiserSpec) -> list[nn.Parameter]:
    """Add a peft LoRA to the layers that diffloom adapts by default, and return its weights, which are in fp32."""
    denoiser.requires_grad_(False)
    endings = tuple(f".{target}" for target in spec.lora_targets)
    layers = [name for name, module in denoiser.named_modules() if is_layer(module) and f".{name}".endswith(endings)]
    peft.inject_adapter_in_model(peft.LoraConfig(r=LORA_RANK, lora_alpha=LORA_RANK, target_modules=layers), denoiser)
    weights = [weight for weight in denoiser.parameters() if weight.requires_grad]
    for weight in weights:
        weight.data = weight.data.float()
    return weights


def denoising_loss(model: Model, denoiser: Network, example: EncodedExample, noise: Tensor, level: float) -> Tensor:
    """Return the flow-matching loss at a noise level from 0 to 1. Other models use it too, since it costs the same."""
    clean = example.latents
    noisy = ((1 - level) * clean + level * noise).to(denoiser.dtype)
    time = torch.full((1,), level if model.family.flow else round(level * _TIMESTEPS), device=clean.device)
    predict: Any = model.family.denoiser.predict
    with torch.autocast(clean.device.type, noisy.dtype, enabled=noisy.dtype != torch.float32):
        if example.sound is None:
            return F.mse_loss(predict(denoiser, noisy, time.float(), example.condition).float(), noise - clean)
        sound_noise = torch.randn(example.sound.shape, generator=torch.Generator().manual_seed(0)).to(example.sound)
        noisy_sound = example.sound.lerp(sound_noise, level).to(denoiser.dtype)
        video, sound = predict(denoiser, (noisy, noisy_sound), time.float(), example.condition)
    return F.mse_loss(video.float(), noise - clean) + F.mse_loss(sound.float(), sound_noise - example.sound)


def training_steps(weights: Sequence[nn.Parameter], compute_loss: Callable[[], Tensor]) -> Iterator[float]:
    """Train endlessly with AdamW and gradient clipping, and yield the loss of each step."""
    optimizer = torch.optim.AdamW(weights, lr=1e-4)
    while True:
        loss = compute_loss()
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()
