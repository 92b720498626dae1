"""torch's own strategies: DDP and FSDP2."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from diffloom.device.memory import release_memory
from diffloom.split.world import World, process_group
from diffloom.training.optimizers import make_optimizer
from diffloom.training.settings import Settings
from diffloom.training.strategies.base import ReadState, Strategy, Work
from diffloom.training.trainable import TrainableModel

_NO_BUFFER_SYNC: dict[str, Any] = {
    "forward_sync_buffers" if torch.__version__ >= "2.13" else "broadcast_buffers": False
}


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class TorchStrategy(Strategy):
    """The base of the strategies that clip gradients and step the optimizers themselves, without DeepSpeed."""

    def __init__(
        self, trainable: TrainableModel, blocks: Iterable[nn.Module], settings: Settings, world: World
    ) -> None:
        """Load each block's weights, shard them if the strategy does, and create the optimizers.

        Iterating over `blocks` is what loads their weights.
        """
        for block in blocks:
            self._shard(block, world)
        self._trainable = trainable
        self._world = world
        self._max_norm = settings.max_grad_norm
        self._clips_separately = settings.follows.clips_each_network and settings.lora.text_encoder
        self._parameters = trainable.trainable()
        self._by_learner = {learner: trainable.trainable(learner) for learner in trainable.learners}
        self.optimizers = {
            learner: make_optimizer(trainable.groups(learner), settings) for learner in trainable.learners
        }

    def _shard(self, block: nn.Module, world: World) -> None:
        """Shard a block that has just been loaded, if the strategy shards weights."""

    @property
    def name(self) -> str:
        return "fsdp" if all(isinstance(weight, DTensor) for weight in self._parameters.values()) else "ddp"

    @torch.no_grad()
    def step(self, learner: str, loss_scale: float) -> float:
        gradients = []
        for parameter in self._by_learner[learner].values():
            if parameter.grad is None:  # DeepSpeed decays unused weights, and the strategies must agree.
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(_local(parameter.grad))
        norm = self._total_norm(nn.utils.get_total_norm(gradients)) / loss_scale
        if self._unscale_and_clip(gradients, norm, loss_scale):
            self.optimizers[learner].step()
        self.optimizers[learner].zero_grad()
        return norm

    def _unscale_and_clip(self, gradients: list[Tensor], norm: float, loss_scale: float) -> bool:
        """Prepare the gradients for the optimizer, and return whether they are finite. `norm` is already unscaled."""
        if not math.isfinite(norm):
            return False
        factor = min(1.0, self._max_norm / (norm + 1e-6)) if self._max_norm else 1.0
        if factor < 1 and self._clips_separately:
            self._clip_each_network(loss_scale)
        elif factor != loss_scale:
            torch._foreach_mul_(gradients, factor / loss_scale)
        return True

    def _clip_each_network(self, loss_scale: float) -> None:
        """Unscale and clip the denoiser's gradients, and separately the text encoders'."""
        groups = defaultdict(list)
        denoisers = self._trainable.denoisers
        for name, parameter in self._parameters.items():
            assert parameter.grad is not None
            groups[name.partition(".")[0] in denoisers].append(_local(parameter.grad))
        for gradients in groups.values():
            norm = self._total_norm(nn.utils.get_total_norm(gradients)) / loss_scale
            torch._foreach_mul_(gradients, min(1.0, self._max_norm / (norm + 1e-6)) / loss_scale)

    def _total_norm(self, local_norm: Tensor) -> float:
        return local_norm.item()

    @torch.no_grad()
    def evaluate(self, work: Work) -> Any:
        return self._trainable(work)

    def local_weights(self) -> dict[str, Tensor]:
        return {name: _local(parameter.detach()) for name, parameter in self._parameters.items()}

    def optimizer_state(self) -> Iterator[tuple[str, str, Any]]:
        for learner, optimizer in self.optimizers.items():
            for name, parameter in self._by_learner[learner].items():
                for key, value in optimizer.state.get(parameter, {}).items():
                    yield name, key, self.whole(name, _local(value)) if isinstance(value, DTensor) else value

    def restore_optimizer(self, read: ReadState) -> None:
        for learner, optimizer in self.optimizers.items():
            state = {}
            grouped = (parameter for group in optimizer.param_groups for parameter in group["params"])
            places = {id(parameter): index for index, parameter in enumerate(grouped)}
            for name, parameter in self._by_learner[learner].items():
                index = places[id(parameter)]
                state[index] = read(name)
                for key, value in state[index].items():
                    if isinstance(parameter, DTensor) and isinstance(value, Tensor) and value.ndim:
                        state[index][key] = torch.empty_like(parameter)
                        _local(state[index][key]).copy_(self.local(name, value))
            # The optimizer's own loader knows on which device each kind of entry belongs.
            optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})


class Ddp(TorchStrategy):
    """Data parallelism: every rank has all weights, and the gradients are averaged."""

    def __init__(
        self, trainable: TrainableModel, blocks: Iterable[nn.Module], settings: Settings, world: World
    ) -> None:
        super().__init__(trainable, blocks, settings, world)
        self._module: Any = trainable
        if world.ranks.size > 1:
            # Looking for unused parameters also stops DDP from regrouping its buckets after the first
            # step, which would change the order of sums in a resumed run.
            self._module = DistributedDataParallel(
                trainable, find_unused_parameters=True, init_sync=False, gradient_as_bucket_view=True, **_NO_BUFFER_SYNC
            )

    def accumulate(self, loss: Work, scale: float, *, is_last: bool) -> None:
        with nullcontext() if is_last or self._module is self._trainable else self._module.no_sync():
            (self._module(loss) * scale).backward()


class Fsdp(TorchStrategy):
    """Fully sharded data parallelism: each rank holds a shard of every weight, gradient and optimizer state."""

    def __init__(
        self, trainable: TrainableModel, blocks: Iterable[nn.Module], settings: Settings, world: World
    ) -> None:
        self._mesh = DeviceMesh.from_group(process_group(world), world.device.type)
        super().__init__(trainable, blocks, settings, world)

    def _shard(self, block: nn.Module, world: World) -> None:
        fully_shard(block, mesh=self._mesh)
        trained = next((weight for weight in block.parameters() if weight.requires_grad), None)
        if world.device.type == "cpu" and trained is not None:
            # Gradients do not fit the holes that activations leave in the heap, so those go back to the system.
            trained.register_post_accumulate_grad_hook(lambda parameter: release_memory(world.device))

    def accumulate(self, loss: Work, scale: float, *, is_last: bool) -> None:
        # Reducing after every pass keeps only a shard of the gradients in memory.
        (self._trainable(loss) * scale).backward()

    def _total_norm(self, local_norm: Tensor) -> float:
        return self._world.ranks.sum(local_norm.square().reshape(1)).sqrt().item()

    def evaluate(self, work: Work) -> Any:
        result = super().evaluate(work)
        assert isinstance(self._trainable, FSDPModule)
        self._trainable.reshard()  # The root otherwise stays gathered, for a backward pass that will not come.
        return result

    def _rows(self, name: str) -> list[int]:
        """Return how many rows each rank holds: FSDP fills equal chunks, and the last may be short or empty."""
        rows = self._trainable.shapes[name][0]
        ranks = self._world.ranks.size
        chunk = math.ceil(rows / ranks)
        return [max(0, min(chunk, rows - rank * chunk)) for rank in range(ranks)]

    def whole(self, name: str, local: Tensor) -> Tensor:
        return self._world.ranks.concatenate(local, 0, self._rows(name))

    def local(self, name: str, whole: Tensor) -> Tensor:
        return whole.split(self._rows(name))[self._world.ranks.index]
