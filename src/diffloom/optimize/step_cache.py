"""Reusing the denoiser's deep features while they barely change between steps. This changes the picture.

The features are those of DeepCache (Ma et al. 2023) in a UNet and of TeaCache (Liu et al. 2024) in a
transformer. Their drift is estimated as in EasyCache (Zhou et al. 2025), from the denoiser's inputs and
outputs, which every rank has.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from diffloom.core.wrapping import wrap

_MOST_REUSES_IN_A_ROW = 2

DeepLayers = Sequence[tuple[nn.Module, Callable[..., Any]]]
"""Consecutive modules, each with a function that gives something shaped like its output."""


def _by_row(values: Tensor, like: Tensor) -> Tensor:
    return values.to(like.device).view(-1, *[1] * (like.ndim - 1))


def _lengths(tensor: Tensor) -> Tensor:
    return tensor.flatten(1).norm(dim=1).cpu()


class _Drift:
    """For each row, how far the prediction has probably moved since it was last computed."""

    def __init__(self, latents: Tensor, prediction: Tensor) -> None:
        self._latents, self._prediction = latents, prediction
        self._gain = torch.full((len(latents),), torch.inf)
        self._reuses = torch.zeros(len(latents))
        # Guidance magnifies any difference in how the two branches of a picture are treated.
        self._is_paired = len(latents) % 2 == 0 and torch.equal(*latents.chunk(2))

    def is_below(self, threshold: float, latents: Tensor) -> Tensor:
        drift = self._gain * _lengths(latents - self._latents)
        drift = drift.view(2, -1).amax(0).repeat(2) if self._is_paired else drift
        return (drift < threshold) & (self._reuses < _MOST_REUSES_IN_A_ROW)

    def note(self, reused: Tensor, latents: Tensor, prediction: Tensor) -> None:
        change = _lengths(prediction - self._prediction) / _lengths(prediction)
        self._gain = torch.where(reused, self._gain, change / _lengths(latents - self._latents))
        self._reuses = (self._reuses + 1) * reused
        self._latents = torch.where(_by_row(reused, latents), self._latents, latents)
        self._prediction = torch.where(_by_row(reused, prediction), self._prediction, prediction)


class StepCache:
    """Each picture is judged by itself, so it does not depend on its batch or on the split.

    Args:
        is_residual: Whether the deep layers add to their input, so that only their addition is reused.
        own_rows: Which rows of a call this rank computes.
        agree: Gives every rank the first rank's verdict.
    """

    def __init__(
        self,
        denoiser: nn.Module,
        layers: DeepLayers,
        threshold: float,
        *,
        is_residual: bool,
        own_rows: Callable[[int], range],
        agree: Callable[[Tensor], Tensor],
    ) -> None:
        self._threshold, self._is_residual, self._own_rows, self._agree = threshold, is_residual, own_rows, agree
        self.reset()
        for index, (module, stand_in) in enumerate(layers):
            wrap(module, "forward", functools.partial(self._run_layer, module, stand_in, index, len(layers) - 1))
        wrap(denoiser, "forward", self._run_step)

    def reset(self) -> None:
        self._drift: _Drift | None = None
        self._latents: Tensor | None = None
        self._time, self._branch = -torch.inf, 0
        self._texts: dict[int, Tensor] = {}
        self._features: dict[tuple[int, int], Tensor] = {}

    def _run_step(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(forward).bind(*args, **kwargs).arguments
        latents, text = next(iter(arguments.values())).float(), arguments["encoder_hidden_states"]
        time = float(torch.as_tensor(arguments["timestep"]).flatten()[0])
        # FLUX.1 runs its second guidance branch as another call, which follows the verdict on the first.
        is_branch = time == self._time and self._latents is not None and torch.equal(latents, self._latents)
        branch = self._branch + 1 if is_branch else 0
        is_other_picture = time > self._time or (self._latents is not None and self._latents.shape != latents.shape)
        if is_other_picture or not torch.equal(self._texts.get(branch, text), text):
            self.reset()
            branch = 0
        if branch == 0:
            self._reused = self._agree(self._verdict(latents))
        elif branch not in self._texts:
            self._reused = torch.zeros_like(self._reused)
        self._latents, self._time, self._branch = latents.clone(), time, branch
        self._texts[branch], self._next_row = text.clone(), self._own_rows(len(latents)).start % len(latents)
        output = forward(*args, **kwargs)
        if branch == 0:
            seen = self._latents, tree_leaves(output)[0].to(torch.float32, copy=True)
            if self._drift is None:
                self._drift = _Drift(*seen)
            else:
                self._drift.note(self._reused, *seen)
        return output

    def _verdict(self, latents: Tensor) -> Tensor:
        if self._drift is None:
            return torch.zeros(len(latents), dtype=torch.bool)
        return self._drift.is_below(self._threshold, latents)

    def _run_layer(
        self,
        module: nn.Module,
        stand_in: Callable[..., Any],
        index: int,
        last: int,
        forward: Callable[..., Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if index == 0:  # Stages pass through the layers once for each row.
            self._input = tree_leaves(stand_in(module, *args, **kwargs))[-1]
            self._rows = slice(self._next_row, self._next_row + len(self._input))
            self._next_row = self._rows.stop
        reused = self._reused[self._rows]
        output = stand_in(module, *args, **kwargs) if reused.all() else forward(*args, **kwargs)
        if index < last:
            return output
        (*others, picture), packaging = tree_flatten(output)
        return tree_unflatten([*others, self._deep_output(reused, picture)], packaging)

    def _deep_output(self, reused: Tensor, computed: Tensor) -> Tensor:
        slot = self._branch, self._rows.start
        base = self._input.float() if self._is_residual else 0
        features = computed.float() - base
        if not reused.any():
            self._features[slot] = features
            return computed
        self._features[slot] = torch.where(_by_row(reused, computed), self._features[slot], features)
        return torch.where(_by_row(reused, computed), (base + self._features[slot]).to(computed.dtype), computed)
