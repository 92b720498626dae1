"""Dividing the rows of a denoiser call: the cfg axis, and the micro-batches of stages."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from diffloom.core.wrapping import wrap
from diffloom.split.group import Group


class DenoiserCall:
    """One call, which can be made for some of its rows. The first argument is the noisy batch."""

    def __init__(
        self, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any], unbatched: Collection[str]
    ) -> None:
        self._forward, self._unbatched = forward, unbatched
        self._arguments = inspect.signature(forward).bind(*args, **kwargs).arguments
        self._packaging: Any = None
        self.rows = len(next(iter(self._arguments.values())))

    def predict(self, rows: range) -> Tensor:
        def take(tensor: Tensor) -> Tensor:
            return tensor[rows.start : rows.stop] if tensor.shape[:1] == (self.rows,) else tensor

        arguments = {
            name: value if name in self._unbatched else tree_map_only(Tensor, take, value)
            for name, value in self._arguments.items()
        }
        (prediction,), self._packaging = tree_flatten(self._forward(**arguments))
        return prediction

    def package(self, prediction: Tensor) -> Any:
        """The tuple or output class that the caller asked for."""
        return tree_unflatten([prediction], self._packaging)


def divide_rows(denoiser: nn.Module, group: Group, unbatched: Collection[str]) -> None:
    """Give each rank some rows. Pipelines stack the unconditional rows on the conditional ones."""

    def own_rows(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = DenoiserCall(forward, args, kwargs, unbatched)
        rows = group.share(call.rows)
        # A rank without a row still needs the shape of the result.
        prediction = call.predict(rows or range(1))[: len(rows)]
        return call.package(group.concatenate(prediction, 0, group.lengths(call.rows)))

    wrap(denoiser, "forward", own_rows)
