"""DoRA (Liu et al. 2024), which rescales each row of an adapted weight to a learned magnitude."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from diffloom.errors import InputError
from diffloom.layers.adapters.base import Parts, Scale, Style, Update
from diffloom.layers.adapters.lora import LearnedLora, LowRank
from diffloom.layers.layer import Layer, Product


@dataclass(eq=False)
class Dora(Update):
    """A DoRA's update to one weight: it adds `direction`, usually a LoRA, and then rescales the rows to `magnitude`."""

    endings: ClassVar = {"magnitude": r"\.lora_magnitude_vector(?:\.\w+){0,2}", "dora_scale": r"\.dora_scale"}
    needs_whole_weight = True

    direction: Update
    magnitude: Tensor
    dim: int = 0
    """The weight dimension that has one magnitude per index: 0 for output channels, or 1 for input channels."""
    squares: Tensor | None = None
    """The three coefficients of ‖W + sΔ‖² as a polynomial in the scale s, which spare each step reading the weight."""

    @classmethod
    def around(cls, direction: Update, parts: Parts, shape: torch.Size) -> Update:
        """Wrap `direction` in a DoRA if the file's tensors include magnitudes, and otherwise return it unchanged."""
        magnitude = parts.get("magnitude", parts.get("dora_scale"))
        if magnitude is None:
            return direction
        # kohya's older DoRA files have a magnitude for each input channel, which only their shape shows.
        dim = int("dora_scale" in parts and magnitude.shape[:1] == (1,) and shape[0] > 1)
        if magnitude.numel() != shape[dim]:
            raise ValueError
        return cls(direction, magnitude.flatten(), dim)

    @property
    def selects_cheaply(self) -> bool:  # type: ignore[override]
        return self.direction.selects_cheaply

    @property
    def stacks(self) -> bool:  # type: ignore[override]
        return self.direction.stacks

    def tensors(self, style: Style) -> dict[str, Tensor]:
        if not isinstance(self.direction, LowRank):
            return super().tensors(style)
        kernel = (1,) * (self.direction.down.ndim - 2)
        if style == "kohya":
            magnitudes = {"dora_scale": self.magnitude.reshape(*((1, -1) if self.dim else (-1, 1)), *kernel)}
        elif self.dim:
            raise InputError(
                "diffusers' format cannot hold a DoRA that has a magnitude for each input channel; try --format kohya"
            )
        else:
            magnitudes = {"lora_magnitude_vector": self.magnitude.reshape(1, -1, *kernel) if kernel else self.magnitude}
        return self.direction.tensors(style) | magnitudes

    def delta(self) -> Tensor:
        """Return the change to the weight before the DoRA rescales it."""
        return self.direction.delta()

    def select(self, dim: int, indices: Tensor) -> Self:
        selected = replace(self, direction=self.direction.select(dim, indices))
        if dim == self.dim:
            selected.magnitude = self.magnitude[indices]
            selected.squares = None if self.squares is None else self.squares[:, indices]
        return selected

    def measured(self, weight: Tensor) -> Self:
        if self.squares is not None:
            return self
        base = weight.to(self.device, torch.float32).reshape(*weight.shape[:2], -1)
        direction = self.direction.measured(weight)
        delta = direction.delta().view(base.shape)
        terms = base * base, 2 * base * delta, delta * delta
        return replace(self, direction=direction, squares=torch.stack([term.sum((1 - self.dim, 2)) for term in terms]))

    def stacked(self, updates: Sequence[Update | None], rows: Sequence[int]) -> "Dora":
        doras = [update for update in updates if isinstance(update, Dora) and update.dim == 0]
        if len(doras) < len(updates):
            raise InputError(
                "kohya's format fuses this layer with others, but the DoRA covers only some of them; "
                "try --format diffusers"
            )
        direction = self.direction.stacked([dora.direction for dora in doras], rows)
        return Dora(direction, torch.cat([dora.magnitude for dora in doras]))

    def factors(self, scale: Scale, shape: Sequence[int]) -> Tensor:
        """Return the factors by which the DoRA rescales the adapted weight: each magnitude over its row's norm."""
        assert self.squares is not None
        constant, linear, square = (coefficient.view(shape) for coefficient in self.squares.float())
        return self.magnitude.view(shape) * (constant + scale * (linear + scale * square)).rsqrt()

    def add_to(self, weight: Tensor) -> Tensor:
        shape = [-1 if dim == self.dim else 1 for dim in range(weight.ndim)]
        return self.direction.add_to(weight) * self.factors(1.0, shape)

    def apply(self, layer: Layer, base_forward: Product, states: Tensor, scale: Scale) -> Tensor:
        shape = (-1, *[1] * (len(layer.weight_shape) - 2))
        if self.squares is None:  # In training, the norms change at every step. As in the paper, they get no gradient.
            with torch.no_grad():
                norms = torch.linalg.vector_norm(layer.weight.flatten(1).float() + scale * self.delta(), dim=1)
            factors = (self.magnitude / norms).view(shape)
        else:
            factors = self.factors(scale, shape)
        factors = factors.where(scale != 0, 1) if isinstance(scale, Tensor) else factors
        if self.dim:
            return self.direction.apply(layer, base_forward, (states * factors).to(states.dtype), scale)
        output = self.direction.apply(layer, base_forward, states, scale)
        bias = 0 if layer.bias is None else layer.bias.view(shape)
        return ((output - bias) * factors + bias).to(output.dtype)


def low_rank_in(update: Update) -> LowRank | None:
    """Return the two matrices of a LoRA or a DoRA, or None for any other kind of adapter."""
    inner = update.direction if isinstance(update, Dora) else update
    return inner if isinstance(inner, LowRank) else None


def scales_inputs(update: Update) -> bool:
    """Return whether an update is a DoRA with a magnitude for each input channel, as in kohya's older files."""
    return isinstance(update, Dora) and update.dim == 1


class LearnedDora(LearnedLora):
    """One layer's trainable DoRA: a LoRA, and a magnitude for each output channel."""

    def __init__(self, shape: tuple[int, ...], rank: int, alpha: float, factor: int | None) -> None:
        super().__init__(shape, rank, alpha, factor)
        self.add_parameters(lora_magnitude_vector=shape[:1] if len(shape) == 2 else (1, shape[0], 1, 1))

    def update(self, tensor: Callable[[str], Tensor], scale: float = 1.0) -> Update:
        return Dora(super().update(tensor, scale), tensor("lora_magnitude_vector").flatten())

    def first_value(
        self, name: str, generator: torch.Generator, start: Update | None, weight: Callable[[], Tensor]
    ) -> Tensor:
        if name != "lora_magnitude_vector":
            return super().first_value(name, generator, start and low_rank_in(start), weight)
        if isinstance(start, Dora):
            magnitude = start.magnitude.clone()
        else:
            magnitude = torch.linalg.vector_norm(weight().float().flatten(1) + (start.delta() if start else 0), dim=1)
        return magnitude.reshape(getattr(self, name).shape)
