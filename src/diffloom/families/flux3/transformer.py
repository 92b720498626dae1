"""Speeding up and splitting FLUX.3's transformer.

The text, the image and any references each pass through blocks of their own, and then together through single blocks.
"""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.transformers.transformer_flux3 import Flux3ModeTransformerBlock, Flux3SingleTransformerBlock
from torch import Tensor, nn

from diffloom.device.streams import upload
from diffloom.families.shared.fused_blocks import modulate
from diffloom.families.shared.joint import replace_class
from diffloom.families.shared.joint_attention import Heads, additive_mask, attention_inputs, rope_of_tables
from diffloom.kernels.dispatch import run_fused
from diffloom.optimize.projections import project_together
from diffloom.runtime import calls
from diffloom.runtime.interface import map_inputs
from diffloom.runtime.wrapping import wrap
from diffloom.spec import Block, Config, DividedTokens, Forward, Group, Inputs, Kernel, Network
from diffloom.spec.parts.attention import QKV, KernelProcessor, project_out
from diffloom.spec.structure import attentions, input_tokens

TEXT = "encoder_hidden_states"
REFERENCES = "image_cond_hidden_states"
TARGET_TIME = "target_timestep"
OPTIONS = "attention_kwargs"
TEXT_MASK = "text_mask"
"""The entry of `attention_kwargs` that says which of a batch's text tokens exist, if its texts differ in length."""
POSITION_AXES = 4
_STREAMS = "image", "image_cond", "txt"
MODULATIONS = [f"{kind}_stream_modulations.{stream}" for kind in ("early", "single") for stream in _STREAMS]
_OWN_BLOCKS = {TEXT: "txt_mode_blocks", "hidden_states": "mode_blocks.image", REFERENCES: "mode_blocks.image_cond"}
"""The list of blocks through which each argument's tokens pass alone, in the order in which the lists run."""
_SINGLE_BLOCKS = "single_transformer_blocks"
_POSITIONS = {TEXT: "txt_ids", "hidden_states": "img_ids", REFERENCES: "image_cond_ids"}
_may_have_references = ContextVar("may_have_references", default=True)


def blocks(denoiser: Network) -> list[Block]:
    """List the blocks in the order in which they run. Those of the references run only in an edit."""
    listed = []
    for argument, name in _OWN_BLOCKS.items():
        count = len(denoiser.get_submodule(name))
        listed += [
            Block(
                f"{name}.{index}",
                cost=float(argument == "hidden_states"),
                stand_in=input_tokens,
                skips_to=f"{_SINGLE_BLOCKS}.0" if index == count - 1 else None,
                may_start_stage=argument != REFERENCES,
                may_be_skipped=argument != TEXT,
            )
            for index in range(count)
        ]
    numbers = range(len(denoiser.single_transformer_blocks))
    return listed + [Block(f"{_SINGLE_BLOCKS}.{index}", 1, input_tokens) for index in numbers]


def tune(denoiser: Network, index: Config) -> None:
    """Compute each modulation once and not for every token, and let texts of different lengths share a batch."""
    for name in MODULATIONS:
        wrap(denoiser.get_submodule(name), "forward", _for_first_token)
    wrap(denoiser.norm_out, "forward", _with_one_time)
    for attention in attentions(denoiser):
        attention.norm_q.input_dtype = attention.norm_k.input_dtype = denoiser.proj_out.weight.dtype
    wrap(denoiser, "forward", _with_mask_in_positions, _noting_references)
    wrap(denoiser.pos_embed, "forward", _with_mask_in_sines)


def _noting_references(forward: Callable[..., object], /, *args: object, **inputs: object) -> object:
    if torch.compiler.is_compiling():
        return forward(*args, **inputs)
    reset = _may_have_references.set(bool(args) or inputs.get(REFERENCES) is not None)
    try:
        return forward(*args, **inputs)
    finally:
        _may_have_references.reset(reset)


def _for_first_token(forward: Callable[[Tensor], Tensor], time: Tensor) -> Tensor:
    """Run a modulation layer for one token, since all tokens of an image or a text have the same time.

    The result broadcasts. An edit needs it repeated, since the image's and the references' are concatenated.
    """
    modulation = forward(time[:, 0].contiguous())[:, None]  # Given a 3-D slice, torch would copy the weight.
    is_repeated = torch.compiler.is_compiling() or _may_have_references.get()
    return modulation.expand(-1, time.shape[1], -1) if is_repeated else modulation


def _with_one_time(forward: Callable[[Tensor, Tensor], Tensor], states: Tensor, time: Tensor) -> Tensor:
    return forward(states, time[:, 0][:, None])


def _with_mask_in_positions(forward: Callable[..., object], /, *args: object, **inputs: Any) -> object:
    """Append the text's mask to the position ids, as a column for each batch entry that is 1 at its missing tokens.

    The stock blocks take no mask, but they hand the rotary tables, which are made of these ids, to every attention.
    """
    if (mask := (inputs.get(OPTIONS) or {}).get(TEXT_MASK)) is not None:
        given = [name for name in _POSITIONS.values() if inputs.get(name) is not None]
        inputs |= {name: F.pad(inputs[name], (0, len(mask))) for name in given}
        inputs["txt_ids"][:, POSITION_AXES:] = mask.logical_not().T
    return forward(*args, **inputs)


def _with_mask_in_sines(forward: Callable[[Tensor], tuple[Tensor, Tensor]], ids: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = forward(ids)
    return cos, torch.cat([sin, ids[:, POSITION_AXES:]], 1) if ids.shape[1] > POSITION_AXES else sin


def upload_target_time(forward: Forward, inputs: Inputs) -> Tensor:
    """Copy the time at which a step ends to the latents' device, since the scheduler keeps its times on the CPU."""
    device = inputs["hidden_states"].device
    return forward(map_inputs(functools.partial(upload, device=device), inputs, [TARGET_TIME]))


def mask_shorter_texts(forward: Forward, inputs: Inputs) -> Tensor:
    """Mask the zeros that fill up the shorter texts of a batch. The GPU is waited for once in each pipeline call."""
    text = inputs[TEXT]
    if len(text) == 1 or torch.compiler.is_compiling():
        return forward(inputs)
    call = calls.current() or calls.Call()
    mask = call.get_or_compute(mask_shorter_texts, text, functools.partial(_mask_of, text))
    return forward(inputs if mask is None else inputs | {OPTIONS: (inputs.get(OPTIONS) or {}) | {TEXT_MASK: mask}})


def _mask_of(text: Tensor) -> Tensor | None:
    is_token = text.any(-1)
    return None if is_token.all() else is_token


class _WideRMSNorm(nn.RMSNorm):
    """An RMS norm that computes in fp32, in which its weight is kept, whatever the dtype of its input."""

    input_dtype = torch.float32

    @property
    def gain(self) -> Tensor:
        """The weight for the fused kernels. That of a CPU takes it in the input's dtype."""
        return self.weight.to(self.input_dtype) if self.weight.is_cpu else self.weight

    def forward(self, states: Tensor) -> Tensor:
        return F.rms_norm(states.float(), self.normalized_shape, self.weight.float(), self.eps).to(states.dtype)


class _Attention(KernelProcessor):
    """The attention processor of all of FLUX.3's blocks."""

    def __call__(
        self, attn: Network, hidden_states: Tensor, attention_mask: Tensor | None, image_rotary_emb: Sequence[Tensor]
    ) -> Tensor:
        heads = Heads.split(project_together(attn, QKV, hidden_states), attn.norm_q, attn.norm_k)
        cos, sin = image_rotary_emb
        if sin.shape[1] > attn.head_dim:
            attention_mask = additive_mask(sin[:, attn.head_dim :].T == 0, heads.value)
        inputs = attention_inputs([heads], rope_of_tables((cos, sin[:, : attn.head_dim])))
        return project_out(attn, self.kernel(*inputs, attention_mask))


class _DividedTogether(DividedTokens):
    """Sequence parallelism for the attention over some of the text, the image and the references."""

    def __init__(self, group: Group, kernel: Kernel, streams: Sequence[str]) -> None:
        super().__init__(group, kernel)
        self._streams = streams

    def count(self, forward: Callable[..., object], /, **inputs: Any) -> object:
        """Note how many tokens each rank will get. This wraps the denoiser's `forward`, before they are divided."""
        given = [inputs[name] for name in self._streams if inputs.get(name) is not None]
        counts = [self._group.lengths(tokens.shape[1]) for tokens in given]
        self._token_counts = [sum(of_rank) for of_rank in zip(*counts, strict=True)]
        return forward(**inputs)


def set_attention(denoiser: Network, sequence: Group, kernel: Kernel) -> None:
    replace_class(denoiser, nn.RMSNorm, _WideRMSNorm)
    denoiser.set_attn_processor(_Attention(kernel))
    if sequence.size == 1:
        return
    divided = DividedTokens(sequence, kernel)
    by_token = dict.fromkeys((*_POSITIONS, *_POSITIONS.values()), -2)
    divided.divide_inputs(denoiser, by_token | {OPTIONS: -1}, ["hidden_states"])
    divided.gather_after(denoiser.proj_out)
    streams = {name: [argument] for argument, name in _OWN_BLOCKS.items()} | {_SINGLE_BLOCKS: [*_OWN_BLOCKS]}
    for name, arguments in streams.items():
        together = _DividedTogether(sequence, kernel, arguments)
        wrap(denoiser, "forward", together.count)
        for attention in attentions(denoiser.get_submodule(name)):
            attention.set_processor(_Attention(together))


def _attention_and_mlp(block: Network, normalized: Tensor, image_rotary_emb: Sequence[Tensor]) -> Tensor:
    gate, value = block.ff.linear_in(normalized).chunk(2, -1)
    output = block.ff.linear_out(run_fused("activate", gate, value, None, "silu"))
    return output.add_(block.attn(hidden_states=normalized, image_rotary_emb=image_rotary_emb))


def _fused_own_block(
    block: Network, hidden_states: Tensor, temb_mod: Tensor, image_rotary_emb: Sequence[Tensor]
) -> Tensor:
    shift, scale, gate = temb_mod.chunk(3, -1)
    normalized = modulate(block.norm, hidden_states, shift, scale)
    return torch.addcmul(hidden_states, _attention_and_mlp(block, normalized, image_rotary_emb), gate)


def _fused_single_block(
    block: Network,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb_mod: Tensor,
    temb_mod_context: Tensor,
    image_rotary_emb: Sequence[Tensor],
) -> tuple[Tensor, Tensor]:
    shift, scale, gate = temb_mod.chunk(3, -1)
    text_shift, text_scale, text_gate = temb_mod_context.chunk(3, -1)
    text = modulate(block.norm, encoder_hidden_states, text_shift, text_scale)
    normalized = torch.cat([text, modulate(block.norm, hidden_states, shift, scale)], 1)
    output = _attention_and_mlp(block, normalized, image_rotary_emb)
    text_output, image_output = output.tensor_split([text.shape[1]], 1)
    text_states = torch.addcmul(encoder_hidden_states, text_output, text_gate)
    return text_states, torch.addcmul(hidden_states, image_output, gate)


FUSED_BLOCKS = {Flux3ModeTransformerBlock: _fused_own_block, Flux3SingleTransformerBlock: _fused_single_block}
