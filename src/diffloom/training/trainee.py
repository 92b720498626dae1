"""The networks that a run trains, as one module that a strategy can wrap and fill block by block."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from diffloom.assembly.model import Model
from diffloom.core.device import TORCH_DTYPES
from diffloom.core.options import AdapterChoice
from diffloom.core.storage import key_of
from diffloom.core.wrapping import wrap
from diffloom.families.base import Condition
from diffloom.kernels.dispatch import attend
from diffloom.optimize.fused_lora import fuse_adapters
from diffloom.optimize.layers import tune_layers
from diffloom.optimize.precision import Cast
from diffloom.optimize.quantize import quantizable, quantize
from diffloom.split.group import Group
from diffloom.training.lora import Adapters, stored_name
from diffloom.training.settings import Settings
from diffloom.weights.adapters import read_adapter
from diffloom.weights.networks import NetworkReader, assign, empty_network


class Trainee(nn.Module):
    """It stays in evaluation mode, since dropout would make a result depend on the micro-batches."""

    def __init__(self, model: Model, settings: Settings, device: torch.device) -> None:
        super().__init__()
        self.model, self._settings, self._device = model, settings, device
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
        quantized = quantizable(self.denoiser, family.blocks(self.denoiser)) if settings.quantize else {}
        self._quantized = set(quantized.values())
        self.adapters = None
        if settings.trains_adapter:
            init = settings.lora.init
            start = read_adapter(AdapterChoice.parse(init), model.adapter_target()) if init else None
            self.adapters = Adapters(networks, model, settings, start)
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(self.adapters is None or ".lora_" in name)
        self.shapes = {name: parameter.shape for name, parameter in self.trainable().items()}
        self._prepare_networks()

    def _prepare_networks(self) -> None:
        self.eval()
        self.model.family.tune(self.denoiser, Group(), self._device, attend)
        for encoder in self.encoders:
            if self._settings.clip_skip and encoder.skip_layers:
                encoder.skip_layers(self.get_submodule(encoder.name), self._settings.clip_skip)
        if self._settings.gradient_checkpointing:
            self.denoiser.enable_gradient_checkpointing()
        if self._dtype != torch.float32:
            interface = self.model.family.interface
            interface.wrap(self.denoiser, [Cast(interface, self.denoiser, self._dtype)])
            for network in self.children():
                wrap(network, "forward", self._in_autocast)

    def _in_autocast(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(self._device.type, self._dtype):
            return forward(*args, **kwargs)

    @property
    def denoiser(self) -> Any:
        return self.get_submodule(self.model.family.denoiser)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {stored_name(name): each for name, each in self.named_parameters() if each.requires_grad}

    def forward(self, work: Callable[[], Any]) -> Any:
        """Engines gather weights around this call, so every use of the networks goes through it."""
        return work()

    def encode(self, captions: Sequence[str]) -> Condition:
        """The outputs of the text encoders that are being trained."""
        condition: Condition = {}
        for encoder in self.encoders:
            network, tokenizer = self.get_submodule(encoder.name), self._tokenizers[encoder.name]
            condition |= encoder.encode(network, tokenizer, captions, self.model.source.index)
        return condition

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
                    if restored and empty.requires_grad:
                        value = restored(stored_name(name))
                    else:
                        value = self._first_value(name, empty)
                    path, _, leaf = name.rpartition(".")
                    if leaf == "weight" and (layer := self.get_submodule(path)) in self._quantized:
                        quantize(layer, value, self._device, integer_products=False)
                        value = value.new_empty((0,) * value.ndim)
                    assign(self, name, value.to(self._device))
            for name, buffer in list(block.named_buffers(prefix)):
                assign(self, name, buffer.to(self._device))
            yield block
        # Sharded strategies flatten their tensors, which channels-last ones do not allow.
        tune_layers(self, self._device, self.model.family.tuned_layers, channels_last=self._settings.parallel == "ddp")
        if self._settings.parallel == "ddp" and self._device.type == "cpu":
            fuse_adapters(self)

    def _first_value(self, name: str, empty: Tensor) -> Tensor:
        # Seeded by name, a value does not depend on the order in which blocks are filled.
        generator = torch.Generator().manual_seed(int(key_of(self._settings.seed, stored_name(name))[:15], 16))
        if self._settings.method == "scratch":
            return _fresh_value(self.get_submodule(name.rpartition(".")[0]), name, empty.shape, generator)
        if self.adapters and empty.requires_grad:
            base = functools.partial(self._read, dtype=self._dtype)
            return self.adapters.first_value(stored_name(name), empty.shape, base, generator)
        return self._read(stored_name(name), torch.float32 if empty.requires_grad else self._dtype)

    def _read(self, name: str, dtype: torch.dtype) -> Tensor:
        component, _, parameter = name.partition(".")
        return self._readers[component].read(parameter, dtype)


def _fresh_value(module: nn.Module, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    """The distributions that the stock constructors use."""
    if isinstance(module, nn.Linear | nn.Conv2d):
        bound = module.weight.shape[1:].numel() ** -0.5
        return torch.empty(shape).uniform_(-bound, bound, generator=generator)
    if len(shape) == 1:
        return torch.full(shape, float(name.endswith(".weight")))
    return torch.randn(shape, generator=generator) * (1 if isinstance(module, nn.Embedding) else shape[-1] ** -0.5)
