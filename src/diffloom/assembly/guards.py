"""Making each stock method of a loaded model work, or raise where it would mislead."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from diffloom.optimize.offload import Streamer
from diffloom.optimize.packed_layers import unpack_before
from diffloom.runtime.wrapping import forbid, wrap

_NEED_WHOLE_WEIGHTS = "save_pretrained", "load_ip_adapter", "load_textual_inversion", "fuse_qkv_projections"
_NEED_PLAIN_WEIGHTS = *_NEED_WHOLE_WEIGHTS, "fuse_lora", "enable_sequential_cpu_offload"
_STOCK_ADAPTER_LOADERS = "load_lora_adapter", "add_adapter"
_CHANGE_WEIGHTS = *_NEED_PLAIN_WEIGHTS, *_STOCK_ADAPTER_LOADERS


@dataclass
class Guards:
    networks: Mapping[str, Any]
    denoiser: str
    streamers: Mapping[str, Streamer]
    option: str | None
    """The one that leaves the layers without plain weights."""
    is_split: bool
    is_packed: bool

    @property
    def has_plain_layers(self) -> bool:
        return not (self.is_split or self.option or self.is_packed or self.streamers)

    def on_networks(self) -> None:
        for name, network in self.networks.items():
            if self.is_packed:
                unpack_before(network, _CHANGE_WEIGHTS, [network])
            self._on(network, [self.streamers[name]] if name in self.streamers else [])

    def on_pipeline(self, pipeline: Any) -> None:
        if self.is_packed:
            others = [each for name, each in self.networks.items() if name != self.denoiser]
            unpack_before(pipeline, ["load_textual_inversion"], others)
            unpack_before(pipeline, {*_CHANGE_WEIGHTS} - {"load_textual_inversion"}, list(self.networks.values()))
        self._on(pipeline, list(self.streamers.values()))

    def _on(self, owner: Any, streamers: list[Streamer]) -> None:
        for streamer in streamers:  # If nobody asked for offloading, it must not break a program.
            for method in filter(functools.partial(hasattr, owner), _CHANGE_WEIGHTS):
                wrap(owner, method, streamer.stop)
        if self.is_split or self.option:
            forbid(owner, _STOCK_ADAPTER_LOADERS, "call load_lora_weights on the pipeline that diffloom.load returned")
        if self.option:
            forbid(owner, _NEED_PLAIN_WEIGHTS, f"with {self.option}, the layers hold no plain weights")
        if self.is_split:
            forbid(owner, _NEED_WHOLE_WEIGHTS, "this rank holds only part of the model")
            forbid(owner, ("set_attn_processor", "set_attention_slice"), "the split relies on diffloom's attention")
