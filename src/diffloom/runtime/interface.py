"""A denoiser's arguments and the sizes of its latents, as its family declares them.

Splitting, caching and casting work on any denoiser through these two classes.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

from diffloom.runtime import calls
from diffloom.runtime.loops import denoising
from diffloom.runtime.wrapping import wrap

Inputs = dict[str, Any]
"""The arguments of one call of a denoiser, by name."""
Prediction: TypeAlias = Any
"""A denoiser's result for a batch: one tensor, or a tuple with one for each stream, such as video and audio."""
Forward = Callable[[Inputs], Prediction]
"""A function that runs the denoiser on its arguments, and returns the prediction."""
Wrapper = Callable[[Forward, Inputs], Prediction]
"""A function around a denoiser's call, which gets the next `Forward` and the arguments, and returns the prediction."""


@dataclass(frozen=True)
class DenoiserInterface:
    """The names of the arguments of a denoiser's `forward` that have a value for each batch entry, sorted by kind.

    Any argument that is not named here must be the same for the whole batch.
    """

    latents: str
    """The argument for the noisy latents."""
    time: str
    """The argument for the timestep."""
    text: str
    """The argument for the text encoder's hidden states."""
    output: type
    """The class in which `forward` returns its prediction when `return_dict` is true."""
    embeddings: tuple[str, ...] = ()
    """The arguments for further conditions that are cast to the denoiser's dtype, such as a pooled text embedding."""
    exact: tuple[str, ...] = ()
    """The arguments that keep their dtype because half precision would round them, such as sizes and masks."""
    control: tuple[str, ...] = ()
    """The arguments for a ControlNet's residuals."""
    branches: Literal["batch", "calls"] = "batch"
    """Whether the pipeline runs the two guidance branches as one batch, or in one call each."""
    rows_are_lists: bool = False
    """Whether the latents, the text and the prediction are lists with a tensor for each batch entry."""
    listed: tuple[str, ...] = ()
    """Any other arguments that are lists with an item for each batch entry."""
    text_mask: str | None = None
    """The argument in `exact` that masks the text's padding, if prompts of different lengths can share a batch."""
    predictions: int = 1
    """The number of tensors that the denoiser predicts, such as 2 for a video and its sound."""

    @property
    def is_divisible(self) -> bool:
        """Whether the denoiser can run on some of a batch's entries."""
        return True

    @property
    def activations(self) -> tuple[str, ...]:
        """The names of the denoiser's arguments that are cast to its dtype."""
        return self.latents, self.text, *self.embeddings, *self.control

    @property
    def lists(self) -> tuple[str, ...]:
        """The names of the denoiser's arguments that are lists with an item for each batch entry."""
        return (*self.listed, self.latents, self.text) if self.rows_are_lists else self.listed

    def rows(self, inputs: Inputs) -> int:
        """Return the batch size of a denoiser call."""
        return len(inputs[self.latents])

    def as_batch(self, latents: Any) -> Tensor:
        """Return latents or a prediction as one tensor, even if the denoiser uses lists."""
        return torch.stack(latents) if self.rows_are_lists else latents

    def map_noisy(self, function: Callable[[Tensor], Tensor], inputs: Inputs) -> Inputs:
        """Return a denoiser's arguments with a function applied to the tensors that depend on the noise."""
        further_streams = self.embeddings if self.predictions > 1 else ()  # Their latents are among these.
        return map_inputs(function, inputs, (self.latents, *self.control, *further_streams))

    def predict_rows(self, forward: Forward, inputs: Inputs, rows: range) -> Prediction:
        """Run the denoiser on only this range of the batch's entries."""
        batch_size = self.rows(inputs)
        part = slice(rows.start, rows.stop)
        # A time or condition may also be one value for the whole batch.
        selected = map_inputs(
            lambda tensor: tensor[part] if tensor.shape[:1] == (batch_size,) else tensor,
            inputs,
            (*self.activations, self.time, *self.exact),
        )
        selected |= {name: inputs[name][part] for name in self.lists if len(inputs.get(name) or ()) == batch_size}
        call = calls.current() or calls.Call()
        all_rows = call.rows
        call.rows = all_rows and all_rows[part]
        try:
            return forward(selected)
        finally:
            call.rows = all_rows

    def predict_row_by_row(self, forward: Forward, inputs: Inputs) -> Prediction:
        """Run the denoiser on one batch entry at a time, and join the predictions."""
        return join_predictions(
            [self.predict_rows(forward, inputs, range(row, row + 1)) for row in range(self.rows(inputs))]
        )

    def wrap(self, denoiser: nn.Module, wrappers: Iterable[Wrapper]) -> None:
        """Install wrappers around a denoiser's `forward`, outermost first. `denoiser.forward.wrappers` lists them."""
        names = tuple(inspect.signature(denoiser.forward).parameters)
        wrap(denoiser, "forward", functools.partial(self._enter, names), *wrappers, self._call_stock)

    def _enter(self, names: tuple[str, ...], forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Run the wrapped denoiser on a dict of named arguments, and return its prediction as diffusers does."""
        inputs = dict(zip(names, args, strict=False)) | kwargs
        return_dict = inputs.pop("return_dict", True)
        prediction = self._predict(forward, inputs)
        results = prediction if self.predictions > 1 else (list(prediction) if self.rows_are_lists else prediction,)
        return self.output(*results) if return_dict else results

    def _predict(self, forward: Forward, inputs: Inputs) -> Prediction:
        """Run the wrappers and the denoiser, as a part of the pipeline call that is running."""
        if torch.compiler.is_compiling():
            return forward(inputs)
        with denoising(inputs[self.latents], stacks_branches=self.branches == "batch"):
            return forward(inputs)

    def _call_stock(self, forward: Callable[..., Any], inputs: Inputs) -> Prediction:
        results = forward(**inputs, return_dict=False)
        return tuple(results[: self.predictions]) if self.predictions > 1 else self.as_batch(results[0])


def join_predictions(parts: Sequence[Prediction]) -> Prediction:
    """Concatenate the predictions for some batch entries into one for them all."""
    return tree_map(lambda *leaves: torch.cat(leaves) if isinstance(leaves[0], Tensor) else leaves[0], *parts)


def map_inputs(function: Callable[[Tensor], Tensor], inputs: Inputs, names: Iterable[str]) -> Inputs:
    """Return a denoiser's arguments with the function applied to every tensor in those that have these names."""
    return inputs | {name: tree_map_only(Tensor, function, inputs[name]) for name in names if name in inputs}


@dataclass(frozen=True)
class LatentSpace:
    """The relation between the size of an image or video and that of its latents. Lengths are in pixels."""

    channels: int
    """The number of latent channels that the denoiser expects from the autoencoder."""
    factor: int
    """The autoencoder's downsampling factor: the pixels along one side for each position of the latents."""
    stride: int
    """The pixels along one side for each token, or for each position at a UNet's coarsest level."""
    multiple: int
    """The number of which the stock pipeline needs the width and the height to be multiples."""
    native_side: int
    """The side of the square images at which the model was trained."""
    temporal_factor: int | None = None
    """The frames for each latent frame after the first. None means that the autoencoder has no time axis."""
    native_frames: int = 1
    """The default number of frames. More than 1 means a video model, whose denoiser has a time axis too."""
    fps: int | None = None
    """The frames per second at which a video model was trained."""
    native_size: tuple[int, int] | None = None
    """The default width and height, if the default is not a square."""
    largest_side: int | None = None
    """The side of the largest squares at which the model was trained, if that is not `native_side`."""

    @property
    def is_video(self) -> bool:
        return self.native_frames > 1

    def nearest_frames(self, frames: float) -> int:
        """Return the nearest number of frames that the model can generate."""
        step = self.temporal_factor or 1
        return max(0, round((frames - 1) / step)) * step + 1

    def nearest(self, size: tuple[int, int]) -> tuple[int, int]:
        """Return the nearest width and height that the stock pipeline accepts."""
        width, height = (max(1, round(side / self.multiple)) * self.multiple for side in size)
        return width, height

    def shape(self, width: int, height: int, frames: int | None = None) -> tuple[int, ...]:
        """Return the shape of the latents that the autoencoder decodes for one image or video of this size."""
        has_time = self.temporal_factor or self.is_video
        time = [((frames or self.native_frames) - 1) // (self.temporal_factor or 1) + 1] if has_time else []
        return 1, self.channels, *time, height // self.factor, width // self.factor

    def sides(self, width: int, height: int, frames: int | None = None) -> tuple[int, ...]:
        """Return the latents' (height, width) for an image of this size, or (frames, height, width) for a video."""
        return self.shape(width, height, frames)[-3 if self.is_video else -2 :]

    def grid(self, width: int, height: int, frames: int | None = None) -> tuple[int, ...]:
        """Return the sides of the denoiser's grid of tokens: a video's latent frames, the rows and the columns."""
        return *self.sides(width, height, frames)[:-2], math.ceil(height / self.stride), math.ceil(width / self.stride)
