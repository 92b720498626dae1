"""The parts from which each family builds the versions of its transformer blocks that use fused GPU kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from diffloom.kernels.dispatch import run_fused
from diffloom.spec import Network

LARGEST_FP16 = 65504


@dataclass(frozen=True)
class BlockHalf:
    """The tokens and the layers of the text's or the image's half of a double-stream block."""

    states: Tensor
    modulations: Sequence[Tensor]
    """The shift, scale and gate of the attention, and then those of the MLP. Each is [batch, 1, width]."""
    first_norm: Network
    second_norm: Network
    mlp: Callable[[Tensor], Tensor]

    def attention_input(self) -> Tensor:
        return modulate(self.first_norm, self.states, *self.modulations[:2])

    def output(self, attended: Tensor) -> Tensor:
        """Add the attention's result to the tokens, and then apply the MLP."""
        _, _, attention_gate, shift, scale, mlp_gate = self.modulations
        states = torch.addcmul(self.states, attended, attention_gate)
        return torch.addcmul(states, self.mlp(modulate(self.second_norm, states, shift, scale)), mlp_gate)


def double_block(attention: Network, text: BlockHalf, image: BlockHalf, **arguments: object) -> tuple[Tensor, Tensor]:
    """Run a double-stream block, in which text and image have their own layers. Return the text, then the image."""
    attended_image, attended_text = attention(
        hidden_states=image.attention_input(), encoder_hidden_states=text.attention_input(), **arguments
    )
    return within_fp16(text.output(attended_text)), image.output(attended_image)


def split_modulations(embedding: Tensor, count: int) -> Sequence[Tensor]:
    """Split a time embedding into this many shifts, scales and gates, each [batch, 1, width]."""
    return embedding.reshape(len(embedding), 1, -1).chunk(count, -1)


def modulate(norm: Network, states: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """Apply a layer norm without weights, and then a scale and a shift."""
    return run_fused("normalize", states, None, scale, shift, None, None, norm.eps, True)


def gain_of(norm: Network) -> Tensor:
    """Return the vector that an RMS norm multiplies by: its weight, or for a zero-centred norm 1 plus its weight."""
    return getattr(norm, "gain", norm.weight)


def rms_modulate(
    norm: Network,
    states: Tensor,
    *,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    gate: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Apply an RMS norm, and then whichever of a scale, a shift, a gate and a residual connection are given."""
    return run_fused("normalize", states, gain_of(norm), scale, shift, gate, residual, norm.eps, False)


def swiglu(gate: Network, up: Network, down: Network, states: Tensor) -> Tensor:
    """Run the MLP `down(silu(gate(states)) * up(states))`."""
    return down(run_fused("activate", gate(states), up(states), None, "silu"))


def within_fp16(states: Tensor) -> Tensor:
    """Clamp infinities in place if the tensor is in fp16, as the stock blocks do."""
    return states.clamp_(-LARGEST_FP16, LARGEST_FP16) if states.dtype == torch.float16 else states
