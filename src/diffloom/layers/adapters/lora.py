"""LoRA (Hu et al. 2021), whose change to a weight is the product of two low-rank matrices."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from diffloom.kernels import dispatch
from diffloom.kernels.cpu import matmul as cpp
from diffloom.kernels.matmul import is_emulated, is_pointwise
from diffloom.layers.adapters.base import LearnedAdapter, Parts, Scale, Style, Update, require_matrix_shape, scaled
from diffloom.layers.adapters.dropout import Dropout
from diffloom.layers.layer import Layer, Product


def apply_tucker_core(core: Tensor, down: Tensor) -> Tensor:
    """Multiply a Tucker-decomposed convolution adapter's core tensor into its down matrix, and return the result."""
    return torch.einsum("ab...,bi->ai...", core, down.flatten(1)).flatten(1)


def require_low_rank_shapes(up: Tensor, down: Tensor, shape: torch.Size) -> None:
    """Raise ValueError unless `up @ down` is defined and fits a weight of this shape."""
    require_matrix_shape((len(up), down.shape[1]) if up.shape[1] == len(down) > 0 else (), shape)


@dataclass(eq=False)
class LowRank(Update):
    """A LoRA's update to one weight, which is `up @ down`."""

    endings: ClassVar = {
        "down": r"(?:\.lora_A(?:\.\w+)?|[._]lora(?:_linear_layer)?[._]down|(?<=_lora\d)\.down)\.weight|\.lora_A",
        "up": r"(?:\.lora_B(?:\.\w+)?|[._]lora(?:_linear_layer)?[._]up|(?<=_lora\d)\.up)\.weight|\.lora_B",
        "mid": r"\.lora_mid\.weight",
    }
    rank_roles = ("down",)
    stacks = True

    down: Tensor
    """The LoRA's first matrix, of shape [rank, inputs], followed by the kernel dimensions for a convolution."""
    up: Tensor
    """The LoRA's second matrix, of shape [outputs, rank]."""

    @classmethod
    def read(cls, parts: Parts, shape: torch.Size, alpha_scale: float, strength: float) -> Self:
        up = parts["up"].flatten(1)
        down = parts["down"]
        if down.ndim > 2 and down.shape[1] != shape[1]:  # A convolution's `down` may also be stored flattened.
            raise ValueError
        down = apply_tucker_core(parts["mid"], down) if "mid" in parts else down.flatten(1)
        require_low_rank_shapes(up, down, shape)
        return cls(down.reshape(-1, *shape[1:]), up * (alpha_scale * strength))

    def tensors(self, style: Style) -> dict[str, Tensor]:
        up = self.up.reshape(*self.up.shape, *[1] * (self.down.ndim - 2))
        if style == "diffusers":
            return {"lora_A.weight": self.down, "lora_B.weight": up}
        return {"lora_down.weight": self.down, "lora_up.weight": up, "alpha": torch.tensor(float(len(self.down)))}

    def delta(self) -> Tensor:
        return self.up @ self.down.flatten(1)

    def add_to(self, weight: Tensor) -> Tensor:
        return self.delta().view(weight.shape).to(weight.dtype).add_(weight)  # Under autocast, `delta` has 16 bits.

    def select(self, dim: int, indices: Tensor) -> Self:
        return replace(self, down=self.down[:, indices]) if dim else replace(self, up=self.up[indices])

    def stacked(self, updates: Sequence[Update | None], rows: Sequence[int]) -> "LowRank":
        """Combine several layers' LoRAs into one. Unless they share `down`, their ranks add up."""
        downs = [update.down for update in updates if isinstance(update, LowRank)]
        is_shared = all(down.equal(self.down) for down in downs)
        ups = [
            update.up if isinstance(update, LowRank) else torch.zeros(count, len(self.down) if is_shared else 0)
            for update, count in zip(updates, rows, strict=True)
        ]
        return LowRank(self.down, torch.cat(ups)) if is_shared else LowRank(torch.cat(downs), torch.block_diag(*ups))

    def apply(
        self, layer: Layer, base_forward: Product, states: Tensor, scale: Scale, dropout: Product | None = None
    ) -> Tensor:
        is_linear = self.down.ndim == 2
        if not is_linear and layer.groups > 1:  # A grouped convolution's LoRA cannot run as two small convolutions.
            return super().apply(layer, base_forward, states, scale)
        if is_linear and not dropout and self._can_train_fused(layer, base_forward, states, scale):
            inputs = states.to(layer.weight.dtype).contiguous()
            return _FusedLoraFunction.apply(inputs, layer.weight, self.down, self.up, scale, layer)
        output = base_forward(states)
        down = self.down.to(output.dtype)
        up = self.up.to(output.dtype)
        states = states.to(output.dtype)
        # On a CPU that emulates this dtype, the dispatched matmuls are faster, since they convert to fp32.
        upcasts = not (torch.is_grad_enabled() or torch.compiler.is_compiling()) and is_emulated(output)
        if is_pointwise(layer) and not upcasts:
            hidden = F.linear(states if is_linear else states.movedim(1, -1), down.flatten(1))
        else:
            hidden = layer.multiply_by(states, down, None).movedim(-1 if is_linear else 1, -1)
        hidden = dropout(hidden) if dropout else hidden
        output = output if is_linear else output.movedim(1, -1)
        if upcasts:
            output = output + scaled(dispatch.run("linear", hidden, up, None), scale)
        else:  # Scaling and adding inside the matmul saves two passes over the output.
            if isinstance(scale, Tensor):
                hidden = scaled(hidden, scale)
                scale = 1
            add = torch.addmm if torch.is_grad_enabled() else Tensor.addmm_
            hidden = hidden.reshape(-1, len(down)).to(output.dtype)
            output = add(output.reshape(-1, len(up)), hidden, up.T, alpha=scale).view(output.shape)
        return output if is_linear else output.movedim(-1, 1)

    def _can_train_fused(self, layer: Layer, base_forward: Product, states: Tensor, scale: Scale) -> bool:
        """Return whether `_FusedLoraFunction` can train this LoRA with the C++ kernels."""
        if not (torch.is_grad_enabled() and states.is_cpu) or torch.compiler.is_compiling():
            return False
        is_only_adapter = base_forward == layer.multiply and not isinstance(scale, Tensor)
        # The backward matmuls sum over the rank and the outputs, which the bf16 kernel reads in pairs.
        is_even = len(self.down) % 2 == len(self.up) % 2 == 0
        is_trained = self.down.requires_grad and self.down.dtype == torch.float32
        if not (is_only_adapter and is_even and is_trained) or layer.weight.requires_grad:
            return False
        dtype = layer.weight.dtype
        if layer.stored is None:
            return cpp.supports(states.to(dtype), layer.weight, layer.bias, min_rows=1)
        return layer.stored.has_input_gradient and cpp.supports(states.to(dtype), self.down.to(dtype), None, min_rows=1)


class LearnedLora(LearnedAdapter):
    """One layer's trainable LoRA, with optional dropout."""

    stored_names: ClassVar = {"lora_A": "lora_A.weight", "lora_B": "lora_B.weight"}
    salt: Tensor

    def __init__(self, shape: tuple[int, ...], rank: int, alpha: float, factor: int | None) -> None:
        super().__init__(shape, rank, alpha, factor)
        self.add_parameters(lora_A=(rank, *shape[1:]), lora_B=(shape[0], rank, *[1] * (len(shape) - 2)))
        self._dropout: Dropout | None = None

    def add_dropout(self, dropout: Dropout, salt: int) -> None:
        """Turn dropout on for this layer. `salt` makes its masks differ from those of other layers."""
        self._dropout = dropout
        self.register_buffer("salt", torch.tensor(salt), persistent=False)  # An int would be compiled into the graph.

    def forward(self, layer: Layer, base_forward: Product, states: Tensor) -> Tensor:
        if not (self._dropout and self._dropout.seeds is not None and torch.is_grad_enabled()):
            return super().forward(layer, base_forward, states)
        update = LowRank(self.get_parameter("lora_A"), self.get_parameter("lora_B").flatten(1))
        dropout = functools.partial(self._dropout.thinned, self.salt)
        return update.apply(layer, base_forward, states, self.scale, dropout)

    def norm(self) -> Tensor:
        """Return the Frobenius norm of the LoRA's change, from two small Gram matrices instead of the full change."""
        down = self.get_parameter("lora_A").flatten(1)
        up = self.get_parameter("lora_B").flatten(1)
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
        if name == "lora_B":
            return torch.zeros(shape)
        bound = shape[1:].numel() ** -0.5
        return torch.empty(shape).uniform_(-bound, bound, generator=generator)


def _transposed_matmul(thin: Tensor, wide: Tensor) -> Tensor:
    """Return `thin.T @ wide` over all tokens, for the gradient of a LoRA matrix.

    The C++ kernel computes it if the number of tokens is even.
    """
    thin = thin.flatten(0, -2)
    wide = wide.flatten(0, -2)
    return thin.T @ wide if len(wide) % 2 else cpp.linear(thin.T, wide.T, None)


class _FusedLoraFunction(torch.autograd.Function):
    """A frozen linear layer and its trained LoRA as one autograd node on a CPU.

    It replaces six nodes of the backward pass, most of which would pass over full-width tensors.
    """

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, down: Tensor, up: Tensor, scale: float, layer: Layer
    ) -> Tensor:
        down = down.to(states.dtype)
        up = (up * scale).to(states.dtype)
        hidden = cpp.linear(states, down, None)
        ctx.save_for_backward(states, hidden, weight, down, up)
        ctx.scale = scale
        ctx.layer = layer
        frozen = cpp.linear(states, weight, layer.bias) if layer.stored is None else layer.multiply(states)
        return cpp.linear(hidden, up, None, add_to=frozen)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        states, hidden, weight, down, up = ctx.saved_tensors
        gradient = gradient.contiguous()
        hidden_gradient = cpp.linear(gradient, up.T, None)
        input_gradient = None
        if ctx.needs_input_grad[0]:
            stored = ctx.layer.stored
            frozen = (
                cpp.linear(gradient, weight.T, None) if stored is None else stored.input_gradient(ctx.layer, gradient)
            )
            input_gradient = cpp.linear(hidden_gradient, down.T, None, add_to=frozen)
        up_gradient = _transposed_matmul(hidden, gradient).T.to(torch.float32, memory_format=torch.contiguous_format)
        down_gradient = _transposed_matmul(hidden_gradient, states).float()
        return input_gradient, None, down_gradient, up_gradient.mul_(ctx.scale), None, None
