"""Sequence parallelism: each rank holds some of the tokens, and the layers that mix tokens communicate."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from diffloom.errors import DiffloomError, InputError
from diffloom.runtime.stock import Network
from diffloom.runtime.wrapping import wrap
from diffloom.split.group import Group


def require_enough(units: int, what: str, ranks: int) -> None:
    """Refuse an image that has fewer tokens or rows than there are ranks to divide them among."""
    if units < ranks:
        raise InputError(
            f"sequence={ranks} cannot divide an image of {units} {what}; use a larger size, or sequence={units}"
        )


class DividedTokens:
    """Sequence parallelism for a transformer, as in DeepSpeed-Ulysses (Jacobs et al. 2023).

    This object divides the tokens among the ranks. It is also the attention function, which exchanges them so that
    each rank attends over all tokens for some of the heads.

    Attention does not depend on the order of tokens, so each rank takes a share of the text's and of the image's.
    `dims` maps each argument that has an entry for each token to its token dimension. `streams` names the arguments
    that are the tokens themselves, with the image's last.
    """

    def __init__(self, group: Group, attend: Callable[..., Tensor]) -> None:
        self._group = group
        self._attend = attend
        self._token_counts: list[int] = []
        self._image_counts: list[int] = []

    def divide_inputs(self, denoiser: nn.Module, dims: Mapping[str, int], streams: Sequence[str] = ()) -> None:
        """Wrap the denoiser's `forward` so that it gets only this rank's share of the input tokens.

        This must be the innermost wrapper, since the others need all the tokens.
        """
        wrap(denoiser, "forward", functools.partial(self._with_own_inputs, dims, streams))

    def divide_at(self, blocks: Sequence[nn.Module], dims: Mapping[str, int], streams: Sequence[str]) -> None:
        """Divide the tokens as they enter the first of these blocks, and the other per-token inputs at every block."""
        others = {name: dim for name, dim in dims.items() if name not in streams}
        for block in blocks:
            own = (dims, streams) if block is blocks[0] else (others, ())
            names = tuple(inspect.signature(block.forward).parameters)
            block.register_forward_pre_hook(functools.partial(self._before_block, names, *own), with_kwargs=True)

    def gather_after(self, module: nn.Module) -> None:
        """Gather all ranks' image tokens from a module's output."""
        module.register_forward_hook(self._gather)

    def _with_own_inputs(self, dims: Any, streams: Any, forward: Callable[..., Any], /, **inputs: object) -> Any:
        return forward(**self._own_parts(inputs, dims, streams))

    def _before_block(self, names: Any, dims: Any, streams: Any, block: nn.Module, args: Any, kwargs: Any) -> Any:
        own = self._own_parts(dict(zip(names, args, strict=False)) | kwargs, dims, streams)
        return tuple(own[name] for name in names[: len(args)]), {name: own[name] for name in kwargs}

    def _own_parts(self, arguments: dict[str, Any], dims: Mapping[str, int], streams: Sequence[str]) -> dict[str, Any]:
        if lengths := [arguments[name].shape[dims[name]] for name in streams]:
            require_enough(lengths[-1], "tokens", self._group.size)
            counts = [self._group.lengths(length) for length in lengths]
            self._token_counts = [sum(of_rank) for of_rank in zip(*counts, strict=True)]
            self._image_counts = counts[-1]
        return arguments | {
            name: tree_map_only(Tensor, functools.partial(self._group.own_part, dim=dims[name]), arguments[name])
            for name in dims.keys() & arguments.keys()
        }

    def _gather(self, module: nn.Module, args: object, part: Tensor) -> Tensor:
        return self.gathered(part)

    def gathered(self, part: Tensor) -> Tensor:
        """Return all ranks' image tokens, given this rank's along dimension 1."""
        return self._group.concatenate(part, 1, self._image_counts)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        group = self._group
        batch, tokens = value.shape[:2]
        if mask is not None:
            if mask.shape != (batch, 1, 1, tokens):
                raise DiffloomError(
                    "a custom attention mask cannot be used with a sequence split; leave out one of them"
                )
            mask = group.concatenate(mask, 3, self._token_counts)
        return attend_across(group, self._token_counts, lambda *heads: self._attend(*heads, mask), query, key, value)


def attend_across(
    group: Group,
    token_counts: Sequence[int],
    attend: Callable[[Tensor, Tensor, Tensor], Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
) -> Tensor:
    """Run attention over all ranks' tokens, which `attend` gets in the order of the ranks, for this rank's heads."""
    batch, tokens, heads, width = value.shape
    head_counts = group.lengths(heads)
    together = torch.cat([query.to(value.dtype), key.to(value.dtype), value])
    shapes = [(3 * batch, count, head_counts[group.index], width) for count in token_counts]
    mixed = attend(*torch.cat(group.exchange(together.split(head_counts, 2), shapes), 1).chunk(3))
    shapes = [(batch, tokens, count, width) for count in head_counts]
    return torch.cat(group.exchange(mixed.split(list(token_counts), 1), shapes), 2)


def add_border_rows(group: Group, convolution: Network, args: tuple[Tensor]) -> Tensor:
    """Add each neighbouring rank's adjoining row of pixels to a 3×3 convolution's input. This is a pre-hook."""
    edges = group.concatenate(args[0][:, :, [0, -1]], 2, [2] * group.size).contiguous(memory_format=torch.channels_last)
    mine = 2 * group.index
    parts = edges[:, :, max(mine - 1, 0) : mine], args[0], edges[:, :, mine + 2 : mine + 3]
    return torch.cat([part for part in parts if part.numel()], 2)


def drop_border_rows(group: Group, convolution: Network, args: object, band: Tensor) -> Tensor:
    """Remove the rows that `add_border_rows` added from a convolution's output. This is a forward hook."""
    return band[:, :, int(group.index > 0) : band.shape[2] - (group.index < group.size - 1)]
