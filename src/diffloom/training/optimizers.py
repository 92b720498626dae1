"""The optimizer, its learning rate, the loss scale and the moving average of the weights."""

import math
import pkgutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from diffloom.core.errors import InputError, describe
from diffloom.training.settings import Settings

# These treat each number alone, so dividing a tensor among ranks cannot change their result.
_ELEMENTWISE = {
    name.lower(): getattr(torch.optim, name)
    for name in ("AdamW", "Adam", "Adamax", "Adadelta", "Adagrad", "NAdam", "RAdam", "RMSprop", "SGD")
}


def _optimizer_class(name: str) -> Any:
    try:
        cls = _ELEMENTWISE.get(name.lower()) or pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"optimizer.name {name!r} cannot be imported ({error}); give one of {', '.join(_ELEMENTWISE)}, "
            "or the full name of an installed class"
        ) from None
    if not (isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer)):
        raise InputError(f"optimizer.name {name!r} is not a torch optimizer; give one such as torch.optim.Adafactor")
    return cls


def make_optimizer(parameters: Iterable[Tensor], settings: Settings) -> torch.optim.Optimizer:
    cls, parameters = _optimizer_class(settings.optimizer.name), list(parameters)
    arguments = {
        key: tuple(value) if isinstance(value, list) else value for key, value in settings.optimizer.args.items()
    }
    if cls is torch.optim.AdamW and "foreach" not in arguments and parameters[0].device.type in ("cpu", "cuda"):
        arguments.setdefault("fused", True)
    return cls(parameters, lr=settings.lr, **arguments)


def check_optimizer(settings: Settings) -> None:
    name = settings.optimizer.name
    if settings.parallel != "ddp" and _optimizer_class(name) not in _ELEMENTWISE.values():
        raise InputError(
            f"parallel={settings.parallel} divides tensors, which could change what {name} computes; "
            f"use parallel=ddp, or one of {', '.join(_ELEMENTWISE)}"
        )
    try:
        make_optimizer([torch.nn.Parameter(torch.zeros(2, 2))], settings)
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(f"optimizer.args do not suit {name}: {describe(error)}") from None


def state_per_weight(settings: Settings) -> float:
    """How many numbers the optimizer keeps for each weight, in units of fp32."""
    weight = torch.nn.Parameter(torch.ones(128, 128))
    weight.grad, optimizer = torch.ones_like(weight), make_optimizer([weight], settings)
    try:
        optimizer.step()
    except Exception:  # One that runs only on an accelerator is counted as Adam.
        return 2
    return sum(each.nbytes for each in optimizer.state[weight].values() if isinstance(each, Tensor)) / weight.nbytes


def learning_rate(settings: Settings, step: int) -> float:
    """The rate for a step counted from 1. It has no state, so a resumed run cannot get it wrong."""
    warmup = settings.schedule.warmup
    if step <= warmup:
        return settings.lr * step / warmup
    done = (step - 1 - warmup) / (settings.steps - warmup)
    factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return settings.lr * factors[settings.schedule.name]


@dataclass
class LossScale:
    """Keeps fp16 gradients in range (Micikevicius et al. 2018). torch's scaler cannot drive DeepSpeed."""

    value: float = 2.0**16
    good_steps: int = 0

    def update(self, overflowed: bool) -> None:
        self.good_steps = 0 if overflowed else self.good_steps + 1
        if overflowed:
            self.value /= 2
        elif self.good_steps % 2000 == 0:
            self.value *= 2


@torch.no_grad()
def update_average(average: Mapping[str, Tensor], weights: Mapping[str, Tensor], decay: float, step: int) -> None:
    # A lower decay at first lets the average forget the untrained start.
    decay = min(decay, step / (step + 9))
    for name, value in average.items():
        value.lerp_(weights[name], 1 - decay)
