"""The blocks of the joint-attention transformers, with their norms, modulations and activations in fused kernels.

Each family reads its block's modulations in its own way, and then hands over to these.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from diffloom.kernels.dispatch import run_fused
from diffloom.layers.joining import as_one
from diffloom.runtime.stock import Network

_LARGEST_FP16 = 65504


@dataclass(frozen=True)
class Stream:
    """The text's or the image's half of a double block."""

    states: Tensor
    modulations: Sequence[Tensor]
    """The shift, scale and gate of the attention, and then those of the MLP. Each is [batch, 1, width]."""
    first_norm: Network
    second_norm: Network
    mlp: Callable[[Tensor], Tensor]

    def attention_input(self) -> Tensor:
        return modulate(self.first_norm, self.states, *self.modulations[:2])

    def output(self, attended: Tensor) -> Tensor:
        _, _, attention_gate, shift, scale, mlp_gate = self.modulations
        states = torch.addcmul(self.states, attended, attention_gate)
        return torch.addcmul(states, self.mlp(modulate(self.second_norm, states, shift, scale)), mlp_gate)


def modulate(norm: Network, states: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """Apply a layer norm without weights, and then a scale and a shift."""
    return run_fused("normalize", states, None, scale, shift, None, None, norm.eps, True)


def modulations_of(embedding: Tensor, count: int) -> Sequence[Tensor]:
    """Divide each batch entry's embedding into this many tensors of [batch, 1, width]."""
    return embedding.reshape(len(embedding), 1, -1).chunk(count, -1)


def double_block(attention: Network, text: Stream, image: Stream, **arguments: object) -> tuple[Tensor, Tensor]:
    """Return the text's and the image's states after a block in which each has its own layers."""
    of_image, of_text = attention(
        hidden_states=image.attention_input(), encoder_hidden_states=text.attention_input(), **arguments
    )
    return within_fp16(text.output(of_text)), image.output(of_image)


def join_tokens(text: Tensor, image: Tensor) -> Tensor:
    """Return the text's tokens and then the image's. They are not copied if the block before has just divided them."""
    whole = as_one([text, image], 1)
    return torch.cat([text, image], 1) if whole is None else whole


def within_fp16(states: Tensor) -> Tensor:
    """Clamp infinities in fp16, as the stock blocks do."""
    return states.clamp_(-_LARGEST_FP16, _LARGEST_FP16) if states.dtype == torch.float16 else states
