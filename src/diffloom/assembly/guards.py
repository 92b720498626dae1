"""Making each stock method of a loaded model work, or raise where it would mislead."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from torch import nn

from diffloom.io.logs import log
from diffloom.layers.layer import Layer
from diffloom.optimize.offload import Streamer
from diffloom.runtime.stock import Network, Pipeline
from diffloom.runtime.wrapping import forbid, wrap

_NEED_WHOLE_WEIGHTS = "save_pretrained", "load_ip_adapter", "load_textual_inversion", "fuse_qkv_projections"
_NEED_PLAIN_WEIGHTS = *_NEED_WHOLE_WEIGHTS, "fuse_lora", "enable_sequential_cpu_offload"
_STOCK_ADAPTER_LOADERS = "load_lora_adapter", "add_adapter"
_CHANGE_WEIGHTS = *_NEED_PLAIN_WEIGHTS, *_STOCK_ADAPTER_LOADERS


@dataclass
class Guards:
    networks: Mapping[str, Network]
    denoisers: Collection[str]
    streamers: Mapping[str, Streamer]
    option: str | None
    """The option that leaves the layers without plain weights."""
    is_split: bool
    is_packed: bool

    @property
    def has_plain_layers(self) -> bool:
        return not (self.is_split or self.option or self.is_packed or self.streamers)

    def on_networks(self) -> None:
        for name, network in self.networks.items():
            if self.is_packed:
                _unpack_before(network, _CHANGE_WEIGHTS, [network])
            self._on(network, [self.streamers[name]] if name in self.streamers else [])

    def on_pipeline(self, pipeline: Pipeline) -> None:
        if self.is_packed:
            others = [each for name, each in self.networks.items() if name not in self.denoisers]
            _unpack_before(pipeline, ["load_textual_inversion"], others)
            _unpack_before(pipeline, {*_CHANGE_WEIGHTS} - {"load_textual_inversion"}, list(self.networks.values()))
        self._on(pipeline, list(self.streamers.values()))

    def _on(self, owner: object, streamers: list[Streamer]) -> None:
        for streamer in streamers:  # If nobody asked for offloading, it must not break a program.
            for method in filter(functools.partial(hasattr, owner), _CHANGE_WEIGHTS):
                wrap(owner, method, streamer.stop)
        if self.is_split or self.option:
            forbid(owner, _STOCK_ADAPTER_LOADERS, "call load_lora_weights on the pipeline that diffloom.load returned")
        if self.option:
            forbid(
                owner,
                _NEED_PLAIN_WEIGHTS,
                f"with {self.option}, the layers do not hold their weights as ordinary tensors; "
                "load the model without that option",
            )
        if self.is_split:
            forbid(
                owner, _NEED_WHOLE_WEIGHTS, "this process holds only part of the model; load the model without a split"
            )
            forbid(
                owner,
                ("set_attn_processor", "set_attention_slice"),
                "the split relies on diffloom's attention; load the model without a split",
            )


def _unpack_before(owner: object, methods: Iterable[str], networks: Sequence[Network]) -> None:
    """Stock methods that read or replace weights give up the files' small form first."""
    for method in filter(functools.partial(hasattr, owner), methods):
        wrap(owner, method, functools.partial(_unpack_and_call, networks))


def _unpack_and_call(
    networks: Sequence[Network], method: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    layers = [each for network in networks for each in network.modules() if isinstance(each, Layer) and each.stored]
    if layers:
        log.warning(
            "this call needs ordinary tensors, so the fp8 or GGUF weights are unpacked, which takes more memory"
        )
    plain: WeakKeyDictionary[nn.Module, nn.Parameter] = WeakKeyDictionary()  # Tied layers share theirs.
    for layer in layers:
        assert layer.stored
        if layer.stored not in plain:
            plain[layer.stored] = nn.Parameter(layer.stored.rows(dtype=layer.weight.dtype), requires_grad=False)
        layer.weight, layer.stored = plain[layer.stored], None
    return method(*args, **kwargs)
