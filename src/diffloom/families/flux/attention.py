"""FLUX.1's attention, and its sequence split."""

from typing import Any

import torch
from diffusers.models.embeddings import apply_rotary_emb
from torch import Tensor

from diffloom.families.attention import QKV, project_out
from diffloom.kernels.attention import Kernel
from diffloom.kernels.cpu import norms
from diffloom.optimize.projections import project_together
from diffloom.split.group import Group
from diffloom.split.sequence import AttentionAcrossRanks, require_enough

Rope = tuple[Tensor, Tensor]
TEXT_QKV = "add_q_proj", "add_k_proj", "add_v_proj"


class JointAttention:
    """Attention over text and image tokens together, with normalised and rotated queries and keys."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Rope | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        streams = [(hidden_states, QKV, attn.norm_q, attn.norm_k)]
        if encoder_hidden_states is not None:
            streams.insert(0, (encoder_hidden_states, TEXT_QKV, attn.norm_added_q, attn.norm_added_k))
        queries, keys, values = [], [], []
        for states, names, norm_q, norm_k in streams:
            query, key, value = (
                each.unflatten(-1, (-1, attn.head_dim)) for each in project_together(attn, names, states)
            )
            queries.append((query, norm_q))
            keys.append((key, norm_k))
            values.append(value)
        query, key = (_normalise_and_rotate(parts, image_rotary_emb) for parts in (queries, keys))
        mixed = self.kernel(query, key, torch.cat(values, 1) if len(values) > 1 else values[0], attention_mask)
        if encoder_hidden_states is None:
            return mixed.flatten(2)
        text_part, image_part = mixed.split([part.shape[1] for part in values], 1)
        return project_out(attn, image_part), attn.to_add_out(text_part.flatten(2))


def _normalise_and_rotate(parts: list[tuple[Tensor, Any]], rope: Rope | None) -> Tensor:
    first = parts[0][0]
    # The faster ways do not call the norms, and DeepSpeed gathers their weights in hooks.
    is_watched = torch.jit.is_tracing() or torch.compiler.is_compiling() or any(n._forward_pre_hooks for _, n in parts)
    if rope is None or not first.is_cpu or is_watched:
        joined = torch.cat([norm(tensor) for tensor, norm in parts], 1)
        return joined if rope is None else apply_rotary_emb(joined, rope, sequence_dim=1)
    angles = torch.complex(*(table[:, ::2].float() for table in rope))
    lengths = [tensor.shape[1] for tensor, _ in parts]
    if all(norms.takes(tensor, tensor.shape[-1], norm.weight) for tensor, norm in parts):
        streams = zip(parts, angles.split(lengths), strict=True)
        rotated = [norms.rms_norm(tensor, norm.weight, None, norm.eps, own) for (tensor, norm), own in streams]
        return torch.cat(rotated, 1) if len(rotated) > 1 else rotated[0]
    if torch.is_grad_enabled():
        pairs = torch.cat([norm(tensor) for tensor, norm in parts], 1).float().unflatten(-1, (-1, 2))
        return torch.view_as_real(torch.view_as_complex(pairs) * angles[:, None]).flatten(3)
    # In place on one fp32 buffer: the stock steps allocate and pass over it about ten times.
    joined = torch.empty(first.shape[0], sum(lengths), *first.shape[2:], dtype=torch.float32)
    for slot, (tensor, norm) in zip(joined.split(lengths, 1), parts, strict=True):
        length = torch.linalg.vector_norm(slot.copy_(tensor), dim=-1, keepdim=True)
        slot.mul_(length.square_().div_(slot.shape[-1]).add_(norm.eps).rsqrt_()).mul_(norm.weight.float())
    torch.view_as_complex(joined.unflatten(-1, (-1, 2))).mul_(angles[:, None])
    return joined


class DividedTokens(AttentionAcrossRanks):
    """Each rank takes a share of the image tokens and of the text tokens."""

    def __init__(self, denoiser: Any, group: Group, kernel: Kernel) -> None:
        super().__init__(group, kernel)
        denoiser.x_embedder.register_forward_pre_hook(self._own_image_tokens)
        denoiser.context_embedder.register_forward_pre_hook(self._own_text_tokens)
        denoiser.pos_embed.register_forward_pre_hook(self._own_positions)
        denoiser.proj_out.register_forward_hook(self._all_image_tokens)

    def _own_image_tokens(self, module: Any, args: tuple[Tensor]) -> Tensor:
        require_enough(args[0].shape[1], "tokens", self._group.size)
        self._image_counts = self._group.lengths(args[0].shape[1])
        return self._group.own_part(args[0], 1)

    def _own_text_tokens(self, module: Any, args: tuple[Tensor]) -> Tensor:
        self._text_counts = self._group.lengths(args[0].shape[1])
        return self._group.own_part(args[0], 1)

    def _own_positions(self, module: Any, args: tuple[Tensor]) -> Tensor:
        self.token_counts = [text + image for text, image in zip(self._text_counts, self._image_counts, strict=True)]
        parts = args[0].split([sum(self._text_counts), sum(self._image_counts)])
        return torch.cat([self._group.own_part(ids, 0) for ids in parts])

    def _all_image_tokens(self, module: Any, args: Any, part: Tensor) -> Tensor:
        return self._group.concatenate(part, 1, self._image_counts)
