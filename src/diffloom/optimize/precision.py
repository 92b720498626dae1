"""Casting at each network's boundary, so that it runs in its own dtype while noise and latents stay in fp32."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from diffloom.device.streams import upload
from diffloom.runtime.interface import DenoiserInterface, Forward, Inputs, Prediction, map_inputs
from diffloom.runtime.loops import denoising
from diffloom.runtime.pipelines import parts_with
from diffloom.runtime.stock import Network, Pipeline
from diffloom.runtime.wrapping import wrap


def sample_noise_in_fp32(pipeline: Pipeline) -> None:
    """Make a pipeline sample its noise in fp32, so that a seed gives the same noise in every dtype."""
    for part in parts_with(pipeline, "prepare_latents"):
        wrap(part, "prepare_latents", _prepare_in_fp32)


def _prepare_in_fp32(prepare: Callable[..., object], *args: object, **kwargs: object) -> object:
    call = inspect.signature(prepare).bind(*args, **kwargs)
    call.arguments["dtype"] = torch.float32
    return prepare(*call.args, **call.kwargs)


@dataclass(repr=False, eq=False)
class Cast:
    """A wrapper that gives the denoiser its inputs in `dtype`, by default that of its weights, and returns fp32."""

    interface: DenoiserInterface
    denoiser: nn.Module
    dtype: torch.dtype | None = None

    def __call__(self, forward: Forward, inputs: Inputs) -> Prediction:
        wide = {*(getattr(self.denoiser, "_keep_in_fp32_modules", None) or ())}
        weight = next(each for name, each in self.denoiser.named_parameters() if wide.isdisjoint(name.split(".")))
        dtype = self.dtype or weight.dtype
        inputs = _with_time_beside(weight, self.interface, inputs)
        prediction = forward(map_inputs(lambda tensor: tensor.to(dtype), inputs, self.interface.activations))
        return tree_map_only(Tensor, Tensor.float, prediction)


def _with_time_beside(weight: Tensor, interface: DenoiserInterface, inputs: Inputs) -> Inputs:
    """Return the denoiser's inputs with the timesteps copied asynchronously to the GPU that holds `weight`.

    A diffusers network would wait for the GPU as it moved them itself. A pipeline may pass them under two names.
    """
    names = [name for name, value in inputs.items() if weight.is_cuda and value is inputs.get(interface.time)]
    return map_inputs(lambda time: upload(time, weight.device), inputs, names)


def cast_at_autoencoder(vae: Network) -> None:
    """Let an autoencoder take any dtype. Calls into it bypass hooks, so its methods are wrapped."""
    for method in ("encode", "decode"):
        wrap(vae, method, functools.partial(_cast_first, vae))


def _cast_first(vae: Network, method: Callable[..., object], tensor: Tensor, *args: object, **kwargs: object) -> object:
    return method(tensor.to(vae.dtype), *args, **kwargs)


def cast_at_controlnet(controlnet: Network, interface: DenoiserInterface) -> None:
    """Cast a ControlNet's inputs, which are the denoiser's and the control image."""
    names = tuple(inspect.signature(controlnet.forward).parameters)
    wrap(controlnet, "forward", functools.partial(_run_controlnet, controlnet, interface, names))


def _run_controlnet(
    network: Network,
    interface: DenoiserInterface,
    names: Any,
    forward: Callable[..., Any],
    /,
    *args: object,
    **kwargs: object,
) -> Any:
    cast = *interface.activations, "controlnet_cond", "control_context"
    inputs = map_inputs(lambda tensor: tensor.to(network.dtype), dict(zip(names, args, strict=False)) | kwargs, cast)
    inputs = _with_time_beside(next(network.parameters()), interface, inputs)
    with denoising(inputs[interface.latents], stacks_branches=interface.branches == "batch", takes_a_turn=False):
        return forward(**inputs)
