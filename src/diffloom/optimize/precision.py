"""Networks run in their own dtype, while noise, latents and the scheduler stay in fp32."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from diffloom.device.streams import upload
from diffloom.runtime.interface import DenoiserInterface, Forward, Inputs, map_inputs
from diffloom.runtime.loops import denoising
from diffloom.runtime.wrapping import wrap


def draw_noise_in_fp32(pipeline: Any) -> None:
    """One seed then gives the same noise in every dtype, and rounding does not build up over steps."""
    wrap(pipeline, "prepare_latents", _prepare_in_fp32)


def _prepare_in_fp32(prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(prepare).bind(*args, **kwargs)
    call.arguments["dtype"] = torch.float32
    return prepare(*call.args, **call.kwargs)


@dataclass(repr=False, eq=False)
class Cast:
    """Gives the denoiser its inputs in `dtype`, by default that of its weights, and returns fp32."""

    interface: DenoiserInterface
    denoiser: nn.Module
    dtype: torch.dtype | None = None

    def __call__(self, forward: Forward, inputs: Inputs) -> Tensor:
        weight = next(self.denoiser.parameters())
        dtype, inputs = self.dtype or weight.dtype, _with_time_beside(weight, self.interface, inputs)
        return forward(map_inputs(lambda tensor: tensor.to(dtype), inputs, self.interface.activations)).float()


def _with_time_beside(weight: Tensor, interface: DenoiserInterface, inputs: Inputs) -> Inputs:
    """The commands keep timesteps on the host, and a stock network would wait for its card as it moved them."""
    return map_inputs(lambda time: upload(time, weight.device), inputs, [interface.time] * weight.is_cuda)


def cast_at_autoencoder(vae: Any) -> None:
    """Let an autoencoder take any dtype. Calls into it bypass hooks, so its methods are wrapped."""
    for method in ("encode", "decode"):
        wrap(vae, method, functools.partial(_cast_first, vae))


def _cast_first(vae: Any, method: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    return method(tensor.to(vae.dtype), *args, **kwargs)


def cast_at_controlnet(controlnet: Any, interface: DenoiserInterface) -> None:
    """It takes what the denoiser takes, and the control picture."""
    names = tuple(inspect.signature(controlnet.forward).parameters)
    wrap(controlnet, "forward", functools.partial(_run_controlnet, controlnet, interface, names))


def _run_controlnet(
    network: Any, interface: DenoiserInterface, names: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    cast = *interface.activations, "controlnet_cond", "control_context"
    inputs = map_inputs(lambda tensor: tensor.to(network.dtype), dict(zip(names, args, strict=False)) | kwargs, cast)
    inputs = _with_time_beside(next(network.parameters()), interface, inputs)
    with denoising(inputs[interface.latents], stacks_branches=interface.branches == "batch", takes_a_turn=False):
        return forward(**inputs)
