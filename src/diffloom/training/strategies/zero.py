"""DeepSpeed's ZeRO stages (Rajbhandari et al. 2020).

DeepSpeed is told that it trains in fp32, which the trainable weights are; autocast and the loss scale
stay with the loop. It is started directly, because accelerate silently drops it on a CPU.
"""

import math
import os
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from filelock import FileLock
from torch import Tensor, nn

from diffloom.split.world import World, process_group
from diffloom.training.optimizers import make_optimizer
from diffloom.training.settings import Settings
from diffloom.training.strategies.base import ReadState, Strategy, Work
from diffloom.training.trainable import TrainableModel

# DeepSpeed's defaults of 5e8 elements would cost gigabytes of buffers.
_BUCKET_ELEMENTS = 1 << 24


def _config(settings: Settings) -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": settings.max_grad_norm,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": int(settings.parallel[-1]),
            "reduce_bucket_size": _BUCKET_ELEMENTS,
            "allgather_bucket_size": _BUCKET_ELEMENTS,
            "stage3_prefetch_bucket_size": _BUCKET_ELEMENTS,
            "stage3_max_live_parameters": 2 * _BUCKET_ELEMENTS,
            "stage3_max_reuse_distance": 0,
            "stage3_param_persistence_threshold": 0,
            "memory_efficient_linear": False,  # It would replace torch's `linear` for the whole process.
        },
    }


@contextmanager
def _on_own_device(world: World) -> Iterator[None]:
    """Set LOCAL_RANK to the device's index, since DeepSpeed takes one for the other even with `device=cuda:1`."""
    before = os.environ.setdefault("LOCAL_RANK", "0")
    if world.device.index is not None:
        os.environ["LOCAL_RANK"] = str(world.device.index)
    try:
        yield
    finally:
        os.environ["LOCAL_RANK"] = before


def _import_deepspeed(world: World) -> Any:
    os.environ["DS_ACCELERATOR"] = world.device.type
    # It builds an extension with ninja, which is not on the path of an environment that is not activated.
    scripts = sysconfig.get_path("scripts")
    path = os.environ.get("PATH", "")
    if scripts not in path.split(os.pathsep):
        os.environ["PATH"] = os.pathsep.join([path, scripts])
    import deepspeed
    from deepspeed.comm.torch import build_shm_op

    _build_extension(build_shm_op)
    process_group(world)
    deepspeed.init_distributed(verbose=False)
    return deepspeed


def _build_extension(build: Callable[[], object]) -> None:
    """Build DeepSpeed's extension, after removing any lock file that a killed build left, which would hang torch."""
    from torch.utils.cpp_extension import get_default_build_root

    root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or get_default_build_root())
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / "diffloom.lock"):
        building = root / "diffloom.building"
        if building.exists():
            for stale in root.glob("**/deepspeed_shm_comm/lock"):
                stale.unlink()
        building.touch()
        build()
        building.unlink()


class Zero(Strategy):
    """DeepSpeed's ZeRO, which shards the optimizer state (1), the gradients too (2), or also the weights (3)."""

    def __init__(
        self, trainable: TrainableModel, blocks: Iterable[nn.Module], settings: Settings, world: World
    ) -> None:
        with _on_own_device(world):
            self._start(trainable, blocks, settings, world)

    def _start(self, trainable: TrainableModel, blocks: Iterable[nn.Module], settings: Settings, world: World) -> None:
        deepspeed = _import_deepspeed(world)
        config = _config(settings)
        self._tools = deepspeed.utils
        self._ranks = world.ranks
        self._shapes = trainable.shapes
        self._shards_weights = settings.parallel == "zero3"
        sharded: Any = None
        for block in blocks:
            if sharded is not None:
                sharded.convert_to_zero_parameters(param_list=list(block.parameters()))
            elif self._shards_weights:
                deepspeed.zero.Init(module=block, config_dict_or_path=config)
                # A sharded parameter can shard others, without a new `Init` for each.
                sharded = next(block.parameters())
        self._parameters = trainable.trainable()
        self._optimizer = make_optimizer(trainable.groups(), settings)
        self.optimizers = dict.fromkeys(trainable.learners, self._optimizer)  # There is only one learner here.
        self._engine = deepspeed.initialize(model=trainable, optimizer=self._optimizer, config=config)[0]

    @property
    def name(self) -> str:
        zero = self._engine.optimizer
        stage = 3 if hasattr(zero, "parameter_offload") else 1 + zero.partition_gradients
        return f"zero{stage}"

    @property
    def _flat_partitions(self) -> list[Tensor]:
        """The flat fp32 tensors that the optimizer updates on this rank."""
        zero = self._engine.optimizer
        return zero.fp32_partitioned_groups_flat if self._shards_weights else zero.single_partition_of_fp32_groups

    def accumulate(self, loss: Work, scale: float, *, is_last: bool) -> None:
        self._engine.set_gradient_accumulation_boundary(is_last)
        self._engine.backward(self._engine(loss) * scale)
        if not is_last:
            self._engine.step()  # Off a boundary, this only counts the pass.

    def step(self, learner: str, loss_scale: float) -> float:
        # The loss was scaled already. DeepSpeed is to know the scale only while it unscales and clips.
        self._engine.optimizer.loss_scaler.cur_scale = loss_scale
        self._engine.step()
        self._engine.optimizer.loss_scaler.cur_scale = 1.0
        return math.inf if self._engine.optimizer.overflow else float(self._engine.get_global_grad_norm())

    @torch.no_grad()
    def evaluate(self, work: Work) -> Any:
        return self._engine(work)

    def local_weights(self) -> dict[str, Tensor]:
        if self._shards_weights:
            return {
                name: self._tools.safe_get_local_fp32_param(weight).detach()
                for name, weight in self._parameters.items()
            }
        return {name: parameter.detach() for name, parameter in self._parameters.items()}

    def weights_in_use(self) -> dict[str, Tensor]:
        if not self._shards_weights:
            return self.local_weights()
        self._engine.empty_partition_cache()
        parameters: Any = self._parameters
        return {name: weight.ds_tensor.detach() for name, weight in parameters.items()}

    def whole(self, name: str, local: Tensor) -> Tensor:
        if not self._shards_weights:
            return local
        shape = self._shapes[name]
        return self._ranks.concatenate(local, 0, [len(local)] * self._ranks.size)[: shape.numel()].view(shape)

    def local(self, name: str, whole: Tensor) -> Tensor:
        if not self._shards_weights:
            return whole
        return F.pad(whole.flatten(), (0, -whole.numel() % self._ranks.size)).chunk(self._ranks.size)[self._ranks.index]

    def optimizer_state(self) -> Iterator[tuple[str, str, Any]]:
        flat_state = self._optimizer.state.get(self._flat_partitions[0], {})
        for name, parameter in self._parameters.items():
            for key, value in flat_state.items():
                if not _is_per_element(value):
                    yield name, key, value.clone() if isinstance(value, Tensor) else value
                elif self._shards_weights:
                    yield (name, key, self.whole(name, self._tools.safe_get_local_optimizer_state(parameter, key)))
                else:
                    yield name, key, self._tools.safe_get_full_optimizer_state(parameter, key)

    def restore_optimizer(self, read: ReadState) -> None:
        for index, (name, parameter) in enumerate(self._parameters.items()):
            state = read(name)
            if index == 0 and state:
                self._allocate_state(state)
            for key, value in state.items():
                if _is_per_element(value) and self._shards_weights:
                    self._tools.safe_set_local_optimizer_state(parameter, self.local(name, value), key)
                elif _is_per_element(value):
                    self._tools.safe_set_full_optimizer_state(parameter, value, key)

    def _allocate_state(self, like: dict[str, Any]) -> None:
        """Allocate the optimizer state that a first step would. A dummy step would change the weights slightly."""
        is_on_device = any(self._optimizer.param_groups[0].get(key) for key in ("fused", "capturable"))
        for flat in self._flat_partitions:
            state = self._optimizer.state[flat]
            for key, value in like.items():
                if _is_per_element(value):
                    state[key] = torch.zeros_like(flat)
                else:
                    device = flat.device if is_on_device else "cpu"
                    state[key] = value.to(device, copy=True) if isinstance(value, Tensor) else value
        if not self._shards_weights:
            self._engine.optimizer._lazy_init_hp_params_optimizer_state()


def _is_per_element(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0
