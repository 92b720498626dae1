"""The networks that a run trains, as one module that a strategy can wrap and fill block by block."""

import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from diffloom.assembly.builder import NetworkBuilder, open_weights
from diffloom.assembly.model import Model
from diffloom.assembly.plan import Plan
from diffloom.device.capabilities import TORCH_DTYPES
from diffloom.device.streams import has_graphs
from diffloom.io.storage import key_of
from diffloom.kernels.backends import choose_attention
from diffloom.optimize.compile import CompiledBlocks
from diffloom.optimize.precision import Cast
from diffloom.runtime.interface import Wrapper
from diffloom.runtime.stock import Network
from diffloom.runtime.wrapping import wrap
from diffloom.spec import Condition, TextEncoderSpec
from diffloom.split.group import Group
from diffloom.training.adapters import HELPER, RESULT, RunAdapters, read_merged
from diffloom.training.inputs.windows import Windows
from diffloom.training.replay import TrainingReplay
from diffloom.training.settings import Settings
from diffloom.training.video import held_denoisers
from diffloom.weights.networks import NetworkReader, empty_network


def trained_encoders(model: Model, settings: Settings) -> list[TextEncoderSpec]:
    """Return the text encoders that the run trains."""
    return [spec for spec in model.family.text_encoders if spec.is_trainable and settings.lora.text_encoder]


def trained_networks(model: Model, settings: Settings) -> dict[str, Network]:
    """Build the denoisers and the trained text encoders, without loading their weights.

    Their own parameters require gradients only if the run trains no adapter.
    """
    names = *held_denoisers(model, settings), *(encoder.name for encoder in trained_encoders(model, settings))
    return {name: empty_network(model.source, name).requires_grad_(not settings.trains_adapter) for name in names}


def may_replay(settings: Settings) -> bool:
    """Return whether the settings allow replaying steps as CUDA graphs. Sharded strategies communicate mid-pass."""
    return settings.trains_adapter and settings.parallel == "ddp" and settings.engine != "eager"


class TrainableModel(nn.Module):
    """The networks that a training step runs, with their adapters.

    They stay in evaluation mode, since torch's dropout would depend on how a batch is divided into micro-batches.
    """

    def __init__(
        self,
        model: Model,
        settings: Settings,
        learners: Mapping[str, float],
        device: torch.device,
        plan: Plan,
        *,
        must_compile: bool,
        replayable: bool,
    ) -> None:
        """Build the networks and their adapters. `fill_blocks` loads the weights later.

        `learners` has the name of each set of trained weights, with its factor on the learning rate.
        """
        super().__init__()
        self.model = model
        self.learners = learners
        self.device = device
        self._settings = settings
        self._plan = plan
        self._must_compile = must_compile
        self._dtype = TORCH_DTYPES[settings.dtype]
        self.encoders = trained_encoders(model, settings)
        self._tokenizers = {encoder.name: model.load_helper(encoder.tokenizer) for encoder in self.encoders}
        self.windows = Windows.of_captions(model, settings)
        self._readers: dict[str, NetworkReader] = {}
        self.merged = read_merged(model, settings)
        networks = trained_networks(model, settings)
        for name, network in networks.items():
            self.add_module(name, network)
            reader = settings.method != "scratch" and open_weights(model, name, network, updates=self.merged.get(name))
            if isinstance(reader, NetworkReader):
                self._readers[name] = reader
        self.adapters = RunAdapters(networks, model, settings, list(learners))
        if settings.helper_adapter:
            self.adapters.add_helper(settings.helper_adapter, self._dtype)
        self.shapes = {name: parameter.shape for name, parameter in self.trainable().items()}
        replays = has_graphs(device) and replayable and may_replay(settings)
        self.replay = TrainingReplay(device, self.adapters.switches, self.adapters.dropout) if replays else None
        self._prepare_networks()

    def _prepare_networks(self) -> None:
        self.eval()
        attend = choose_attention(None, self.device, self._dtype, trains=True)
        for denoiser in self.denoisers.values():  # Before FSDP gives the blocks other classes.
            self.model.family.denoiser.tuning.set_attention(denoiser, Group(), attend)
        for encoder in self.encoders:
            if self._settings.clip_skip and encoder.skip_layers:
                encoder.skip_layers(self.network(encoder.name), self._settings.clip_skip)
            if self._dtype != torch.float32:
                wrap(self.network(encoder.name), "forward", self._in_autocast)

    def _wrappers_of(self, denoiser: Network) -> list[Wrapper]:
        """List a denoiser's wrappers, the outermost first."""
        wrappers: list[Wrapper] = []
        if self.replay:
            wrappers.append(functools.partial(self.replay.run, denoiser))
        if self._dtype != torch.float32:
            wrappers.append(self._in_autocast)
        if self._dtype != torch.float32 or self.device.type == "cuda":
            wrappers.append(Cast(self.model.family.denoiser.interface, denoiser, self._dtype))
        return wrappers

    def _in_autocast(self, forward: Callable[..., object], *args: object, **kwargs: object) -> Any:
        with torch.autocast(self.device.type, self._dtype):
            return forward(*args, **kwargs)

    def network(self, name: str) -> Network:
        return cast(Network, self.get_submodule(name))

    @property
    def denoiser(self) -> Network:
        return self.network(self.model.family.denoiser.name)

    @property
    def denoisers(self) -> dict[str, Network]:
        return {name: self.network(name) for name in held_denoisers(self.model, self._settings)}

    @contextmanager
    def using(self, learner: str | None, *, with_helper: bool = True) -> Iterator[None]:
        """Within this context, turn on only the trained adapter named `learner`, or none of them if that is None."""
        before = [(switch, switch.is_on) for switch in self.adapters.switches.values()]
        for name, switch in self.adapters.switches.items():
            switch.is_on = with_helper if name == HELPER else name == learner
        try:
            yield
        finally:
            for switch, was_on in before:
                switch.is_on = was_on

    def trainable(self, learner: str | None = None) -> dict[str, nn.Parameter]:
        """Return the weights of one learner, or of all, by their names in checkpoints."""
        return {
            self.adapters.stored_name(name): parameter
            for name, parameter in self.named_parameters()
            if parameter.requires_grad and learner in (None, self.adapters.learner_of(name))
        }

    def groups(self, learner: str = RESULT) -> dict[float, list[nn.Parameter]]:
        """Return a learner's weights by their learning rate."""
        groups = defaultdict(list)
        for name, parameter in self.named_parameters():
            if parameter.requires_grad and self.adapters.learner_of(name) == learner:
                groups[self.adapters.learning_rate(name, self._settings) * self.learners[learner]].append(parameter)
        return groups

    def forward(self, work: Callable[[], Any]) -> Any:
        """Call `work`, a function that runs the networks, and return its result.

        Every use of the networks goes through here, since sharding strategies hook this call.
        """
        return work()

    def encode(self, captions: Sequence[str], windows: Windows | None = None) -> Condition:
        """Return the outputs of the text encoders that are being trained. `windows` defaults to the captions'."""
        windows = windows or self.windows
        condition: Condition = {}
        for encoder in self.encoders:
            network = self.network(encoder.name)
            condition |= windows.encode(self.model, encoder, network, self._tokenizers[encoder.name], captions)
        return windows.with_same_length(condition)

    def fill_blocks(self, restored: Callable[[str], Tensor] | None) -> Iterator[nn.Module]:
        """Give each block its weights and yield it, so that it can be sharded before the next is read.

        The whole module comes last. `restored` supplies the trained weights when a run resumes.
        """
        builders = {}
        for name, _ in self.named_children():
            network = self.network(name)
            supply = functools.partial(self._first_value, restored, name)
            builders[name] = builder = NetworkBuilder(
                self.model, name, network, self._readers.get(name), self._plan.components[name], self.device
            )
            for path in self.model.family.component(name).streamed_blocks(network):
                yield builder.fill(path, supply)
            builder.fill("", supply)
        yield self
        for builder in builders.values():
            # Sharded strategies flatten their tensors, which channels-last ones do not allow.
            builder.finish(channels_last=self._settings.parallel == "ddp")
        for name, denoiser in self.denoisers.items():
            if wrappers := self._wrappers_of(denoiser):  # As in generation, they are outside the family's own.
                self.model.family.denoiser.interface.wrap(denoiser, wrappers)
            self._wrap_blocks(builders[name])

    def _wrap_blocks(self, builder: NetworkBuilder) -> None:
        """Compile, offload and checkpoint a denoiser's blocks.

        They are wrapped from the inside out, so that recomputing a block fetches its weights and runs its graph again.
        """
        spec = self.model.family.denoiser
        denoiser = builder.network
        if self._settings.engine == "compile":
            # Buckets differ in size, and a block must be recomputed by the graph that first ran it.
            CompiledBlocks(spec.compiled_blocks(denoiser), {}, is_required=self._must_compile, dynamic=True)
        if builder.streamer:
            builder.streamer.install()
        if builder.streamer and self.replay:
            self.replay.streamers[denoiser] = builder.streamer
        for block in spec.streamed_blocks(denoiser) if self._settings.gradient_checkpointing else ():
            wrap(denoiser.get_submodule(block), "forward", _recomputed)

    def _first_value(
        self, restored: Callable[[str], Tensor] | None, component: str, own: str, shape: torch.Size
    ) -> Tensor:
        """Return the value with which a trained weight starts: restored, random, or the base model's."""
        name = f"{component}.{own}"
        stored = self.adapters.stored_name(name)
        if restored:
            return restored(stored)
        # Seeded by name, a value does not depend on the order in which blocks are filled.
        generator = torch.Generator().manual_seed(int(key_of(self._settings.seed, stored)[:15], 16))
        if self._settings.method == "scratch":
            module = self.get_submodule(name.rpartition(".")[0])
            is_centred = isinstance(module, self.model.family.denoiser.zero_centred_norms)
            return torch.zeros(shape) if is_centred else _fresh_value(module, name, shape, generator)
        if self._settings.trains_adapter:
            return self.adapters.first_value(name, generator, functools.partial(self._read, dtype=self._dtype))
        return self._read(name, torch.float32)

    def _read(self, name: str, dtype: torch.dtype) -> Tensor:
        component, _, parameter = name.partition(".")
        return self._readers[component].read(parameter, dtype)


def _recomputed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a block with gradient checkpointing."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # Recomputing stops early by an exception, which the callbacks of torch's stream sanitizer would swallow.
    early_stop = "torch.cuda._sanitizer" not in sys.modules
    return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, early_stop=early_stop, **kwargs)


def _fresh_value(module: nn.Module, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    """Sample an untrained weight from the distribution that the stock constructor uses."""
    if isinstance(module, nn.Linear | nn.Conv2d | nn.Conv3d):
        bound = module.weight.shape[1:].numel() ** -0.5
        return torch.empty(shape).uniform_(-bound, bound, generator=generator)
    if len(shape) == 1:
        return torch.full(shape, float(name.endswith(".weight")))
    return torch.randn(shape, generator=generator) * (1 if isinstance(module, nn.Embedding) else shape[-1] ** -0.5)
