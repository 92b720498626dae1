"""Tensor parallelism: layers divided by output or input channels (Shoeybi et al. 2019, Megatron-LM).

A column-parallel layer (some outputs) feeds a row-parallel one (some inputs), whose partial results are
summed. Shares are plain ranges, so heads and channels need not divide evenly.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from diffloom.io.slicing import Slice
from diffloom.layers.layer import as_layer
from diffloom.runtime.stock import Network
from diffloom.runtime.wrapping import wrap
from diffloom.split.group import Group

_HEADROOM = 256


def scaled(units: range, width: int) -> range:
    """Return the channels that a range of units, such as heads, covers when each is `width` channels wide."""
    return range(units.start * width, units.stop * width)


def shifted(channels: range, offset: int) -> range:
    """Return a range of channels moved by `offset`."""
    return range(channels.start + offset, channels.stop + offset)


def _gather(group: Group, width: int, output: Tensor) -> Tensor:
    return group.concatenate(output, -1, group.lengths(width))


def _gather_table(group: Group, width: int, table: nn.Module, ids: object, output: Tensor) -> Tensor:
    return _gather(group, width, output)


def _rms_norm_across_ranks(norm: Network, width: int, group: Group, stock: object, states: Tensor) -> Tensor:
    squares = group.sum(states.float().square().sum(-1, keepdim=True))
    return (states * torch.rsqrt(squares / width + norm.eps)).to(states.dtype) * norm.weight


class TensorSharder:
    """Shrinks the layers of a model without weights to one rank's tensor-parallel share.

    It records which slice of each checkpoint tensor the rank must then load.
    """

    def __init__(self, model: nn.Module, group: Group) -> None:
        self.group = group
        self.slices: dict[str, Slice] = {}
        self._names = {module: name for name, module in model.named_modules()}

    def share(self, units: int) -> range | None:
        """Return this rank's range of `units`, such as heads, or None if there are fewer units than ranks."""
        return self.group.share(units) if units >= self.group.size else None

    def channel_share(self, channels: int) -> range | None:
        """Return this rank's range of channels, in multiples of 8 where possible, which matmul hardware prefers."""
        width = 8 if channels % 8 == 0 and channels >= 64 * self.group.size else 1
        units = self.share(channels // width)
        return units and scaled(units, width)

    def column_parallel(self, layer: Network, *spans: range) -> None:
        """Keep only these output channels of a linear layer, a convolution or a norm on this rank."""
        self.keep(layer, "weight", 0, spans)
        self.keep(layer, "bias", 0, spans)
        count = sum(map(len, spans))
        if isinstance(layer, nn.Linear):
            layer.out_features = count
        elif isinstance(layer, nn.Conv2d):
            layer.out_channels = count
            if layer.groups > 1:
                layer.groups = layer.in_channels = count
        elif isinstance(layer, nn.GroupNorm):
            layer.num_groups = layer.num_groups * count // layer.num_channels
            layer.num_channels = count

    def row_parallel(self, layer: Network, *spans: range) -> None:
        """Keep only these input channels of a layer on this rank, and sum the layer's output over the ranks."""
        self.keep(layer, "weight", 1, spans)
        setattr(layer, "in_features" if isinstance(layer, nn.Linear) else "in_channels", sum(map(len, spans)))
        if self.group.index > 0:
            layer.bias = None  # The sum must hold the bias once.
        as_layer(layer).reduce = self.group.sum

    def gathered(self, layer: Network) -> None:
        """Divide a linear layer or an embedding by output channels, and gather its whole output on every rank."""
        width = layer.out_features if isinstance(layer, nn.Linear) else layer.embedding_dim
        channels = self.share(width)
        if channels is None:
            return
        if isinstance(layer, nn.Linear):
            self.column_parallel(layer, channels)
            as_layer(layer).reduce = functools.partial(_gather, self.group, width)
        else:  # A hook also suits the embedding classes that scale their output.
            self.keep(layer, "weight", 1, [channels])
            layer.register_forward_hook(functools.partial(_gather_table, self.group, width))

    def rms_norm(self, norm: Network, channels: range) -> None:
        """Divide an RMS norm that spans all heads, by summing its squares over the ranks."""
        wrap(norm, "forward", functools.partial(_rms_norm_across_ranks, norm, len(norm.weight), self.group))
        self.column_parallel(norm, channels)

    def keep(self, layer: nn.Module, parameter: str, dim: int, spans: Sequence[range]) -> None:
        """Shrink a layer's parameter, if it exists, to these ranges along `dim`, and record which slice to load."""
        whole = getattr(layer, parameter, None)
        if whole is None:
            return
        part = Slice(dim, tuple((span.start, span.stop) for span in spans))
        self.slices[f"{self._names[layer]}.{parameter}"] = part
        shape = list(whole.shape)
        shape[dim] = part.length
        setattr(layer, parameter, nn.Parameter(whole.new_empty(shape), requires_grad=False))


def sum_with_headroom(layer: Network) -> None:
    """Keep a row-parallel layer from overflowing fp16, by scaling its input and bias down and the whole sum up again.

    Otherwise one rank's partial sum may overflow upwards and another's downwards, which gives NaN.
    """
    as_layer(layer).headroom = _HEADROOM
    if layer.bias is not None:
        layer.bias.data /= _HEADROOM


def divide_feed_forward(sharder: TensorSharder, expanding: Sequence[Network], contracting: Network) -> None:
    """Divide a feed-forward block by hidden channels. A layer that fuses value and gate keeps its share of each."""
    hidden = contracting.weight.shape[1]
    channels = sharder.channel_share(hidden)
    if channels is None:
        return
    for layer in expanding:
        sharder.column_parallel(layer, *(shifted(channels, start) for start in range(0, len(layer.weight), hidden)))
    sharder.row_parallel(contracting, channels)


def divide_grouped_heads(
    sharder: TensorSharder, queries: Sequence[Network], keys: Sequence[Network], output: Network, width: int
) -> tuple[int, int] | None:
    """Divide grouped-query attention (Ainslie et al. 2023) by heads, each of which is `width` channels wide.

    Return this rank's numbers of query heads and key heads, or None if there are too few heads to divide.
    """
    heads = sharder.share(len(queries[0].weight) // width)
    if heads is None:
        return None
    per_key = len(queries[0].weight) // len(keys[0].weight)
    needed = [head // per_key for head in heads]
    # Attention wants equally many query heads on each key head. Failing that, each gets its own copy.
    is_even = len({needed.count(head) for head in needed}) == 1
    key_heads = sorted(set(needed)) if is_even else needed
    for layer in queries:
        sharder.column_parallel(layer, scaled(heads, width))
    for layer in keys:
        sharder.column_parallel(layer, *(scaled(range(head, head + 1), width) for head in key_heads))
    sharder.row_parallel(output, scaled(heads, width))
    return len(heads), len(key_heads)
