"""Data-parallel training of an adapter, with steps that are replayed as CUDA graphs."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from diffloom.device.streams import Graph
from diffloom.optimize.graph_cache import GraphCache
from diffloom.runtime import calls
from diffloom.split.world import World
from diffloom.training.settings import Settings
from diffloom.training.strategies.base import Work
from diffloom.training.strategies.pytorch import TorchStrategy
from diffloom.training.trainable import TrainableModel

_ALIGNMENT = 64
"""Each gradient starts at a multiple of this many elements, since kernels read aligned tensors faster."""


def _flat_gradients(weights: Sequence[nn.Parameter]) -> Tensor:
    """Give each weight a gradient of zeros, as a view of the one tensor that is returned."""
    sizes = (weight.numel() + -weight.numel() % _ALIGNMENT for weight in weights)
    *starts, total = itertools.accumulate(sizes, initial=0)
    flat = weights[0].new_zeros(total)
    for weight, start in zip(weights, starts, strict=True):
        weight.grad = flat.as_strided(weight.shape, weight.stride(), start)
    return flat


class _ReplayedAdam:
    """Replays the step of torch's fused Adam or AdamW, which can keep its count and its rate on the GPU.

    The first step is eager, since it makes the optimizer's state.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, device: torch.device) -> None:
        self._optimizer = optimizer
        self._rates = [torch.zeros((), device=device) for _ in optimizer.param_groups]
        self._graphs = GraphCache[Graph](device, most_forms=1)
        self._form = self._graphs.form(None, {}, calls.Call)

    @staticmethod
    def supports(optimizer: torch.optim.Optimizer) -> bool:
        return type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and bool(optimizer.defaults["fused"])

    def __call__(self) -> None:
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            rate.fill_(group["lr"])
        if graph := self._graphs.recording_of(self._form, self._record):
            graph.replay()
        else:
            self._step(capturable=False)
            self._form.has_run = True

    def _record(self) -> Graph:
        graph, _ = self._graphs.capture(functools.partial(self._step, capturable=True))
        return graph

    def _step(self, *, capturable: bool) -> None:
        """Run the optimizer's step with its learning rates as GPU tensors, so that a CUDA graph can record it.

        The kernels are the same with or without `capturable`, but torch checks that flag.
        """
        groups = self._optimizer.param_groups
        before = [{"lr": group["lr"], "capturable": group["capturable"]} for group in groups]
        for group, rate in zip(groups, self._rates, strict=True):
            group.update(lr=rate, capturable=capturable)
        try:
            self._optimizer.step()
        finally:
            for group, own in zip(groups, before, strict=True):
                group.update(own)


class ReplayedDdp(TorchStrategy):
    """Data parallelism for steps that are replayed as CUDA graphs.

    A learner's gradients are views of one tensor, so that summing, clipping and zeroing them take a kernel each.
    The sum over ranks is outside the graphs, so each rank records and replays as its own batches require.
    """

    def __init__(
        self, trainable: TrainableModel, blocks: Iterable[nn.Module], settings: Settings, world: World
    ) -> None:
        super().__init__(trainable, blocks, settings, world)
        assert trainable.replay
        self._replay = trainable.replay
        self._gradients = {learner: _flat_gradients([*own.values()]) for learner, own in self._by_learner.items()}
        self._updates: dict[str, Callable[[], object]] = {}
        for learner, optimizer in self.optimizers.items():
            is_replayed = _ReplayedAdam.supports(optimizer)
            self._updates[learner] = _ReplayedAdam(optimizer, world.device) if is_replayed else optimizer.step

    def accumulate(self, loss: Work, scale: float, *, is_last: bool) -> None:
        with self._replay.one_pass():
            (self._trainable(loss) * (scale / self._world.ranks.size)).backward()

    @torch.no_grad()
    def step(self, learner: str, loss_scale: float) -> float:
        gradients = self._gradients[learner]
        self._world.ranks.sum_in_place(gradients)
        norm = torch.linalg.vector_norm(gradients).item() / loss_scale
        if self._unscale_and_clip([gradients], norm, loss_scale):
            self._updates[learner]()
        gradients.zero_()
        return norm

    def evaluate(self, work: Work) -> Any:
        self._replay.make_room()
        return super().evaluate(work)
