"""Work that one rank does for its whole replica: encoding text, decoding and checking pictures."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from diffloom.core.wrapping import wrap
from diffloom.split.group import Group


def take_result_from_lead(owner: Any, method: str, replica: Group, device: torch.device, *, runs: bool) -> None:
    """Make a method return the lead's result on every rank. Only ranks that `run` call the original."""

    def shared(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return replica.from_first(original(*args, **kwargs) if runs else None, device)

    wrap(owner, method, shared)


def follow_leads_latents(denoiser: nn.Module, replica: Group) -> None:
    """Ranks that draw different noise, as they do without a seed, must still work on one picture."""

    def follow(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            return (replica.broadcast(args[0]), *args[1:]), kwargs
        name = "sample" if "sample" in kwargs else "hidden_states"
        return args, {**kwargs, name: replica.broadcast(kwargs[name])}

    denoiser.register_forward_pre_hook(follow, with_kwargs=True)
