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


@torch.no_grad()
def encode_example(
    model: Model, caption: str, size: tuple[int, int], dtype: torch.dtype, device: torch.device
) -> EncodedExample:
    """Encode a caption and an image of seeded noise, with one network in memory at a time."""

    def load(name: str) -> Any:
        if name not in model.source.networks:
            return model.load_helper(name)
        return load_network(model, name, model.dtype_of(name, dtype), device)

    family = model.family
    width, height = size
    vae = load(family.autoencoder.name)
    channels = 4 if family.autoencoder.has_alpha else 3
    pixels = torch.rand(1, channels, height, width, generator=torch.Generator().manual_seed(0)) * 2 - 1
    latents, _ = family.autoencoder.encode(vae, pixels.to(device, vae.dtype))
    del vae

    condition = {"frame": torch.tensor([[height, width, 0, 0, height, width]], dtype=torch.float32, device=device)}
    for encoder in family.text_encoders:
        network = load(encoder.name)
        companions = {name: load(name) for name in encoder.companions}
        condition |= encoder.encode(network, load(encoder.tokenizer), [caption], model.source.index, **companions)
        del network, companions
    return EncodedExample(latents.float(), condition)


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
    with torch.autocast(clean.device.type, noisy.dtype, enabled=noisy.dtype != torch.float32):
        prediction = model.family.denoiser.predict(denoiser, noisy, time.float(), example.condition)
    return F.mse_loss(prediction.float(), noise - clean)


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
