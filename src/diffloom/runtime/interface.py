"""What a family declares about its denoiser and its latents. Splits, caches and casts read nothing else."""

import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from diffloom.runtime import calls
from diffloom.runtime.loops import denoising
from diffloom.runtime.wrapping import wrap

Inputs = dict[str, Any]
Forward = Callable[[Inputs], Tensor]
Wrapper = Callable[[Forward, Inputs], Tensor]
"""It takes the denoiser's arguments by name, and returns the prediction with one row for each of their rows."""


@dataclass(frozen=True)
class DenoiserInterface:
    """The denoiser's arguments that have rows, by kind. Any other is the same for all rows."""

    latents: str
    time: str
    text: str
    output: type
    embeddings: tuple[str, ...] = ()
    """Further conditions that take the denoiser's dtype."""
    exact: tuple[str, ...] = ()
    """Conditions that a half type would round, such as sizes and masks."""
    control: tuple[str, ...] = ()
    """What a control network has computed from the latents."""
    branches: Literal["batch", "calls"] = "batch"
    """Whether the two guidance branches come as one batch, or as one call each."""
    rows_are_lists: bool = False
    """Whether latents, text and the prediction are lists with a tensor for each row."""
    listed: tuple[str, ...] = ()
    """Further lists with an entry for each row."""
    text_mask: str | None = None
    """Which of `exact` hides padding, if texts of different lengths can share a call."""

    @property
    def activations(self) -> tuple[str, ...]:
        return self.latents, self.text, *self.embeddings, *self.control

    @property
    def lists(self) -> tuple[str, ...]:
        return *self.listed, *(self.latents, self.text) * self.rows_are_lists

    def rows(self, inputs: Inputs) -> int:
        return len(inputs[self.latents])

    def as_batch(self, latents: Any) -> Tensor:
        return torch.stack(latents) if self.rows_are_lists else latents

    def predict_rows(self, forward: Forward, inputs: Inputs, rows: range) -> Tensor:
        count, part = self.rows(inputs), slice(rows.start, rows.stop)
        # A time or condition may also be one value for all rows.
        taken = map_inputs(
            lambda tensor: tensor[part] if tensor.shape[:1] == (count,) else tensor,
            inputs,
            (*self.activations, self.time, *self.exact),
        )
        taken |= {name: inputs[name][part] for name in self.lists if len(inputs.get(name) or ()) == count}
        call = calls.current() or calls.Call()
        outer, call.rows = call.rows, call.rows and call.rows[part]
        try:
            return forward(taken)
        finally:
            call.rows = outer

    def predict_row_by_row(self, forward: Forward, inputs: Inputs) -> Tensor:
        return torch.cat([self.predict_rows(forward, inputs, range(row, row + 1)) for row in range(self.rows(inputs))])

    def wrap(self, denoiser: nn.Module, wrappers: Iterable[Wrapper]) -> None:
        """Install wrappers, outermost first. `denoiser.forward.wrappers` lists them afterwards."""
        names = tuple(inspect.signature(denoiser.forward).parameters)
        wrap(denoiser, "forward", functools.partial(self._enter, names), *wrappers, self._call_stock)

    def _enter(self, names: tuple[str, ...], forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        inputs = dict(zip(names, args, strict=False)) | kwargs
        as_class = inputs.pop("return_dict", True)
        if torch.compiler.is_compiling():
            prediction = forward(inputs)
        else:
            with denoising(inputs[self.latents], stacks_branches=self.branches == "batch"):
                prediction = forward(inputs)
        result = list(prediction) if self.rows_are_lists else prediction
        return self.output(result) if as_class else (result,)

    def _call_stock(self, forward: Callable[..., Any], inputs: Inputs) -> Tensor:
        return self.as_batch(forward(**inputs, return_dict=False)[0])


def map_inputs(function: Callable[[Tensor], Tensor], inputs: Inputs, names: Iterable[str]) -> Inputs:
    return inputs | {name: tree_map_only(Tensor, function, inputs[name]) for name in names if name in inputs}


@dataclass(frozen=True)
class LatentSpace:
    """How images map to latents. Lengths are in pixels."""

    channels: int
    """What the denoiser needs of an autoencoder."""
    factor: int
    """The pixels per position of the latents."""
    stride: int
    """The pixels per position at the denoiser's coarsest level."""
    multiple: int
    """What the stock pipeline needs each side to be a multiple of."""
    native_side: int
    temporal_factor: int | None = None
    """The frames per latent frame after the first, if the autoencoder's tensors have a time axis."""
    native_frames: int = 1
    """More than 1 for a video model, whose denoiser has a time axis too."""
    fps: int | None = None
    """The frames a second that a video model has learnt."""
    native_size: tuple[int, int] | None = None
    """The usual width and height, if that is not a square."""

    @property
    def is_video(self) -> bool:
        return self.native_frames > 1

    def nearest_frames(self, frames: float) -> int:
        """Return the nearest length that a clip can have."""
        step = self.temporal_factor or 1
        return max(0, round((frames - 1) / step)) * step + 1

    def nearest(self, size: tuple[int, int]) -> tuple[int, int]:
        """The size that the stock pipeline takes."""
        width, height = (max(1, round(side / self.multiple)) * self.multiple for side in size)
        return width, height

    def shape(self, width: int, height: int, frames: int | None = None) -> tuple[int, ...]:
        """Return the shape of one image's or clip's latents, as the autoencoder takes them."""
        time = [((frames or self.native_frames) - 1) // self.temporal_factor + 1] if self.temporal_factor else []
        return 1, self.channels, *time, height // self.factor, width // self.factor

    def sides(self, width: int, height: int, frames: int | None = None) -> tuple[int, ...]:
        """Return the sides of the latents as the denoiser sees them: any frames, then the height and the width."""
        return self.shape(width, height, frames)[-3 if self.is_video else -2 :]

    def grid(self, width: int, height: int, frames: int | None = None) -> tuple[int, ...]:
        """Return the same for the positions at the denoiser's coarsest level."""
        return *self.sides(width, height, frames)[:-2], -(-height // self.stride), -(-width // self.stride)
