"""Changing the noise levels of scheduler instances, so that every sampler works with every pipeline and schedule."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from diffloom.runtime.stock import Scheduler
from diffloom.runtime.wrapping import wrap

# Lee et al. 2024, "Beta Sampling is All You Need".
_BETA = 0.6


def complete_flow_scheduler(scheduler: Scheduler, euler: Scheduler) -> None:
    """Add `scale_noise` and Euler's `set_timesteps` arguments to a multistep scheduler, for flow-matching pipelines.

    Those pipelines were written for `euler`, the model's flow-matching Euler scheduler.
    """
    scheduler.scale_noise = functools.partial(_scale_noise, scheduler)
    scheduler.set_timesteps = functools.partial(_set_timesteps, scheduler, euler)


def _scale_noise(scheduler: Scheduler, sample: Tensor, timestep: Tensor, noise: Tensor) -> Tensor:
    return scheduler.add_noise(sample, noise, timestep.reshape(-1))


def _set_timesteps(
    scheduler: Scheduler,
    euler: Scheduler,
    /,
    num_inference_steps: int | None = None,
    device: Any = None,
    sigmas: Any = None,
    timesteps: Any = None,
    mu: float | None = None,
) -> None:
    """Set a multistep solver's timesteps from the arguments that `euler` takes. Pipelines inspect this signature."""
    shifting = {"mu": mu} if scheduler.config.get("use_dynamic_shifting") else {}
    stock = functools.partial(type(scheduler).set_timesteps, scheduler, device=device, **shifting)
    if sigmas is None:
        stock(num_inference_steps, **({} if timesteps is None else {"timesteps": timesteps}))
    elif "sigmas" in inspect.signature(stock).parameters:
        stock(sigmas=np.asarray(sigmas, dtype=np.float64))
    else:
        euler.set_timesteps(sigmas=sigmas, device=device, mu=mu)
        stock(len(sigmas))
        _copy_noise_levels(scheduler, euler, is_flow=True)


def fix_noise_levels(scheduler: Scheduler, timesteps: Sequence[int] | None, sigmas: Sequence[float] | None) -> None:
    """Make a scheduler take the exact steps that a model was distilled for, whenever it is asked for that many."""
    for name, levels in (("timesteps", timesteps), ("sigmas", sigmas)):
        if levels:
            wrap(scheduler, "set_timesteps", functools.partial(_set_fixed, name, list(levels)))


def _set_fixed(
    name: str,
    levels: list[float],
    set_timesteps: Callable[..., None],
    /,
    num_inference_steps: int | None = None,
    device: Any = None,
    **kwargs: Any,
) -> None:
    """Wrap `set_timesteps` to use the fixed `levels` when it is asked for that many steps.

    A flow model's pipeline asks for a number of steps by passing evenly spaced sigmas. Other sigmas are the user's.
    """
    count = len(levels)
    asked = kwargs.get(name)
    is_even = asked is not None and len(asked) == count and np.allclose(asked, np.linspace(1, 1 / count, count))
    if is_even or (asked is None and num_inference_steps == count):
        set_timesteps(device=device, **kwargs | {name: levels})
    else:
        set_timesteps(num_inference_steps, device=device, **kwargs)


def borrow_noise_levels(scheduler: Scheduler, lender: Scheduler, *, is_beta: bool = False) -> Any:
    """Make a scheduler take its sigmas from another, for a schedule that it cannot compute itself, and return it.

    With `is_beta`, a flow model's times follow the beta distribution and are then shifted, as in ComfyUI. diffusers'
    own `use_beta_sigmas` would discard the shift.
    """
    wrap(scheduler, "set_timesteps", functools.partial(_set_borrowed, scheduler, lender, is_beta))
    return scheduler


def _set_borrowed(
    scheduler: Scheduler,
    lender: Scheduler,
    is_beta: bool,
    set_timesteps: Callable[..., None],
    /,
    num_inference_steps: int | None = None,
    device: Any = None,
    **kwargs: Any,
) -> None:
    steps = num_inference_steps or len(kwargs["sigmas"])
    if is_beta:
        from scipy.stats import beta

        kwargs["sigmas"] = beta.ppf(1 - np.arange(steps) / steps, _BETA, _BETA)
    lender.set_timesteps(steps, device=device, **kwargs)
    kwargs.pop("sigmas", None)
    set_timesteps(steps, device=device, **kwargs)
    _copy_noise_levels(scheduler, lender, is_flow=is_beta)


def _copy_noise_levels(scheduler: Scheduler, lender: Scheduler, *, is_flow: bool) -> None:
    sigmas = lender.sigmas.to(scheduler.sigmas.device)
    # For a flow model, multistep solvers take the logarithm of 1 − σ, so σ must stay below 1.
    scheduler.sigmas = sigmas.clamp(max=1 - 1e-6) if is_flow else sigmas
    scheduler.timesteps = lender.timesteps
