"""Making stock methods such as `save_pretrained` either work or raise on a quantized, offloaded or split model."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from torch import nn

from diffloom.io.logs import log
from diffloom.layers.layer import Layer, StoredWeight
from diffloom.optimize.offload import Streamer
from diffloom.runtime.stock import Network, Pipeline
from diffloom.runtime.wrapping import forbid, wrap_present

_NEED_WHOLE_WEIGHTS = "save_pretrained", "load_ip_adapter", "load_textual_inversion", "fuse_qkv_projections"
_NEED_PLAIN_WEIGHTS = *_NEED_WHOLE_WEIGHTS, "fuse_lora", "enable_sequential_cpu_offload"
_STOCK_LORA_LOADERS = "load_lora_adapter", "add_adapter"
_USE_WEIGHTS = *_NEED_PLAIN_WEIGHTS, *_STOCK_LORA_LOADERS


@dataclass
class Guards:
    """Wrap methods such as `save_pretrained` and `fuse_lora` on a model that is quantized, offloaded or split."""

    networks: Mapping[str, Network]
    denoisers: Collection[str]
    streamers: Mapping[str, Streamer]
    option: str | None
    """The user's option, such as `quantize`, because of which the layers lack ordinary weights."""
    is_split: bool
    is_packed: bool
    """Whether some weights stay in their file's smaller format."""
    has_own_attention: bool
    """Whether diffloom has installed its attention processors."""

    @property
    def has_plain_layers(self) -> bool:
        """Whether every layer holds its whole weight as an ordinary parameter."""
        return not (self.is_split or self.option or self.is_packed or self.streamers)

    def on_networks(self) -> None:
        """Wrap each network's stock methods that need ordinary weights, so that they either work or raise an error."""
        for name, network in self.networks.items():
            self._unpack_before(network, _USE_WEIGHTS, [network])
            self._guard(network, [self.streamers[name]] if name in self.streamers else [])

    def on_pipeline(self, pipeline: Pipeline) -> None:
        """Wrap a pipeline's stock methods that need ordinary weights, so that they either work or raise an error."""
        encoders = [network for name, network in self.networks.items() if name not in self.denoisers]
        self._unpack_before(pipeline, ["load_textual_inversion"], encoders)
        self._unpack_before(pipeline, {*_USE_WEIGHTS} - {"load_textual_inversion"}, [*self.networks.values()])
        self._guard(pipeline, self.streamers.values())

    def _unpack_before(self, owner: object, methods: Iterable[str], networks: list[Network]) -> None:
        """Wrap the named methods, so that they first dequantize the networks' fp8 or GGUF weights to parameters."""
        if self.is_packed:
            wrap_present(owner, methods, functools.partial(_unpack_and_call, networks))

    def _guard(self, owner: object, streamers: Iterable[Streamer]) -> None:
        for streamer in streamers:  # Offloading that the planner chose by itself must not break a program.
            wrap_present(owner, _USE_WEIGHTS, streamer.load_all_before)
        if self.is_split or self.option:
            forbid(owner, _STOCK_LORA_LOADERS, "call load_lora_weights on the pipeline that diffloom.load returned")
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
        if self.is_split and self.has_own_attention:
            forbid(
                owner,
                ("set_attn_processor", "set_attention_slice"),
                "the split relies on diffloom's attention; load the model without a split",
            )


def _unpack_and_call(
    networks: list[Network], method: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    layers = [layer for network in networks for layer in network.modules() if isinstance(layer, Layer) and layer.stored]
    if layers:
        log.warning(
            "this call needs ordinary tensors, so the fp8 or GGUF weights are unpacked, which takes more memory"
        )
    plain: WeakKeyDictionary[StoredWeight, nn.Parameter] = WeakKeyDictionary()  # Tied layers share their weight.
    for layer in layers:
        assert layer.stored
        if layer.stored not in plain:
            plain[layer.stored] = nn.Parameter(layer.stored.rows(dtype=layer.weight.dtype), requires_grad=False)
        layer.weight = plain[layer.stored]
        layer.stored = None
    return method(*args, **kwargs)
