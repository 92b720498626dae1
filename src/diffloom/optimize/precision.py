"""Networks run in their own dtype, while noise, latents and the scheduler stay in fp32."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from diffloom.core.wrapping import wrap

# Timesteps, sizes and positions are left out, since a half type would round them.
ACTIVATIONS = ("sample", "hidden_states", "encoder_hidden_states", "pooled_projections", "timestep_cond")


def draw_noise_in_fp32(pipeline: Any) -> None:
    """One seed then gives the same noise in every dtype, and rounding does not build up over steps."""

    def in_fp32(prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(prepare).bind(*args, **kwargs)
        call.arguments["dtype"] = torch.float32
        return prepare(*call.args, **call.kwargs)

    wrap(pipeline, "prepare_latents", in_fp32)


def cast_at_denoiser(denoiser: nn.Module, dtype: torch.dtype | None = None) -> None:
    """Cast inputs to `dtype`, by default that of the weights, and the output to fp32."""

    def cast_inputs(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inner = dtype or next(module.parameters()).dtype
        cast = {name: kwargs[name].to(inner) for name in ACTIVATIONS if kwargs.get(name) is not None}
        return (*(first.to(inner) for first in args[:1]), *args[1:]), kwargs | cast

    denoiser.register_forward_pre_hook(cast_inputs, with_kwargs=True)
    denoiser.register_forward_hook(lambda module, args, output: tree_map_only(Tensor, Tensor.float, output))


def cast_at_autoencoder(vae: Any) -> None:
    """Let an autoencoder take any dtype. Calls into it bypass hooks, so its methods are wrapped."""

    def cast(method: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        return method(tensor.to(vae.dtype), *args, **kwargs)

    wrap(vae, "encode", cast)
    wrap(vae, "decode", cast)
