"""The ways of spreading training over ranks, behind one interface."""

from collections.abc import Callable

from torch import Tensor

from diffloom.errors import DiffloomError
from diffloom.split.world import World
from diffloom.training.settings import Settings
from diffloom.training.strategies.base import Strategy
from diffloom.training.strategies.pytorch import Ddp, Fsdp
from diffloom.training.strategies.replayed import ReplayedDdp
from diffloom.training.strategies.zero import Zero
from diffloom.training.trainable import TrainableModel


def make_strategy(
    trainable: TrainableModel, settings: Settings, world: World, restored: Callable[[str], Tensor] | None
) -> Strategy:
    """Load the weights under the strategy that `parallel` names. `restored` supplies a checkpoint's weights."""
    kind = {"ddp": ReplayedDdp if trainable.replay else Ddp, "fsdp": Fsdp}.get(settings.parallel, Zero)
    strategy = kind(trainable, trainable.fill_blocks(restored), settings, world)
    if strategy.name != settings.parallel:
        raise DiffloomError(f"parallel={settings.parallel} was asked for, but {strategy.name} started; use ddp or fsdp")
    return strategy
