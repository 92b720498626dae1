"""The base classes of adapters: `Update` for an adapter's change to one weight, and `LearnedAdapter` for training."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from diffloom.errors import InputError
from diffloom.io.slicing import Slice
from diffloom.layers.adapters.rounding import DROPPED_BITS, Dither
from diffloom.layers.layer import Layer, Product

Scale = float | Tensor
"""An adapter's scale: one number, or a tensor with one for each batch entry that broadcasts over the layer's input."""
Parts = Mapping[str, Tensor]
"""An adapter's tensors for one layer, keyed by their role, such as "up" or "alpha"."""
Style = Literal["diffusers", "kohya"]


def scaled(change: Tensor, scale: Scale) -> Tensor:
    """Multiply an adapter's output by its scale.

    Batch entries with a scale of 0 get exact zeros, so that an overflow in the adapter cannot turn them into NaN.
    """
    return (change * scale).masked_fill(scale == 0, 0) if isinstance(scale, Tensor) else change * scale


def require_matrix_shape(matrix_shape: Sequence[int], weight_shape: Sequence[int]) -> None:
    """Raise ValueError unless a matrix has the shape of the weight with its input dimensions flattened."""
    if tuple(matrix_shape) != (weight_shape[0], math.prod(weight_shape[1:])):
        raise ValueError


@dataclass(eq=False)
class Update(ABC):
    """The change that an adapter makes to one weight. Its tensors already include alpha and the user's scale."""

    endings: ClassVar[Mapping[str, str]] = {}
    """For each role that a tensor can have in this kind of adapter, a regular expression for the end of its key."""
    rank_roles: ClassVar[tuple[str, ...]] = ()
    """The roles of the tensors whose length is the rank by which alpha is divided. The first one in a file counts."""
    selects_cheaply: ClassVar[bool] = True
    """Whether computing a few rows of the change costs less than computing all of it."""
    needs_whole_weight: ClassVar[bool] = False
    """Whether the change depends on the full weight, so that `measured` must be called before the weight is split."""
    stacks: ClassVar[bool] = False
    """Whether `stacked` can combine the updates of several layers into one, as kohya's files store them."""

    rounds_to_nearest: bool = field(default=False, kw_only=True)
    """Whether merging rounds to nearest instead of stochastically, to reproduce images and runs that say `@v1`."""

    @classmethod
    def read(cls, parts: Parts, shape: torch.Size, alpha_scale: float, strength: float) -> "Update":
        """Build the update from a file's tensors. Raises KeyError for a missing one, and ValueError for bad shapes."""
        raise NotImplementedError

    def tensors(self, style: Style) -> dict[str, Tensor]:
        """Return the tensors to write to an adapter file, keyed by the endings of their names."""
        raise InputError(
            "only a LoRA, a DoRA, a LoKr or a LoHa can be written to a file; "
            "use this adapter's original file, or merge it into the model with `diffloom merge`"
        )

    @abstractmethod
    def delta(self) -> Tensor:
        """Return the change to the weight, as a matrix with a row for each output channel."""

    @abstractmethod
    def select(self, dim: int, indices: Tensor) -> Self:
        """Return the update for some of the weight's output channels (`dim` 0) or input channels (`dim` 1)."""

    def of_part(self, part: Slice | None) -> Self:
        """Return the update for one rank's part of the weight. None stands for the full weight."""
        return self if part is None else self.select(part.dim, part.indices)

    def measured(self, weight: Tensor) -> "Update":
        """Precompute whatever this update needs from the unsharded weight, such as a DoRA's norms, and return it.

        The result is an equivalent update.
        """
        return self

    def stacked(self, updates: Sequence["Update | None"], rows: Sequence[int]) -> "Update":
        """Combine several layers' updates into one for their concatenated weights.

        `updates` has None for each layer that the adapter leaves unchanged.
        """
        raise NotImplementedError

    def add_to(self, weight: Tensor) -> Tensor:
        """Return an fp32 weight with this update merged in."""
        return weight + self.delta().view(weight.shape)

    def apply(self, layer: Layer, base_forward: Product, states: Tensor, scale: Scale) -> Tensor:
        """Compute the layer's output with this update applied, but not merged into the weight.

        `base_forward` computes the output without the update.
        """
        output = base_forward(states)
        change = self.delta().view(layer.weight_shape).to(output.dtype)
        return output + scaled(layer.multiply_by(states.to(output.dtype), change, None), scale)

    def to(self, device: torch.device) -> Self:
        return replace(self, **tree_map_only((Tensor, Update), lambda value: value.to(device), vars(self)))

    @property
    def device(self) -> torch.device:
        return next(value for value in tree_leaves(vars(self)) if isinstance(value, Tensor | Update)).device


@dataclass(eq=False)
class FullRank(Update):
    """An update that is stored as factors, and multiplied out only when needed, since it is as large as the weight."""

    selects_cheaply = False

    factors: tuple[Tensor, ...]
    shape: tuple[int, ...]
    selections: tuple[tuple[int, Tensor], ...] = ()
    """The arguments of the `select` calls so far, which are applied after multiplying out."""

    @abstractmethod
    def multiply_out(self) -> Tensor:
        """Return the full change to the weight, computed from the factors."""

    def delta(self) -> Tensor:
        delta = self.multiply_out().reshape(self.shape)
        for dim, indices in self.selections:
            delta = delta.index_select(dim, indices)
        return delta.reshape(len(delta), -1)

    def select(self, dim: int, indices: Tensor) -> Self:
        return replace(self, selections=(*self.selections, (dim, indices)))


def add_updates(weight: Tensor, updates: Sequence[Update]) -> Tensor:
    """Return a weight in fp32 with adapter updates merged in. Several updates combine as they do in peft."""
    total = weight.float()
    for update in updates:
        total = update.measured(weight).add_to(total)
    return total


def merge(weight: Tensor, updates: Sequence[Update], dither: Dither, dtype: torch.dtype) -> Tensor:
    """Return a weight in `dtype` with adapter updates merged in. Stochastic rounding keeps even a faint update."""
    total = add_updates(weight, updates)
    rounded = round_merged(total, updates, dither, dtype)
    if weight.dtype == dtype or dtype not in DROPPED_BITS:
        return rounded
    # An element that no update changes is rounded as it would be without adapters.
    return torch.where(total == weight, weight.to(dtype), rounded)


def round_merged(total: Tensor, updates: Sequence[Update], dither: Dither, dtype: torch.dtype) -> Tensor:
    """Round a merged fp32 weight to `dtype`: stochastically, unless all its updates ask for rounding to nearest."""
    if all(update.rounds_to_nearest for update in updates):
        return total.to(dtype)
    return dither.round(total, dtype)


@dataclass
class Switch:
    """A flag that all layers of one trained adapter share, which turns the adapter on or off."""

    is_on: bool = True


class LearnedAdapter(nn.Module, ABC):
    """One layer's part of an adapter that is being trained. Its parameters start on the meta device."""

    stored_names: ClassVar[Mapping[str, str]] = {}
    """The names that parameters have in checkpoints, where those differ from their attribute names."""
    switch: Switch

    def __init__(self, shape: tuple[int, ...], rank: int, alpha: float, factor: int | None) -> None:
        super().__init__()
        self.shape = shape
        self.scale = alpha / rank

    def add_parameters(self, **shapes: Sequence[int]) -> None:
        """Register parameters with these names and shapes on the meta device."""
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.empty(shape, device="meta")))

    @abstractmethod
    def update(self, tensor: Callable[[str], Tensor], scale: float = 1.0) -> Update:
        """Build the `Update` that the adapter's parameters define. `tensor` returns a parameter's value by name."""

    @abstractmethod
    def first_value(
        self, name: str, generator: torch.Generator, start: Update | None, weight: Callable[[], Tensor]
    ) -> Tensor:
        """Return the initial value of one of the adapter's trainable parameters.

        The adapter starts out equal to the existing update `start`, or has no effect if that is None. `weight` reads
        the weight of the adapted layer.
        """

    def norm(self) -> Tensor:
        """Return the Frobenius norm of the adapter's change to the weight."""
        return self.update(self.get_parameter, self.scale).delta().norm()

    @torch.no_grad()
    def limit_norm(self, limit: float) -> None:
        """Scale all parameters down by one factor, so that the change to the weight has a norm of at most `limit`."""
        parameters = list(self.parameters())
        factor = (limit / self.norm().clamp(min=limit)) ** (1 / len(parameters))
        for parameter in parameters:
            parameter.mul_(factor)

    def forward(self, layer: Layer, base_forward: Product, states: Tensor) -> Tensor:
        return self.update(lambda name: getattr(self, name)).apply(layer, base_forward, states, self.scale)
