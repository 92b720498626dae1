"""LoRA (Hu et al. 2021): a change that is the product of two narrow matrices."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from diffloom.kernels import dispatch
from diffloom.kernels.cpu import products as cpp
from diffloom.kernels.products import is_emulated, is_pointwise
from diffloom.layers.adapters.base import LearnedAdapter, Parts, Scale, Style, Update, require_fit, scaled
from diffloom.layers.adapters.dropout import Dropout
from diffloom.layers.layer import Layer, Product


def through_core(core: Tensor, down: Tensor) -> Tensor:
    """Multiply out Tucker's form, in which a small core holds a convolution's kernel."""
    return torch.einsum("ab...,bi->ai...", core, down.flatten(1)).flatten(1)


def require_matmul(up: Tensor, down: Tensor, shape: torch.Size) -> None:
    require_fit((len(up), down.shape[1]) if up.shape[1] == len(down) > 0 else (), shape)


@dataclass(eq=False)
class LowRank(Update):
    endings: ClassVar = {
        "down": r"(?:\.lora_A(?:\.\w+)?|[._]lora(?:_linear_layer)?[._]down|(?<=_lora\d)\.down)\.weight|\.lora_A",
        "up": r"(?:\.lora_B(?:\.\w+)?|[._]lora(?:_linear_layer)?[._]up|(?<=_lora\d)\.up)\.weight|\.lora_B",
        "mid": r"\.lora_mid\.weight",
    }
    rank_roles, stacks = ("down",), True

    down: Tensor
    """[rank, inputs], followed by a convolution's kernel dimensions."""
    up: Tensor
    """[outputs, rank]"""

    @classmethod
    def read(cls, parts: Parts, shape: torch.Size, alpha_scale: float, strength: float) -> Self:
        up, down = parts["up"].flatten(1), parts["down"]
        if down.ndim > 2 and down.shape[1] != shape[1]:  # A convolution's may also be stored as a matrix.
            raise ValueError
        down = through_core(parts["mid"], down) if "mid" in parts else down.flatten(1)
        require_matmul(up, down, shape)
        return cls(down.reshape(-1, *shape[1:]), up * (alpha_scale * strength))

    def tensors(self, style: Style) -> dict[str, Tensor]:
        up = self.up.reshape(*self.up.shape, *[1] * (self.down.ndim - 2))
        if style == "diffusers":
            return {"lora_A.weight": self.down, "lora_B.weight": up}
        return {"lora_down.weight": self.down, "lora_up.weight": up, "alpha": torch.tensor(float(len(self.down)))}

    def delta(self) -> Tensor:
        return self.up @ self.down.flatten(1)

    def fold(self, total: Tensor) -> Tensor:
        return self.delta().view(total.shape).to(total.dtype).add_(total)  # Under autocast, `delta` is half.

    def select(self, dim: int, indices: Tensor) -> Self:
        return replace(self, down=self.down[:, indices]) if dim else replace(self, up=self.up[indices])

    def stacked(self, updates: Sequence[Update | None], rows: Sequence[int]) -> "LowRank":
        """Unless the layers share `down`, `up` is block-diagonal and their ranks add up."""
        downs = [each.down for each in updates if isinstance(each, LowRank)]
        is_shared = all(down.equal(self.down) for down in downs)
        ups = [
            each.up if isinstance(each, LowRank) else torch.zeros(count, len(self.down) * is_shared)
            for each, count in zip(updates, rows, strict=True)
        ]
        return LowRank(self.down, torch.cat(ups)) if is_shared else LowRank(torch.cat(downs), torch.block_diag(*ups))

    def apply(
        self, layer: Layer, product: Product, states: Tensor, scale: Scale, dropout: Product | None = None
    ) -> Tensor:
        is_linear = self.down.ndim == 2
        if not is_linear and layer.groups > 1:  # The change to a depthwise convolution is no narrow convolution.
            return super().apply(layer, product, states, scale)
        if is_linear and not dropout and self._trains_in_cpp(layer, product, states, scale):
            given = states.to(layer.weight.dtype).contiguous()
            return _Adapted.apply(given, layer.weight, self.down, self.up, scale, layer)
        output = product(states)
        down, up, states = self.down.to(output.dtype), self.up.to(output.dtype), states.to(output.dtype)
        is_widened = not (torch.is_grad_enabled() or torch.compiler.is_compiling()) and is_emulated(output)
        if is_pointwise(layer) and not is_widened:
            narrow = F.linear(states if is_linear else states.movedim(1, -1), down.flatten(1))
        else:
            narrow = layer.product(states, down, None).movedim(-1 if is_linear else 1, -1)
        narrow = dropout(narrow) if dropout else narrow
        wide = output if is_linear else output.movedim(1, -1)
        if is_widened:
            wide = wide + scaled(dispatch.run("linear", narrow, up, None), scale)
        else:  # Scaling and adding within the product saves two passes over the wide result.
            narrow, alpha = (scaled(narrow, scale), 1) if isinstance(scale, Tensor) else (narrow, scale)
            add = torch.addmm if torch.is_grad_enabled() else Tensor.addmm_
            narrow = narrow.reshape(-1, len(down)).to(wide.dtype)
            wide = add(wide.reshape(-1, len(up)), narrow, up.T, alpha=alpha).view(wide.shape)
        return wide if is_linear else wide.movedim(-1, 1)

    def _trains_in_cpp(self, layer: Layer, product: Product, states: Tensor, scale: Scale) -> bool:
        """One step of the backward pass then does the work of six, most of them over tensors of the full width."""
        if not (torch.is_grad_enabled() and states.is_cpu) or torch.compiler.is_compiling():
            return False
        is_alone = product == layer.multiply and not isinstance(scale, Tensor)
        # The gradients' products run over the ranks, the outputs and the tokens, each in pairs.
        is_even = len(self.down) % 2 == len(self.up) % 2 == 0
        learns_alone = self.down.requires_grad and self.down.dtype == torch.float32 and not layer.weight.requires_grad
        if not (is_alone and is_even and learns_alone):
            return False
        dtype = layer.weight.dtype
        if layer.stored is None:
            return cpp.takes(states.to(dtype), layer.weight, layer.bias, fewest_rows=1)
        return layer.stored.has_input_gradient and cpp.takes(states.to(dtype), self.down.to(dtype), None, fewest_rows=1)


class LearnedLora(LearnedAdapter):
    stored_names: ClassVar = {"lora_A": "lora_A.weight", "lora_B": "lora_B.weight"}
    salt: Tensor

    def __init__(self, shape: tuple[int, ...], rank: int, alpha: float, factor: int | None) -> None:
        super().__init__(shape, rank, alpha, factor)
        self.add_parameters(lora_A=(rank, *shape[1:]), lora_B=(shape[0], rank, *[1] * (len(shape) - 2)))
        self._dropout: Dropout | None = None

    def add_dropout(self, dropout: Dropout, salt: int) -> None:
        self._dropout = dropout
        self.register_buffer("salt", torch.tensor(salt), persistent=False)  # As a number, it would be compiled in.

    def forward(self, layer: Layer, product: Product, states: Tensor) -> Tensor:
        if not (self._dropout and self._dropout.seeds is not None and torch.is_grad_enabled()):
            return super().forward(layer, product, states)
        update = LowRank(self.get_parameter("lora_A"), self.get_parameter("lora_B").flatten(1))
        return update.apply(layer, product, states, self.scale, functools.partial(self._dropout.thinned, self.salt))

    def norm(self) -> Tensor:
        """The two small Gram matrices give it without the product."""
        down, up = (self.get_parameter(name).flatten(1) for name in ("lora_A", "lora_B"))
        return self.scale * ((down @ down.T) * (up.T @ up)).sum().clamp(min=0).sqrt()

    def update(self, tensor: Callable[[str], Tensor], scale: float = 1.0) -> Update:
        up = tensor("lora_B").flatten(1)
        return LowRank(tensor("lora_A"), up if scale == 1 else up * scale)

    def first_value(
        self, name: str, generator: torch.Generator, start: Update | None, weight: Callable[[], Tensor]
    ) -> Tensor:
        shape = getattr(self, name).shape
        if isinstance(start, LowRank):
            return start.down.clone() if name == "lora_A" else (start.up / self.scale).reshape(shape)
        bound = shape[1:].numel() ** -0.5
        return (
            torch.empty(shape).uniform_(-bound, bound, generator=generator) if name == "lora_A" else torch.zeros(shape)
        )


def _weight_gradient(gradient: Tensor, states: Tensor) -> Tensor:
    """Return `gradient.T @ states`, for a narrow gradient."""
    gradient, states = gradient.flatten(0, -2), states.flatten(0, -2)
    return gradient.T @ states if len(states) % 2 else cpp.linear(gradient.T, states.T, None)


class _Adapted(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, down: Tensor, up: Tensor, scale: float, layer: Layer
    ) -> Tensor:
        down, up = down.to(states.dtype), (up * scale).to(states.dtype)
        narrow = cpp.linear(states, down, None)
        ctx.save_for_backward(states, narrow, weight, down, up)
        ctx.scale = scale
        ctx.layer = layer
        frozen = cpp.linear(states, weight, layer.bias) if layer.stored is None else layer.multiply(states)
        return cpp.linear(narrow, up, None, frozen)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        states, narrow, weight, down, up = ctx.saved_tensors
        gradient, of_states = gradient.contiguous(), None
        of_narrow = cpp.linear(gradient, up.T, None)
        if ctx.needs_input_grad[0]:
            stored = ctx.layer.stored
            frozen = (
                cpp.linear(gradient, weight.T, None) if stored is None else stored.input_gradient(ctx.layer, gradient)
            )
            of_states = cpp.linear(of_narrow, down.T, None, frozen)
        of_up = _weight_gradient(narrow, gradient).T.to(torch.float32, memory_format=torch.contiguous_format)
        return of_states, None, _weight_gradient(of_narrow, states).float(), of_up.mul_(ctx.scale), None, None
