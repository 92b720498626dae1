"""Reusing the denoiser's deep features while they barely change between steps. This changes the image.

The features are those of DeepCache (Ma et al. 2023) in a UNet and of TeaCache (Liu et al. 2024) in a
transformer. Their drift is estimated as in EasyCache (Zhou et al. 2025), from the denoiser's inputs and
outputs, which every rank has.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from diffloom.runtime import calls
from diffloom.runtime.interface import DenoiserInterface, Forward, Inputs, Prediction
from diffloom.runtime.wrapping import wrap

_MOST_REUSES_IN_A_ROW = 2

DeepLayers = Sequence[tuple[nn.Module, Callable[..., Any]]]
"""Consecutive modules, each with a function that gives something shaped like its output."""


def _by_row(values: Tensor, like: Tensor) -> Tensor:
    return values.to(like.device).view(-1, *[1] * (like.ndim - 1))


def _lengths(tensor: Tensor) -> Tensor:
    return tensor.flatten(1).norm(dim=1).cpu()


class _Drift:
    """An estimate, for each batch entry, of how far the prediction has moved since it was last computed."""

    def __init__(self, latents: Tensor, prediction: Prediction) -> None:
        self._latents = latents
        self._streams = [stream.to(torch.float32, copy=True) for stream in tree_leaves(prediction)]
        self._gain = torch.full((len(latents),), torch.inf)
        self._reuses = torch.zeros(len(latents))

    def is_below(self, threshold: float, latents: Tensor, branches: int) -> Tensor:
        # Guidance magnifies any difference in how the branches of an image are treated.
        drift = (self._gain * _lengths(latents - self._latents)).view(branches, -1).amax(0).repeat(branches)
        return (drift < threshold) & (self._reuses < _MOST_REUSES_IN_A_ROW)

    def note(self, reused: Tensor, latents: Tensor, prediction: Prediction) -> None:
        """Learn from a step's prediction. Of several streams, such as video and sound, the fastest moving counts."""
        pairs = [(new.float(), old) for new, old in zip(tree_leaves(prediction), self._streams, strict=True)]
        change = torch.stack([_lengths(new - old) / _lengths(new) for new, old in pairs]).amax(0)
        self._gain = torch.where(reused, self._gain, change / _lengths(latents - self._latents))
        self._reuses = (self._reuses + 1) * reused
        self._latents = torch.where(_by_row(reused, latents), self._latents, latents)
        self._streams = [torch.where(_by_row(reused, new), old, new) for new, old in pairs]


class _State:
    """The step cache's state for one pipeline call: the cached features, and which batch entries reuse them."""

    def __init__(self, shape: torch.Size) -> None:
        self.shape = shape
        self.branch = 0
        self.reused = torch.zeros(shape[0], dtype=torch.bool)
        self.drift: _Drift | None = None
        self.features: dict[int, dict[tuple[int, int], Tensor]] = {}
        """The cached features, by the denoiser's call within a step, and then by stream and batch entry."""


class StepCache:
    """A wrapper that skips the denoiser's deep layers in steps where their output would barely change.

    It decides for each image separately, so that an image depends neither on its batch nor on the split.

    Args:
        is_residual: Whether the deep layers add to their input, so that only their addition is reused.
        text_is_last: Whether any text tokens follow the image's in those layers, instead of leading them.
        agree: Broadcasts the first rank's decision to all ranks.
    """

    def __init__(
        self,
        interface: DenoiserInterface,
        layers: DeepLayers,
        threshold: float,
        *,
        is_residual: bool,
        agree: Callable[[Tensor], Tensor],
        text_is_last: bool = False,
    ) -> None:
        self._interface = interface
        self._threshold = threshold
        self._is_residual = is_residual
        self._agree = agree
        self._layers = layers
        self._text_is_last = text_is_last
        for index, (module, _) in enumerate(layers):
            wrap(module, "forward", functools.partial(self._run_layer, index))

    def __call__(self, forward: Forward, inputs: Inputs) -> Prediction:
        if (call := calls.current()) is None or call.loop is None:
            warnings.warn("the step cache works only in a stock pipeline's loop, without torch.compile", stacklevel=1)
            return forward(inputs)
        latents = self._interface.as_batch(inputs[self._interface.latents]).to(torch.float32, copy=True)
        sides = slice(1 if call.turn else 0, None)  # A further kind of guidance may run only one of the branches.
        if self not in call.caches or call.caches[self].shape[sides] != latents.shape[sides]:
            call.caches[self] = _State(latents.shape)
        state = call.caches[self]
        # A branch that comes as a call of its own follows the verdict on the first.
        state.branch = call.turn
        if state.branch not in state.features:
            state.features[state.branch] = {}
            state.reused = torch.zeros_like(state.reused)
        elif state.branch == 0:
            state.reused = self._agree(state.drift.is_below(self._threshold, latents, call.count_branches() or 1))
        call.reused = tuple(state.reused[: len(latents)].tolist())
        prediction = forward(inputs)
        if state.branch == 0 and state.drift is None:
            state.drift = _Drift(latents, prediction)
        elif state.branch == 0:
            state.drift.note(state.reused, latents, prediction)
        return prediction

    def _run_layer(self, index: int, forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        if (call := calls.current()) is None or call.rows is None or not (call.owners or self in call.caches):
            return forward(*args, **kwargs)
        owners = (call.owners[row] if call.owners else (call, row) for row in call.rows)
        rows = [(owner.caches[self], row) for owner, row in owners]
        module, stand_in = self._layers[index]
        if index == 0:
            call.caches[self, "input"] = tree_leaves(stand_in(module, *args, **kwargs))[-self._interface.predictions :]
        reused = [bool(state.reused[row]) for state, row in rows]
        output = stand_in(module, *args, **kwargs) if all(reused) else forward(*args, **kwargs)
        if index < len(self._layers) - 1:
            return output
        leaves, packaging = tree_flatten(output)
        for stream, deep_input in enumerate(reversed(call.caches.pop((self, "input"))), 1):
            leaves[-stream] = self._keep_or_restore(call, rows, stream, deep_input, leaves[-stream])
        return tree_unflatten(leaves, packaging)

    def _keep_or_restore(
        self, call: calls.Call, rows: Sequence[tuple[_State, int]], stream: int, deep_input: Tensor, computed: Tensor
    ) -> Tensor:
        """Keep one stream's features for the batch entries that were computed, and restore those of the others."""
        reused = [bool(state.reused[row]) for state, row in rows]
        base = self._as_long_as(computed, deep_input.float()) if self._is_residual else 0
        features = computed.float() - base
        for place, (state, row) in enumerate(rows):
            kept = state.features[state.branch]
            key = stream, row
            if reused[place]:
                features[place] = self._as_long_as(features, kept[key][None])[0]
            elif call.is_replayed and key in kept:  # A graph reads and writes them where they were when recorded.
                kept[key].copy_(features[place])
            else:
                kept[key] = features[place]
        if not any(reused):
            return computed
        restored = (base + features).to(computed.dtype)
        for place, is_reused in enumerate(reused):
            if not is_reused:
                restored[place] = computed[place]
        return restored

    def _as_long_as(self, like: Tensor, tokens: Tensor) -> Tensor:
        """Pad or cut the text tokens to the length of `like`. Nothing reads their values afterwards."""
        more = like.shape[1] - tokens.shape[1]
        return F.pad(tokens, (0, 0, 0, more) if self._text_is_last else (0, 0, more, 0)) if more else tokens
