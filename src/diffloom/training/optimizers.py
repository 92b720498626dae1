"""The optimizer, its learning rate, the loss scale and the moving average of the weights."""

import math
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from diffloom.errors import InputError, describe
from diffloom.io.logs import log
from diffloom.training.settings import Settings

# These treat each number alone, so dividing a tensor among ranks cannot change their result.
_ELEMENTWISE = {
    name.lower(): getattr(torch.optim, name)
    for name in ("AdamW", "Adam", "Adamax", "Adadelta", "Adagrad", "NAdam", "RAdam", "RMSprop", "SGD")
}
# Mishchenko and Defazio 2023, and Defazio et al. 2024.
_FROM_LIBRARIES = {"prodigy": "prodigyopt.Prodigy", "adamw-schedulefree": "schedulefree.AdamWScheduleFree"}


def _optimizer_class(name: str) -> Any:
    try:
        cls = _ELEMENTWISE.get(name.lower()) or pkgutil.resolve_name(_FROM_LIBRARIES.get(name.lower(), name))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"optimizer.name {name!r} cannot be imported ({error}); "
            f"give one of {', '.join([*_ELEMENTWISE, *_FROM_LIBRARIES])}, or the full name of an installed class"
        ) from None
    if not (isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer)):
        raise InputError(f"optimizer.name {name!r} is not a torch optimizer; give one such as torch.optim.Adafactor")
    return cls


def is_schedule_free(settings: Settings) -> bool:
    """Such an optimizer trains one set of weights, and its result is another."""
    return hasattr(_optimizer_class(settings.optimizer.name), "eval")


def make_optimizer(groups: Sequence[Sequence[Tensor]], settings: Settings) -> torch.optim.Optimizer:
    """The `groups` of weights are those of `learning_rates`."""
    cls = _optimizer_class(settings.optimizer.name)
    arguments = {
        key: tuple(value) if isinstance(value, list) else value for key, value in settings.optimizer.args.items()
    }
    if cls is torch.optim.AdamW and "foreach" not in arguments and groups[0][0].device.type in ("cpu", "cuda"):
        arguments.setdefault("fused", True)
    optimizer = cls([{"params": list(group)} for group in groups], lr=settings.lr, **arguments)
    if is_schedule_free(settings):
        optimizer.train()
    return optimizer


def check_optimizer(settings: Settings) -> None:
    name = settings.optimizer.name
    if settings.parallel != "ddp" and _optimizer_class(name) not in _ELEMENTWISE.values():
        raise InputError(
            f"parallel={settings.parallel} divides tensors, which could change what {name} computes; "
            f"use parallel=ddp, or one of {', '.join(_ELEMENTWISE)}"
        )
    if is_schedule_free(settings) and (settings.schedule.name != "constant" or settings.ema.decay is not None):
        raise InputError(f"{name} averages the weights in place of a schedule; leave out schedule.name and ema.decay")
    if _optimizer_class(name).__name__ == "Prodigy":
        if settings.lora.text_encoder_lr not in (None, settings.lr):
            raise InputError(f"{name} finds one step size for all weights; leave out lora.text_encoder_lr")
        if settings.lr < 0.1:
            log.warning("%s finds its own step size, and lr=%g only shrinks that; lr=1 is usual", name, settings.lr)
    try:
        make_optimizer([[torch.nn.Parameter(torch.zeros(2, 2))]], settings)
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(f"optimizer.args do not suit {name}: {describe(error)}") from None


def state_per_weight(settings: Settings) -> float:
    """How many numbers the optimizer keeps for each weight, in units of fp32."""
    weight = torch.nn.Parameter(torch.ones(128, 128))
    weight.grad, optimizer = torch.ones_like(weight), make_optimizer([[weight]], settings)
    try:
        optimizer.step()
    except Exception:  # One that runs only on an accelerator is counted as Adam.
        return 2
    return sum(each.nbytes for each in optimizer.state[weight].values() if isinstance(each, Tensor)) / weight.nbytes


def learning_rates(settings: Settings, step: int) -> list[float]:
    """For a step counted from 1: the rate, and any that text encoders have of their own.

    They have no state, so a resumed run cannot get them wrong.
    """
    warmup, rates = (
        settings.schedule.warmup,
        [each for each in (settings.lr, settings.lora.text_encoder_lr) if each is not None],
    )
    if step <= warmup:
        return [rate * step / warmup for rate in rates]
    done = (step - 1 - warmup) / (settings.steps - warmup)
    factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return [rate * factors[settings.schedule.name] for rate in rates]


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
