"""The optimizer, its learning rate, the loss scale and the moving average of the weights."""

import math
import pkgutil
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from diffloom.errors import InputError, describe
from diffloom.io.logs import log
from diffloom.runtime.importing import allow_bitsandbytes
from diffloom.training.settings import Settings

# These treat each number alone, so dividing a tensor among ranks cannot change their result.
_ELEMENTWISE = {
    name.lower(): getattr(torch.optim, name)
    for name in ("AdamW", "Adam", "Adamax", "Adadelta", "Adagrad", "NAdam", "RAdam", "RMSprop", "SGD")
}
# The optimizers of other packages, by kohya's names in lower case and without hyphens.
_FROM_LIBRARIES = {
    "adamw8bit": "diffloom.training.eight_bit:AdamW8bit",
    "adam8bit": "diffloom.training.eight_bit:Adam8bit",
    "lion8bit": "diffloom.training.eight_bit:Lion8bit",
    "lion": "diffloom.training.eight_bit:Lion",
    "adafactor": "transformers.optimization.Adafactor",
    "prodigy": "prodigyopt.Prodigy",
    "adamwschedulefree": "schedulefree.AdamWScheduleFree",
    "radamschedulefree": "schedulefree.RAdamScheduleFree",
    "sgdschedulefree": "schedulefree.SGDScheduleFree",
    **{f"dadapt{name.lower()}": f"dadaptation.DAdapt{name}" for name in ("Adam", "AdaGrad", "Adan", "Lion", "SGD")},
}


def _optimizer_class(name: str) -> Any:
    """Import the optimizer that a short name or a full class name stands for."""
    # Paging only moves the state to CPU memory when memory runs out, which the planner rules out beforehand.
    plain = re.sub(r"^paged|32bit$|[-_]", "", name.lower())
    if name.startswith("bitsandbytes."):
        allow_bitsandbytes()
    try:
        cls = _ELEMENTWISE.get(plain) or pkgutil.resolve_name(_FROM_LIBRARIES.get(plain, name))
    except (ImportError, AttributeError, ValueError) as error:
        if plain in _FROM_LIBRARIES and isinstance(error, ModuleNotFoundError):
            raise InputError(f"optimizer.name={name} needs a package; run: pip install {error.name}") from None
        raise InputError(
            f"optimizer.name {name!r} cannot be imported ({error}); "
            f"give one of {', '.join([*_ELEMENTWISE, *_FROM_LIBRARIES])}, or the full name of an installed class"
        ) from None
    if not (isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer)):
        raise InputError(f"optimizer.name {name!r} is not a torch optimizer; give one such as torch.optim.Adafactor")
    return cls


def is_schedule_free(settings: Settings) -> bool:
    """Return whether the optimizer is schedule-free: one that keeps separate weights for training and evaluation."""
    return hasattr(_optimizer_class(settings.optimizer.name), "eval")


def make_optimizer(groups: Mapping[float, Sequence[Tensor]], settings: Settings) -> torch.optim.Optimizer:
    """Build the run's optimizer. `groups` has the weights for each learning rate."""
    cls = _optimizer_class(settings.optimizer.name)
    device = next(iter(groups.values()))[0].device
    arguments = {
        key: tuple(value) if isinstance(value, list) else value for key, value in settings.optimizer.args.items()
    }
    if cls is torch.optim.AdamW and "foreach" not in arguments and device.type in ("cpu", "cuda"):
        arguments.setdefault("fused", True)
    # transformers' Adafactor chooses its own rate by default, and then refuses to be given one.
    has_own_rate = settings.optimizer.name.lower() == "adafactor" and arguments.get("relative_step", True)
    weights = [{"params": list(group)} for group in groups.values()]
    optimizer = cls(weights, lr=None if has_own_rate else settings.lr, **arguments)
    if is_schedule_free(settings):
        optimizer.train()
    return optimizer


def check_optimizer(settings: Settings) -> None:
    """Refuse an optimizer that does not suit the other settings, or that does not accept its arguments."""
    name = settings.optimizer.name
    if settings.parallel != "ddp" and _optimizer_class(name) not in _ELEMENTWISE.values():
        raise InputError(
            f"parallel={settings.parallel} divides tensors, which could change what {name} computes; "
            f"use parallel=ddp, or one of {', '.join(_ELEMENTWISE)}"
        )
    if is_schedule_free(settings) and (settings.schedule.name != "constant" or settings.ema.decay is not None):
        raise InputError(f"{name} averages the weights in place of a schedule; leave out schedule.name and ema.decay")
    if _optimizer_class(name).__name__ == "Prodigy":
        lora = settings.lora
        if {lora.text_encoder_lr, *lora.lrs.values()} - {None, settings.lr} or lora.up_lr_ratio != 1:
            raise InputError(
                f"{name} finds one step size for all weights; "
                "leave out lora.text_encoder_lr, lora.lrs and lora.up_lr_ratio"
            )
        if settings.lr < 0.1:
            log.warning("%s finds its own step size, and lr=%g only shrinks that; lr=1 is usual", name, settings.lr)
    try:
        make_optimizer({settings.lr: [torch.nn.Parameter(torch.zeros(2, 2))]}, settings)
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(f"optimizer.args do not suit {name}: {describe(error)}; correct or remove them") from None


def state_per_weight(settings: Settings) -> float:
    """Return how many numbers the optimizer keeps for each weight, in units of fp32."""
    weight = torch.nn.Parameter(torch.ones(256, 256))
    weight.grad = torch.ones_like(weight)
    optimizer = make_optimizer({settings.lr: [weight]}, settings)
    try:
        optimizer.step()
    except Exception:  # One that runs only on an accelerator is counted as Adam.
        return 2
    return sum(value.nbytes for value in optimizer.state[weight].values() if isinstance(value, Tensor)) / weight.nbytes


def rate_factor(settings: Settings, step: int) -> float:
    """Return the share of its learning rate that a step, counted from 1, gets.

    The schedule has no state, so a resumed run cannot get it wrong.
    """
    schedule = settings.schedule
    if step - 1 < schedule.warmup:
        return min(1.0, (step - 1 if settings.follows.warms_up_from_zero else step) / schedule.warmup)
    done = (step - 1 - schedule.warmup) / (schedule.length or settings.steps - schedule.warmup)
    if schedule.name in ("linear", "polynomial"):
        left = (1 - done) ** (schedule.power if schedule.name == "polynomial" else 1)
    elif schedule.name.startswith("cosine"):
        turns = done * schedule.cycles
        left = (1 + math.cos(math.pi * (turns if schedule.name == "cosine" else turns % 1))) / 2
    else:
        return 1.0
    return schedule.floor + (1 - schedule.floor) * left


@dataclass
class LossScale:
    """The dynamic loss scale that keeps fp16 gradients in range (Micikevicius et al. 2018).

    torch's own scaler is not used, since it cannot drive DeepSpeed.
    """

    value: float = 2.0**16
    good_steps: int = 0

    def update(self, overflowed: bool) -> None:
        self.good_steps = 0 if overflowed else self.good_steps + 1
        if overflowed:
            self.value /= 2
        elif self.good_steps % 2000 == 0:
            self.value *= 2


@torch.no_grad()
def update_average(average: Mapping[str, Tensor], weights: Mapping[str, Tensor], decay: float) -> None:
    """Move the exponential moving average towards the weights, in place."""
    torch._foreach_lerp_(list(average.values()), [weights[name] for name in average], 1 - decay)
