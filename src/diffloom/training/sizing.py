"""Estimating the memory and the time of a training run, from configs alone."""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from diffloom.assembly.model import Model
from diffloom.assembly.plan import Plan, Storage
from diffloom.device.capabilities import TORCH_DTYPES
from diffloom.layers.formats.base import Quantization
from diffloom.planning.allowances import allowances_of
from diffloom.planning.hardware import Hardware
from diffloom.planning.planner import Estimate
from diffloom.planning.profile import TRACED_FRAMES, ModelProfile
from diffloom.planning.residency import Footprint, layers_in
from diffloom.planning.speeds import COMPILING_SECONDS, Fusion, Speeds
from diffloom.planning.tracing import Trace, trace
from diffloom.runtime.interface import map_inputs
from diffloom.runtime.stock import Network
from diffloom.training.adapters import RunAdapters
from diffloom.training.objective import objective_class
from diffloom.training.optimizers import state_per_weight
from diffloom.training.placement import resident_training_plan
from diffloom.training.samples import sample_prompt
from diffloom.training.settings import Settings
from diffloom.training.trainable import may_replay, trained_encoders, trained_networks
from diffloom.training.video import held_denoisers, longest_video, trained_denoisers

# An accelerator's autocast computes norms in fp32, and keeps that. For CUDA, the trace counts it.
_AUTOCAST = 1.3
# Memory traffic and attention work, as factors on those of a plain forward pass.
_AUTOCAST_TRAFFIC = 1.7
_BACKWARD_TRAFFIC = 2
_BACKWARD_ATTENTION = 2.5
# The seconds of Python for one layer and its neighbours in a forward pass, and the share that compiling leaves.
_LAUNCHING_A_LAYER = 2.5e-4
_COMPILED_LAUNCHING = 0.4


class Sizer:
    """Estimates the memory and time of the variants of one run, which share its model, adapter and resolution."""

    def __init__(self, model: Model, settings: Settings, hardware: Hardware, *, has_priors: bool = False) -> None:
        self._model = model
        self._hardware = hardware
        self._profile = ModelProfile(model)
        self._objective = objective_class(settings)
        self._dtype = TORCH_DTYPES[hardware.dtype]
        self._slack = allowances_of(hardware.kind)
        self._is_cuda_autocast = hardware.kind == "cuda" and self._dtype != torch.float32
        stride = model.latent_space.stride
        self._side = max(1, round(settings.resolutions[-1] / stride)) * stride
        self._height = 2 * self._side if settings.data.references else self._side
        """The height that is traced. A reference image doubles the tokens."""
        self._windows = math.ceil((settings.data.token_limit or 1) / 75)
        self._examples = 2 * settings.batch_size if has_priors else settings.batch_size
        self._trained = [encoder.name for encoder in trained_encoders(model, settings)]
        self._frames = longest_video(settings)
        networks = trained_networks(model, settings)
        self._experts = trained_denoisers(model, settings)
        self._denoiser = self._experts[0]
        """The denoiser that is traced. Any other expert is built alike, and runs in passes of its own."""
        self._blocks = model.family.denoiser.streamed_blocks(networks[self._denoiser])
        RunAdapters(networks, model, settings, list(self._objective.learners(settings)))
        self._trainable = sum(weight.numel() for weight in nn.ModuleDict(networks).parameters() if weight.requires_grad)
        self._kept = {
            name: self._trace(name, network)
            for name, network in networks.items()
            if name in (self._denoiser, *self._trained)
        }
        self._step = self._profile.denoising(self._side, self._height, (), self._frames)

    def _trace(self, name: str, network: Network) -> Trace:
        """Run a network on the meta device with gradients, to learn which activations it keeps."""
        spec = self._model.family.denoiser
        if name != self._denoiser:
            tokens = torch.zeros(1, network.config.max_position_embeddings, dtype=torch.int64, device="meta")
            return trace(network, lambda: network(tokens), with_gradients=True)
        spec.tune(network, self._model.source.index)
        call = spec.blank_call(
            network.config, 1, *self._model.latent_space.sides(self._side, self._height, self._frames)
        )
        call = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), call)
        if self._is_cuda_autocast:
            call = map_inputs(Tensor.bfloat16, call, spec.interface.activations)
            nn.Module.to(network, torch.bfloat16)
        if self._windows > 1:
            call[spec.interface.text] = call[spec.interface.text].repeat(1, self._windows, 1)
        if self._trained:
            call[spec.interface.text].requires_grad_()
        return trace(network, lambda: network(**call), with_gradients=True, in_autocast=self._is_cuda_autocast)

    def _footprint(self, name: str, plan: Plan) -> Footprint:
        return self._profile.footprint(name, 1, self._hardware, plan.components[name])

    def estimate(self, settings: Settings) -> Estimate[Settings]:
        """Estimate the peak memory and the time of training with these settings.

        With `offload` and `max_memory`, as many blocks stay on the GPU as fit.
        """
        hardware = self._hardware
        name = self._denoiser
        plan = resident_training_plan(self._model, settings, hardware)
        own = self._footprint(name, plan)
        device_batch = math.ceil(self._examples / hardware.devices)
        micro_batch = min(settings.micro_batch_size or device_batch, device_batch)
        storage = self._profile.storage(name, 1, plan.components[name])
        forward, backward = self._seconds_by_block(
            settings, plan.components[name].quantization, storage, own, micro_batch
        )
        held = hardware.idle_bytes + self._weights_and_state(settings, plan, own) + own.unpacking
        in_arena = storage.in_arena(plan.components[name].quantization)
        held += self._slack.beside(own.total - own.size_of(part for part in own.parts if part[0] in in_arena))
        if in_arena:  # A matmul with gradients unpacks its whole layer.
            held += max(weight.numel() for weight in self._profile.denoiser.parameters()) * self._dtype.itemsize
        needs = {"steps": self._activations(settings, micro_batch)}
        if settings.sample.prompts:
            needs["samples"] = self._sampling(settings, plan)
        denoisers = held_denoisers(self._model, settings)
        held += (len(denoisers) - 1) * own.total
        spare = (hardware.memory - held - max(needs.values())) / len(denoisers)
        room = spare + own.size_of(own.parts) if settings.max_memory else 0
        streamed = own.to_stream(room, hardware, blocks_only=True) if settings.offload else set()
        held += len(denoisers) * (own.window(streamed, hardware) - own.size_of(streamed))
        offloaded, encoding = self._encoding(plan)
        forwards, backwards = self._objective.passes(settings)
        passes = math.ceil(device_batch / micro_batch) * len(self._experts)
        step = forwards * own.seconds(streamed, forward, hardware)
        step += backwards * own.seconds(streamed, backward, hardware)
        step = max(step, self._launching_seconds(settings, forwards, backwards))
        phases = {"encoding": round(encoding)} | {phase: round(held + need) for phase, need in needs.items()}
        compiling = 2 * COMPILING_SECONDS if settings.engine == "compile" else 0
        return Estimate(
            choice=settings,
            plans=[plan.offloading(offloaded | dict.fromkeys(denoisers, layers_in(streamed)))] * hardware.devices,
            peaks=[max(phases.values())] * hardware.devices,
            phases=phases,
            seconds=settings.steps * passes * step + compiling,
            host_bytes=len(denoisers) * own.size_of(streamed) if hardware.has_own_memory else 0,
            streamed_bytes=round((forwards + backwards) * passes * own.size_of(streamed)),
        )

    def _seconds_by_block(
        self, settings: Settings, quantization: Quantization | None, storage: Storage, own: Footprint, micro_batch: int
    ) -> tuple[dict[str, float], dict[str, float]]:
        """Return each block's seconds in a forward pass, and in a backward pass with any recomputing."""
        fusion: Fusion = "compiler" if settings.engine == "compile" else "none"
        traffic = _AUTOCAST_TRAFFIC if self._is_cuda_autocast else 1
        speeds = Speeds(self._hardware, self._profile.denoiser, quantization, storage, fusion, traffic)
        forward = speeds.by_block(self._step, self._step.work, 1, own.blocks, micro_batch)
        # The backward pass multiplies once for the inputs' gradients, and once more for those of trained weights.
        matmuls = 1 if settings.trains_adapter else 2
        work_back = {path: matmuls * amount for path, amount in self._step.work.items()}
        speeds = replace(speeds, traffic=_BACKWARD_TRAFFIC * traffic / matmuls)
        backward = speeds.by_block(self._step, work_back, _BACKWARD_ATTENTION, own.blocks, micro_batch)
        if settings.gradient_checkpointing:
            backward = {block: seconds + forward[block] for block, seconds in backward.items()}
        return forward, backward

    def _launching_seconds(self, settings: Settings, forwards: float, backwards: float) -> float:
        """Return how long Python takes to launch a micro-batch's passes on a GPU, unless they are replayed."""
        if not self._hardware.has_graphs or (self._objective.replayable and may_replay(settings)):
            return 0
        launched = forwards + backwards * (4 if settings.gradient_checkpointing else 2)
        share = _COMPILED_LAUNCHING if settings.engine == "compile" else 1
        return launched * len(self._step.work) * _LAUNCHING_A_LAYER * share

    def _weights_and_state(self, settings: Settings, plan: Plan, own: Footprint) -> float:
        """Return the bytes of one rank's weights, gradients and optimizer state."""
        ranks = self._hardware.devices
        parallel = settings.parallel
        trained = 4 * self._trainable
        weights: float = trained if settings.ema.decay is None else 2 * trained
        if settings.trains_adapter:
            weights += own.total + sum(self._footprint(name, plan).total for name in self._trained)
        gradients = trained if parallel in ("ddp", "zero1") else trained / ranks
        master_copies = 1 if parallel.startswith("zero") else 0
        state = trained * (state_per_weight(settings) + master_copies) / (1 if parallel == "ddp" else ranks)
        if parallel in ("fsdp", "zero3"):  # A block or two, and all that is outside them, are gathered.
            outside = own.total - own.size_of(own.in_blocks)
            widening = 1 if settings.trains_adapter else 2 * 4 / self._dtype.itemsize
            weights = weights / ranks + widening * (outside + 2 * max(map(own.size_of, own.blocks.values())))
        is_cast = not settings.trains_adapter and self._dtype != torch.float32 and not settings.gradient_checkpointing
        return weights + gradients + state + (own.total if is_cast else 0)

    def _activations(self, settings: Settings, micro_batch: int) -> float:
        """Return the bytes that a micro-batch keeps for its backward pass, and needs during that."""
        kept = sum(traced.kept for traced in self._kept.values())
        denoiser = self._kept[self._denoiser]
        if settings.gradient_checkpointing:
            within = [denoiser.kept_by[block] for block in self._blocks]
            kept = max(0, kept - sum(within)) + max(within) + sum(denoiser.outputs[block] for block in self._blocks)
        is_mixed = self._hardware.kind not in ("cpu", "cuda") and self._dtype != torch.float32
        return (
            (self._slack.kept * kept + self._slack.backward * self._step.peak)
            * micro_batch
            * self._dtype.itemsize
            * (_AUTOCAST if is_mixed else 1)
        )

    def _sampling(self, settings: Settings, plan: Plan) -> float:
        """Return the bytes that generating the largest sample needs, beyond the denoiser's weights."""
        prompts = (sample_prompt(self._model, settings, line=line).sampling for line in settings.sample.prompts)
        size = max(((sampling.width, sampling.height) for sampling in prompts), key=math.prod)
        decoding = self._slack.decoding * self._profile.decoding(*size, False).peak * self._itemsize(self._profile.vae)
        references = (
            (self._model.family.pipelines.reference_size(self._model.source, size),) if settings.data.references else ()
        )
        step = self._profile.denoising(*size, references, settings.sample.frames or self._frames)
        denoising = self._slack.step * 2 * step.peak * self._dtype.itemsize
        decoders = [name for spec in self._model.family.autoencoders.values() for name in (spec.name, *spec.companions)]
        return self._bytes_of(decoders, plan) + max(decoding, denoising)

    def _bytes_of(self, components: Iterable[str], plan: Plan) -> int:
        """Return the bytes of all the weights of those of these components that have any."""
        return sum(self._footprint(name, plan).total for name in components if name in self._model.source.networks)

    def _itemsize(self, name: str) -> int:
        return self._model.dtype_of(name, self._dtype).itemsize

    @functools.cached_property
    def _encoders(self) -> Mapping[str, Trace]:
        """The traces of the autoencoder's encoder and of the frozen text encoders."""
        vae = self._profile.share(self._profile.vae, 1).network
        time = [min(self._frames or 1, TRACED_FRAMES)] if self._model.latent_space.temporal_factor else []
        channels = 4 if self._model.family.autoencoder.has_alpha else 3
        pixels = torch.empty(1, channels, *time, self._side, self._side, device="meta")
        frozen = [spec.name for spec in self._model.family.text_encoders if spec.name not in self._trained]
        return {self._profile.vae: trace(vae, lambda: vae.encode(pixels))} | {
            name: self._profile.encoding(name) for name in frozen
        }

    def _encoding(self, plan: Plan) -> tuple[dict[str, set[str]], float]:
        """Return the layers of each encoder to offload, and the peak bytes of encoding. One is loaded at a time."""
        hardware = self._hardware
        companions = {spec.name: spec.companions for spec in self._model.family.text_encoders}
        offloaded = {}
        peak = 0.0
        for name, traced in self._encoders.items():
            own = self._footprint(name, plan)
            slack = self._slack.decoding if name == self._profile.vae else self._slack.encoding
            need = hardware.idle_bytes + own.fixed + own.unpacking + slack * traced.peak * self._itemsize(name)
            # Companions are not traced. Their weights' size again covers their activations.
            need += 2 * self._bytes_of(companions.get(name, ()), plan)
            streamed = set() if name == self._profile.vae else own.to_stream(hardware.memory - need, hardware)
            offloaded[name] = layers_in(streamed)
            peak = max(peak, need + own.size_of(own.parts.keys() - streamed) + own.window(streamed, hardware))
        return offloaded, peak
