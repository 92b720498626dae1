"""The networks that a run trains, as one module that a strategy can wrap and fill block by block."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from diffloom.assembly.model import Model
from diffloom.device.capabilities import TORCH_DTYPES
from diffloom.families.base import Condition
from diffloom.io.storage import key_of
from diffloom.kernels.backends import choose_attention
from diffloom.optimize.fused_lora import fuse_adapters
from diffloom.optimize.layers import tune_layers
from diffloom.optimize.offload import Schedule, Slot, Streamer
from diffloom.optimize.packed_layers import keep_packed, packed_layers
from diffloom.optimize.precision import Cast
from diffloom.optimize.storing import store
from diffloom.optimize.whole_blocks import WholeBlocks
from diffloom.runtime.wrapping import wrap
from diffloom.split.group import Group
from diffloom.training.adapters.helper import Helper
from diffloom.training.adapters.lokr import KroneckerAdapters
from diffloom.training.adapters.lora import LowRankAdapters, stored_name
from diffloom.training.inputs.windows import in_windows, same_length
from diffloom.training.settings import Settings
from diffloom.weights.adapters import is_adapters
from diffloom.weights.networks import NetworkReader, assign, empty_network


def add_adapters(
    networks: Mapping[str, nn.Module], model: Model, settings: Settings
) -> LowRankAdapters | KroneckerAdapters | None:
    kind = KroneckerAdapters if settings.method == "lokr" else LowRankAdapters
    return kind(networks, model, settings) if settings.trains_adapter else None


class Trainee(nn.Module):
    """It stays in evaluation mode, since dropout would make a result depend on the micro-batches."""

    def __init__(
        self, model: Model, settings: Settings, device: torch.device, schedule: Schedule, *, must_compile: bool
    ) -> None:
        super().__init__()
        self._must_compile = must_compile
        self.model, self._settings, self.device = model, settings, device
        self._dtype = TORCH_DTYPES[settings.dtype]
        family, source = model.family, model.source
        self.encoders = [each for each in family.text_encoders if each.lora_targets and settings.lora.text_encoder]
        self._tokenizers = {each.name: source.load_helper(each.tokenizer) for each in self.encoders}
        networks = {name: empty_network(source, name) for name in (family.denoiser, *self._tokenizers)}
        self._readers = {}
        for name, network in networks.items():
            self.add_module(name, network)
            if settings.method != "scratch":
                self._readers[name] = NetworkReader.of_whole(network, model.files_of(name))
        self._quantized = set(
            family.quantized_layers(family.denoiser, self.denoiser).values() if settings.quantize else ()
        )
        packed = packed_layers(self.denoiser, self._readers[family.denoiser]) if settings.keeps_packed else {}
        self._packed = {layer: path for path, layer in packed.items()}
        self._blocks = family.streamed_blocks(family.denoiser, self.denoiser)
        self._offloaded = {
            self.denoiser.get_submodule(path): path for path in schedule.offloaded.get(family.denoiser, ())
        }
        self._slots: dict[str, Slot] = {}
        self.adapters = add_adapters(networks, model, settings)
        helper = settings.helper_adapter
        self._helper = Helper(helper, model, self.denoiser, self._dtype) if helper else None
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(self.adapters is None or is_adapters(name))
        self.shapes = {name: parameter.shape for name, parameter in self.trainable().items()}
        self._prepare_networks()

    def _prepare_networks(self) -> None:
        self.eval()
        self.model.family.tune(self.denoiser, Group(), choose_attention(None, self.device, self._dtype, trains=True))
        for encoder in self.encoders:
            if self._settings.clip_skip and encoder.skip_layers:
                encoder.skip_layers(self.get_submodule(encoder.name), self._settings.clip_skip)
        if self._dtype != torch.float32 or self.device.type == "cuda":
            interface = self.model.family.interface
            interface.wrap(self.denoiser, [Cast(interface, self.denoiser, self._dtype)])
        for network in self.children() if self._dtype != torch.float32 else ():
            wrap(network, "forward", self._in_autocast)

    def _in_autocast(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(self.device.type, self._dtype):
            return forward(*args, **kwargs)

    @property
    def denoiser(self) -> Any:
        return self.get_submodule(self.model.family.denoiser)

    @contextmanager
    def without_helper(self) -> Iterator[None]:
        with ExitStack() as afterwards:
            if self._helper:
                self._helper.is_on = False
                afterwards.callback(setattr, self._helper, "is_on", True)
            yield

    def trainable(self) -> dict[str, nn.Parameter]:
        return {stored_name(name): each for name, each in self.named_parameters() if each.requires_grad}

    def groups(self) -> list[list[nn.Parameter]]:
        """The trainable weights in their order, with the text encoders' apart if they have their own rate."""
        weights, own = self.trainable(), f"{self.model.family.denoiser}."
        count = sum(name.startswith(own) or self._settings.lora.text_encoder_lr is None for name in weights)
        return list(filter(None, (list(weights.values())[:count], list(weights.values())[count:])))

    def forward(self, work: Callable[[], Any]) -> Any:
        """Engines gather weights around this call, so every use of the networks goes through it."""
        return work()

    def encode(self, captions: Sequence[str]) -> Condition:
        """The outputs of the text encoders that are being trained."""
        condition: Condition = {}
        for encoder in self.encoders:
            network, tokenizer = self.get_submodule(encoder.name), self._tokenizers[encoder.name]
            encode = in_windows(self.model.family, encoder, self._settings.data.max_tokens)
            condition |= encode(network, tokenizer, captions, self.model.source.index)
        return same_length(condition) if self._settings.data.max_tokens else condition

    def fill_blocks(self, restored: Callable[[str], Tensor] | None) -> Iterator[nn.Module]:
        """Give each block its weights and yield it, so that it can be sharded before the next is read.

        The whole module comes last. `restored` supplies trainable weights when a run resumes.
        """
        kinds = set(self.denoiser._no_split_modules)

        def is_block(module: nn.Module) -> bool:
            return type(module).__name__ in kinds

        innermost = [
            (name, module)
            for name, module in self.named_modules()
            if is_block(module) and sum(map(is_block, module.modules())) == 1
        ]
        for prefix, block in (*innermost, ("", self)):
            for name, empty in list(block.named_parameters(prefix)):
                if empty.is_meta:
                    assign(self, name, self._value(name, empty, restored).to(self.device))
            for name, buffer in list(block.named_buffers(prefix)):
                assign(self, name, buffer.to(self.device))
            yield block
        # Sharded strategies flatten their tensors, which channels-last ones do not allow.
        tune_layers(self, self.device, self.model.family.tuned_layers, channels_last=self._settings.parallel == "ddp")
        if self._settings.parallel == "ddp":
            fuse_adapters(self, self.device)
        self._wrap_blocks()

    def _value(self, name: str, empty: Tensor, restored: Callable[[str], Tensor] | None) -> Tensor:
        """It is empty for a weight that is packed, quantized or offloaded."""
        if restored and empty.requires_grad:
            return restored(stored_name(name))
        path, _, leaf = name.rpartition(".")
        layer = self.get_submodule(path)
        if leaf == "weight" and layer in self._packed:
            own, reader = self._packed[layer], self._readers[self.model.family.denoiser]
            self._slots |= keep_packed({own: layer}, reader, self.device, [own] * (layer in self._offloaded))
            return torch.empty((0,) * empty.ndim, dtype=self._dtype)
        if leaf != "weight" or not (layer in self._quantized or layer in self._offloaded):
            return self._first_value(name, empty)
        read, method = (
            functools.partial(self._read, stored_name(name), self._dtype),
            "stored" if layer in self._quantized else None,
        )
        if slot := store(layer, read, self.device, method, is_offloaded=layer in self._offloaded):  # type: ignore[arg-type]
            self._slots[self._offloaded[layer]] = slot
        return torch.empty((0,) * empty.ndim, dtype=self._dtype)

    def _wrap_blocks(self) -> None:
        """From the inside out, so that recomputing a block fetches its weights and runs its graph again."""
        family, settings = self.model.family, self._settings
        if settings.engine == "compile":
            # Buckets differ in size, and a block must be recomputed by the graph that first ran it.
            blocks = family.transformer_blocks(self.denoiser)
            WholeBlocks(blocks, {}, is_required=self._must_compile, dynamic=True)
        if self._slots:
            Streamer(self.denoiser, self._slots, self._blocks, (), self.device).install()
        for block in self._blocks if settings.gradient_checkpointing else ():
            wrap(self.denoiser.get_submodule(block), "forward", _recomputed)

    def _first_value(self, name: str, empty: Tensor) -> Tensor:
        # Seeded by name, a value does not depend on the order in which blocks are filled.
        generator = torch.Generator().manual_seed(int(key_of(self._settings.seed, stored_name(name))[:15], 16))
        if self._settings.method == "scratch":
            module = self.get_submodule(name.rpartition(".")[0])
            is_centred = isinstance(module, self.model.family.zero_centred_norms)
            return torch.zeros(empty.shape) if is_centred else _fresh_value(module, name, empty.shape, generator)
        if self.adapters and empty.requires_grad:
            base = functools.partial(self._read, dtype=self._dtype)
            return self.adapters.first_value(stored_name(name), empty.shape, base, generator)
        return self._read(stored_name(name), torch.float32 if empty.requires_grad else self._dtype)

    def _read(self, name: str, dtype: torch.dtype) -> Tensor:
        component, _, parameter = name.partition(".")
        return self._readers[component].read(parameter, dtype)


def _recomputed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # Recomputing stops early by an exception, which the callbacks of torch's stream sanitizer would swallow.
    early_stop = "torch.cuda._sanitizer" not in sys.modules
    return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, early_stop=early_stop, **kwargs)


def _fresh_value(module: nn.Module, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    """The distributions that the stock constructors use."""
    if isinstance(module, nn.Linear | nn.Conv2d):
        bound = module.weight.shape[1:].numel() ** -0.5
        return torch.empty(shape).uniform_(-bound, bound, generator=generator)
    if len(shape) == 1:
        return torch.full(shape, float(name.endswith(".weight")))
    return torch.randn(shape, generator=generator) * (1 if isinstance(module, nn.Embedding) else shape[-1] ** -0.5)
