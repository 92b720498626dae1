"""The memory and time of a run, from configs alone."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from diffloom.assembly.model import Model
from diffloom.device.capabilities import TORCH_DTYPES
from diffloom.optimize.fused_lora import fuse_adapters
from diffloom.optimize.offload import Schedule
from diffloom.options import parse_size
from diffloom.planning.allowances import allowances_of
from diffloom.planning.hardware import Hardware
from diffloom.planning.profile import ModelProfile
from diffloom.planning.residency import Footprint, layers_in
from diffloom.planning.speeds import COMPILING_SECONDS, Speeds
from diffloom.planning.tracing import Trace, trace
from diffloom.runtime.interface import map_inputs
from diffloom.training.optimizers import state_per_weight
from diffloom.training.settings import Settings
from diffloom.training.trainee import add_adapters
from diffloom.weights.adapters import is_adapters
from diffloom.weights.networks import empty_network

# An accelerator's autocast computes norms in fp32, and keeps that. For CUDA, the trace counts it.
_AUTOCAST = 1.3


@dataclass(frozen=True)
class RunEstimate:
    settings: Settings
    schedule: Schedule
    phases: dict[str, int]
    """The peak while encoding, stepping, and drawing samples."""
    streamed_bytes: int
    """What a rank fetches in one step."""
    host_bytes: int
    seconds: float

    @property
    def peak(self) -> int:
        return max(self.phases.values())


class Sizer:
    """Estimates for the variants of one run, which share its model, adapter and resolution."""

    def __init__(self, model: Model, settings: Settings, hardware: Hardware, *, has_priors: bool = False) -> None:
        self._model, self._hardware, self._profile = model, hardware, ModelProfile(model)
        self._dtype, family, stride = TORCH_DTYPES[hardware.dtype], model.family, model.latent_space.stride
        self._slack = allowances_of(hardware.kind)
        self._is_cuda_autocast = hardware.kind == "cuda" and self._dtype != torch.float32
        self._side = max(1, round((settings.resolution or 0) / stride)) * stride
        self._height = self._side * (1 + bool(settings.data.references))
        """A reference brings as many tokens again."""
        self._windows = -(-(settings.data.max_tokens or 1) // 75)
        self._samples = settings.batch_size * (1 + has_priors)
        self._trained = [each.name for each in family.text_encoders if each.lora_targets and settings.lora.text_encoder]
        networks = {name: empty_network(model.source, name) for name in (family.denoiser, *self._trained)}
        self._blocks = family.streamed_blocks(family.denoiser, networks[family.denoiser])
        add_adapters(networks, model, settings)
        self._trainable = 0
        for name, weight in nn.ModuleDict(networks).named_parameters():
            self._trainable += (
                weight.requires_grad_(not settings.trains_adapter or is_adapters(name)).requires_grad * weight.numel()
            )
        self._kept = {name: self._trace(name, network) for name, network in networks.items()}
        self._step = self._profile.denoising(self._side, self._height)

    def _trace(self, name: str, network: Any) -> Trace:
        family = self._model.family
        if name != family.denoiser:
            tokens = torch.zeros(1, network.config.max_position_embeddings, dtype=torch.int64, device="meta")
            return trace(network, lambda: network(tokens), with_gradients=True)
        call = family.blank_call(network.config, 1, *self._model.latent_space.shape(self._side, self._height)[-2:])
        call = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), call)
        if self._is_cuda_autocast:
            call = map_inputs(Tensor.bfloat16, call, family.interface.activations)
            fuse_adapters(nn.Module.to(network, torch.bfloat16), torch.device("cuda"))
        if self._windows > 1:
            call[family.interface.text] = call[family.interface.text].repeat(1, self._windows, 1)
        if self._trained:
            call[family.interface.text].requires_grad_()
        return trace(network, lambda: network(**call), with_gradients=True, in_autocast=self._is_cuda_autocast)

    def _stays_packed(self, settings: Settings) -> bool:
        return settings.keeps_packed and self._model.is_packed(self._model.family.denoiser)

    def _footprint(self, name: str, settings: Settings | None = None) -> Footprint:
        method: Any = "stored" if settings and settings.quantize else None
        by_block = settings is not None or self._hardware.kind != "cpu"
        is_unpacked = settings is not None and not self._stays_packed(settings)
        return self._profile.footprint(name, 1, self._hardware, method, by_block, (), is_unpacked=is_unpacked)

    def estimate(self, settings: Settings) -> RunEstimate:
        """For settings that leave nothing open. With `offload` and a budget, as many blocks stay as fit."""
        hardware, name = self._hardware, self._model.family.denoiser
        own, mine = self._footprint(name, settings), math.ceil(self._samples / hardware.devices)
        rows = min(settings.micro_batch_size or mine, mine)
        quantized = self._model.family.quantized_layers(name, self._profile.denoiser)
        speeds = Speeds(hardware, "stored" if settings.quantize else None, quantized, settings.engine == "compile")
        forward = speeds.by_block(self._step, self._step.work, 1, own.blocks, rows)
        held = hardware.idle_bytes + self._weights_and_state(settings, own) + own.unpacking
        held += self._slack.beside(own.total)
        if self._stays_packed(settings):  # A product with gradients unpacks its whole layer.
            held += max(each.numel() for each in self._profile.denoiser.parameters()) * self._dtype.itemsize
        needs = {"steps": self._activations(settings, rows)} | (
            {"samples": self._sampling(settings)} if settings.sample.prompts else {}
        )
        room = hardware.memory - held + own.size_of(own.parts) - max(needs.values()) if settings.max_memory else 0
        streamed = own.to_stream(room, hardware, blocks_only=True) if settings.offload else set()
        held += own.window(streamed, hardware) - own.size_of(streamed)
        offloaded, encoding = self._encoding()
        # The backward pass multiplies once for the inputs' gradients, and once more for those of trained weights.
        times = 1 + (not settings.trains_adapter) + bool(settings.gradient_checkpointing)
        backward = {block: each * times for block, each in forward.items()}
        passes = math.ceil(mine / rows)
        step = passes * (own.seconds(streamed, forward, hardware) + own.seconds(streamed, backward, hardware))
        return RunEstimate(
            settings,
            Schedule(offloaded | {name: layers_in(streamed)}),
            {"encoding": round(encoding)} | {phase: round(held + need) for phase, need in needs.items()},
            2 * passes * own.size_of(streamed),
            own.size_of(streamed) * hardware.has_own_memory,
            settings.steps * step + 2 * COMPILING_SECONDS * (settings.engine == "compile"),
        )

    def _weights_and_state(self, settings: Settings, own: Footprint) -> float:
        ranks, parallel = self._hardware.devices, settings.parallel
        frozen: float = (
            own.total + sum(self._footprint(name).total for name in self._trained) if settings.trains_adapter else 0
        )
        each = 4 * self._trainable
        weights, gradients = (
            frozen + each * (1 + (settings.ema.decay is not None)),
            each / (ranks if parallel not in ("ddp", "zero1") else 1),
        )
        state = each * (state_per_weight(settings) + parallel.startswith("zero")) / (1 if parallel == "ddp" else ranks)
        if parallel in ("fsdp", "zero3"):  # A block or two, and all that is outside them, are gathered.
            outside = own.total - own.size_of(own.in_blocks)
            widening = 1 if settings.trains_adapter else 2 * 4 / self._dtype.itemsize
            weights = weights / ranks + widening * (outside + 2 * max(map(own.size_of, own.blocks.values())))
        is_cast = not settings.trains_adapter and self._dtype != torch.float32 and not settings.gradient_checkpointing
        return weights + gradients + state + own.total * is_cast

    def _activations(self, settings: Settings, rows: int) -> float:
        kept, denoiser = sum(each.kept for each in self._kept.values()), self._kept[self._model.family.denoiser]
        if settings.gradient_checkpointing:
            within = [denoiser.kept_by[block] for block in self._blocks]
            kept = max(0, kept - sum(within)) + max(within) + sum(denoiser.outputs[block] for block in self._blocks)
        is_mixed = self._hardware.kind not in ("cpu", "cuda") and self._dtype != torch.float32
        return (
            (self._slack.kept * kept + self._slack.backward * self._step.peak)
            * rows
            * self._dtype.itemsize
            * (_AUTOCAST if is_mixed else 1)
        )

    def _sampling(self, settings: Settings) -> float:
        size = parse_size(settings.sample.size) if settings.sample.size else (self._side, self._side)
        decoding = self._slack.decoding * self._profile.decoding(*size, False).peak * self._width("vae")
        references = (self._model.family.reference_size(self._model.source, size),) if settings.data.references else ()
        denoising = self._slack.step * 2 * self._profile.denoising(*size, references).peak * self._dtype.itemsize
        return self._footprint("vae").total + max(decoding, denoising)

    def _width(self, name: str) -> int:
        return self._model.dtype_of(name, self._dtype).itemsize

    @functools.cached_property
    def _encoders(self) -> Mapping[str, Trace]:
        vae = self._profile.share("vae", 1).network
        pixels = torch.empty(1, 3, *self._model.latent_space.frames, self._side, self._side, device="meta")
        frozen = [each.name for each in self._model.family.text_encoders if each.name not in self._trained]
        return {"vae": trace(vae, lambda: vae.encode(pixels))} | {name: self._profile.encoding(name) for name in frozen}

    def _encoding(self) -> tuple[dict[str, set[str]], float]:
        """One encoder is loaded at a time. What does not fit of a text encoder is streamed."""
        hardware, offloaded, peak = self._hardware, {}, 0.0
        for name, traced in self._encoders.items():
            own, slack = self._footprint(name), self._slack.decoding if name == "vae" else self._slack.encoding
            need = hardware.idle_bytes + own.fixed + own.unpacking + slack * traced.peak * self._width(name)
            streamed = set() if name == "vae" else own.to_stream(hardware.memory - need, hardware)
            offloaded[name] = layers_in(streamed)
            peak = max(peak, need + own.size_of(own.parts.keys() - streamed) + own.window(streamed, hardware))
        return offloaded, peak
