"""Calling a denoiser whose arguments and result diffloom knows only from a trial call."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from diffloom.runtime.interface import Prediction, map_inputs
from diffloom.spec import DenoiserInterface, Forward, Inputs, Network


@dataclass(frozen=True)
class StockInterface(DenoiserInterface):
    """An interface that passes the pipeline's arguments to the denoiser, and its result back, as they are.

    `exact` and `listed` name the arguments with a value for each batch entry.
    """

    has_known_entries: bool = False
    """Whether those are known. If not, the whole batch counts as one entry."""

    @property
    def is_divisible(self) -> bool:
        return self.has_known_entries

    def rows(self, inputs: Inputs) -> int:
        return super().rows(inputs) if self.is_divisible else 1

    def predict_rows(self, forward: Forward, inputs: Inputs, rows: range) -> Prediction:
        return super().predict_rows(forward, inputs, rows) if self.is_divisible else forward(inputs)

    def predict_row_by_row(self, forward: Forward, inputs: Inputs) -> Prediction:
        return super().predict_row_by_row(forward, inputs) if self.rows(inputs) > 1 else forward(inputs)

    def map_noisy(self, function: Callable[[Tensor], Tensor], inputs: Inputs) -> Inputs:
        """Apply a function to all floating-point arguments on the latents' device, since any may depend on noise."""
        device = tree_leaves(inputs[self.latents])[0].device

        def apply(tensor: Tensor) -> Tensor:
            return function(tensor) if tensor.is_floating_point() and tensor.device == device else tensor

        names = [name for name, value in inputs.items() if isinstance(value, Tensor) or name == self.latents]
        return map_inputs(apply, inputs, names)

    def _enter(self, names: tuple[str, ...], forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        return self._predict(forward, dict(zip(names, args, strict=False)) | kwargs)

    def _call_stock(self, forward: Callable[..., Any], inputs: Inputs) -> Prediction:
        return forward(**inputs)


def named_inputs(denoiser: Network, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
    """Return the arguments of a denoiser's call by name, in the order of its signature."""
    _, *names = inspect.signature(type(denoiser).forward).parameters
    inputs = dict(zip(names, args, strict=False)) | kwargs
    return {name: inputs[name] for name in names if name in inputs} | inputs


def stock_interface(
    latents: str, branches: Any, by_entry: tuple[Sequence[str], Sequence[str]] | None
) -> StockInterface:
    """Build the interface of a denoiser. `by_entry` names its tensors and its lists with a value for each entry."""
    tensors, lists = by_entry or ((), ())
    return StockInterface(
        latents=latents,
        time="",
        text="",
        output=tuple,
        exact=tuple(name for name in tensors if name != latents),
        listed=tuple(lists),
        branches=branches,
        has_known_entries=by_entry is not None,
    )
