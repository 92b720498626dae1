"""LTX-2's transformer: its attention, a block that needs less memory, and its tensor and sequence parallelism."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from diffusers.models.transformers.transformer_ltx2 import LTX2Attention, LTX2VideoTransformerBlock
from torch import Tensor
from torch.utils._pytree import tree_map_only

from diffloom.device.memory import HOST
from diffloom.device.streams import upload
from diffloom.families.shared.fused_blocks import rms_modulate
from diffloom.families.shared.joint import replace_class
from diffloom.kernels import choices
from diffloom.runtime import calls
from diffloom.runtime.interface import Forward, Prediction, map_inputs
from diffloom.runtime.wrapping import wrap
from diffloom.spec import (
    Block,
    Config,
    DividedTokens,
    Group,
    Inputs,
    Kernel,
    Network,
    TensorSharder,
    divide_attention,
    divide_feed_forward,
)
from diffloom.spec.parts.attention import KernelProcessor, project, project_out

Rope = Sequence[Tensor]
"""The cosines and sines of a rotary embedding: [batch, heads, tokens, width / 2], or else [batch, tokens, channels]."""
TIMES = "sigma", "audio_sigma", "audio_timestep"
"""The transformer's arguments for a time, apart from the video's own timestep."""
TEXT_MASKS = "encoder_attention_mask", "audio_encoder_attention_mask"
_VIDEO_TIMES = "temb", "temb_ca_scale_shift", "temb_ca_gate"


def _rotate(attn: Network, states: Tensor, rope: Rope) -> Tensor:
    """Apply a rotary embedding to [batch, tokens, heads, width]. Each head has frequencies of its own."""
    heads = getattr(attn, "own_heads", slice(None))
    if attn.rope_type == "split":
        cos, sin = (table[:, heads].transpose(1, 2) for table in rope)
        pairs = states.reshape(*states.shape[:2], cos.shape[2], 2, -1)
        dim = -2
    else:
        cos, sin = (table.unflatten(2, (-1, attn.head_dim))[:, :, heads, ::2] for table in rope)
        pairs = states.unflatten(3, (-1, 2))
        dim = -1
    real, imaginary = pairs.unbind(dim)
    rotated = torch.addcmul(real * cos, imaginary, sin, value=-1), torch.addcmul(imaginary * cos, real, sin)
    return torch.stack([half.to(states.dtype) for half in rotated], dim).reshape(states.shape)


class Attention(KernelProcessor):
    """LTX-2's attention processor, with its gates, and the skipping that spatio-temporal guidance asks for."""

    def __call__(
        self,
        attn: Network,
        states: Tensor,
        context: Tensor | None,
        mask: Tensor | None,
        rope: Rope | None,
        key_rope: Rope | None,
        perturbation_mask: Tensor | None = None,
        all_perturbed: bool | None = None,
    ) -> Tensor:
        query, key, value = project(attn, states, states if context is None else context)
        attended = value
        if not all_perturbed:
            if rope is not None:
                query = _rotate(attn, query, rope)
                key = _rotate(attn, key, key_rope or rope)
            attended = self.kernel(query, key, value, None if mask is None else mask.unsqueeze(1))
            if perturbation_mask is not None:
                attended = torch.lerp(value, attended, perturbation_mask.unsqueeze(-1).to(value))
        if attn.to_gate_logits is not None:
            attended = attended * (2 * attn.to_gate_logits(states).sigmoid()).unsqueeze(-1)
        return project_out(attn, attended)


def _modulation(table: Tensor, time: Tensor | None, index: int) -> Tensor:
    """Return one shift, scale or gate: a row of a block's table, plus that part of the time embedding."""
    width = table.shape[1]
    return table[index] if time is None else table[index] + time[..., index * width : (index + 1) * width]


def _modulate(norm: Network, states: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    if choices.fuses("normalize", states):
        return rms_modulate(norm, states, scale=scale, shift=shift)
    return torch.addcmul(shift, norm(states), scale + 1)


class _Stream:
    """The video's or the sound's tokens on their way through a block. Their layers' names differ by a prefix."""

    def __init__(self, block: Network, stream: str, states: Tensor, time: Tensor) -> None:
        self.states = states
        self._block = block
        self._stream = stream
        self._prefix = "" if stream == "video" else "audio_"
        self._time = time

    def _own(self, name: str) -> Any:
        return getattr(self._block, self._prefix + name)

    def _modulation(self, index: int) -> Tensor:
        return _modulation(self._own("scale_shift_table"), self._time, index)

    def _add(self, norm: str, layer: Callable[[Tensor], Tensor], first: int) -> None:
        """Add a layer's gated result. `first` is the index of its shift, which its scale and its gate follow."""
        result = layer(_modulate(self._own(norm), self.states, self._modulation(first), self._modulation(first + 1)))
        self.states = torch.addcmul(self.states, result, self._modulation(first + 2))

    def attend_to_itself(self, **arguments: object) -> None:
        self._add("norm1", functools.partial(self._own("attn1"), **arguments), 0)

    def attend_to_text(self, text: Tensor, mask: Tensor | None, time: Tensor | None) -> None:
        if self._block.cross_attn_adaln:
            shift, scale = (_modulation(self._own("prompt_scale_shift_table"), time, index) for index in (0, 1))
            text = torch.addcmul(shift, text, scale + 1)
        attend = functools.partial(self._own("attn2"), encoder_hidden_states=text, attention_mask=mask)
        if getattr(self._block, f"{self._stream}_cross_attn_adaln"):
            self._add("norm2", attend, 6)
        else:
            self.states = self.states + attend(self._own("norm2")(self.states))

    def feed_forward(self) -> None:
        self._add("norm3", self._own("ff"), 3)


class LeanBlock(LTX2VideoTransformerBlock):
    """An LTX-2 block that fuses its modulations, and computes each only when it needs it.

    With a timestep for each token, as in image-to-video, all nine together would take gigabytes.
    """

    def __call__(self, *args: object, **kwargs: object) -> Any:
        if "all_perturbed" in kwargs:  # Compiled code cannot branch on the tensor that the transformer passes.
            kwargs["all_perturbed"] = bool(kwargs["all_perturbed"])
            kwargs |= {"perturbation_mask": None} if kwargs["all_perturbed"] else {}
        return super().__call__(*args, **kwargs)

    def forward(
        self,
        hidden_states: Tensor,
        audio_hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        audio_encoder_hidden_states: Tensor,
        temb: Tensor,
        temb_audio: Tensor,
        temb_ca_scale_shift: Tensor,
        temb_ca_audio_scale_shift: Tensor,
        temb_ca_gate: Tensor,
        temb_ca_audio_gate: Tensor,
        temb_prompt: Tensor | None = None,
        temb_prompt_audio: Tensor | None = None,
        video_rotary_emb: Any = None,
        audio_rotary_emb: Any = None,
        ca_video_rotary_emb: Any = None,
        ca_audio_rotary_emb: Any = None,
        encoder_attention_mask: Tensor | None = None,
        audio_encoder_attention_mask: Tensor | None = None,
        self_attention_mask: Tensor | None = None,
        audio_self_attention_mask: Tensor | None = None,
        a2v_cross_attention_mask: Tensor | None = None,
        v2a_cross_attention_mask: Tensor | None = None,
        use_a2v_cross_attention: bool = True,
        use_v2a_cross_attention: bool = True,
        perturbation_mask: Tensor | None = None,
        all_perturbed: bool | None = None,
    ) -> Any:
        video = _Stream(self, "video", hidden_states, temb)
        audio = _Stream(self, "audio", audio_hidden_states, temb_audio)
        skip = {"perturbation_mask": perturbation_mask, "all_perturbed": all_perturbed} if self.perturbed_attn else {}
        video.attend_to_itself(query_rotary_emb=video_rotary_emb, attention_mask=self_attention_mask, **skip)
        audio.attend_to_itself(query_rotary_emb=audio_rotary_emb, attention_mask=audio_self_attention_mask, **skip)
        video.attend_to_text(encoder_hidden_states, encoder_attention_mask, temb_prompt)
        audio.attend_to_text(audio_encoder_hidden_states, audio_encoder_attention_mask, temb_prompt_audio)

        # Each of these tables has a scale and a shift for either direction, and then a gate.
        video_table = self.video_a2v_cross_attn_scale_shift_table
        audio_table = self.audio_a2v_cross_attn_scale_shift_table
        sides = (
            (self.audio_to_video_norm, video.states, video_table, temb_ca_scale_shift),
            (self.video_to_audio_norm, audio.states, audio_table, temb_ca_audio_scale_shift),
        )

        def modulated(first: int) -> list[Tensor]:
            return [
                _modulate(norm, states, _modulation(table, time, first + 1), _modulation(table, time, first))
                for norm, states, table, time in sides
            ]

        if use_a2v_cross_attention:
            heard = self.audio_to_video_attn(
                *modulated(0), a2v_cross_attention_mask, ca_video_rotary_emb, ca_audio_rotary_emb
            )
            video.states = torch.addcmul(video.states, heard, video_table[4] + temb_ca_gate)
        if use_v2a_cross_attention:
            seen = self.video_to_audio_attn(
                *modulated(2)[::-1], v2a_cross_attention_mask, ca_audio_rotary_emb, ca_video_rotary_emb
            )
            audio.states = torch.addcmul(audio.states, seen, audio_table[4] + temb_ca_audio_gate)
        video.feed_forward()
        audio.feed_forward()
        return video.states, audio.states


def compute_ropes_portably(network: Network) -> None:
    """Make a network compute its rotary embeddings, which need float64, on the CPU if its device is not a GPU."""
    for module in network.modules():
        if getattr(module, "double_precision", False):
            wrap(module, "forward", _on_cpu_unless_gpu)


def _on_cpu_unless_gpu(forward: Callable[..., Rope], /, *args: object, device: torch.device) -> Rope:
    if device.type in ("cpu", "cuda", "meta"):
        return forward(*args, device=device)
    tables = forward(*tree_map_only(Tensor, Tensor.cpu, args), device=HOST)
    return tuple(table.to(device) for table in tables)


def tune(denoiser: Network, index: Config) -> None:
    replace_class(denoiser, LTX2VideoTransformerBlock, LeanBlock)
    compute_ropes_portably(denoiser)


def blocks(denoiser: Network) -> list[Block]:
    return [Block(f"transformer_blocks.{index}", 1, _both_inputs) for index in range(len(denoiser.transformer_blocks))]


def _both_inputs(block: Network, hidden_states: Tensor, audio_hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    return hidden_states, audio_hidden_states


def prepare_inputs(forward: Forward, inputs: Inputs) -> Prediction:
    """Copy the times to the device without waiting for it, and drop the text's masks if they hide nothing.

    The connectors fill the padding with learned tokens, so the masks are all ones, and only slow attention down.
    """
    if torch.compiler.is_compiling():
        return forward(inputs)
    device = inputs["hidden_states"].device
    inputs = map_inputs(lambda time: upload(time, device), inputs, TIMES if device.type == "cuda" else ())
    call = calls.current() or calls.Call()
    for name in TEXT_MASKS:
        mask = inputs.get(name)
        if mask is not None and call.get_or_compute(name, mask, functools.partial(_hides_nothing, mask)):
            inputs = inputs | {name: None}
    return forward(inputs)


def _hides_nothing(mask: Tensor) -> bool:
    return mask.ndim == 2 and bool(mask.cpu().all())


def text_projections(denoiser: Network) -> list[Network]:
    """List the layers for the text's keys and values. From LTX-2.3 on there are none: the time changes their input."""
    if denoiser.prompt_modulation:
        return []
    attentions = (attention for block in denoiser.transformer_blocks for attention in (block.attn2, block.audio_attn2))
    captions: list[Any] = [child for name, child in denoiser.named_children() if name.endswith("caption_projection")]
    layers = [layer for caption in captions for layer in (caption.linear_1, caption.linear_2)]
    return layers + [layer for attention in attentions for layer in (attention.to_k, attention.to_v)]


def read_together(module: Network) -> list[tuple[str, ...]]:
    return [("to_k", "to_v")] if isinstance(module, LTX2Attention) else []


def set_attention(denoiser: Network, sequence: Group, kernel: Kernel) -> None:
    """Install the attention processors. A sequence split divides the video's tokens, and every rank has all sound."""
    for module in denoiser.modules():
        if isinstance(module, LTX2Attention):
            module.set_processor(Attention(kernel))
    if sequence.size == 1:
        return
    divided = DividedTokens(sequence, kernel)
    dims = {"hidden_states": 1, "video_rotary_emb": -2, "ca_video_rotary_emb": -2}
    divided.divide_at(denoiser.transformer_blocks, dims, ["hidden_states"])
    denoiser.transformer_blocks[-1].register_forward_hook(functools.partial(_with_whole_video, divided))
    for block in denoiser.transformer_blocks:
        block.register_forward_pre_hook(functools.partial(_with_own_times, sequence), with_kwargs=True)
        block.attn1.set_processor(Attention(divided))
        block.video_to_audio_attn.set_processor(Attention(functools.partial(_attend_to_whole_video, divided, kernel)))


def _with_own_times(group: Group, block: Network, args: object, kwargs: Inputs) -> tuple[object, Inputs]:
    """Cut the video's time embeddings to this rank's tokens, if they have an entry for each token."""
    return args, map_inputs(lambda time: group.own_part(time, 1) if time.shape[1] > 1 else time, kwargs, _VIDEO_TIMES)


def _with_whole_video(divided: DividedTokens, block: Network, args: object, output: Sequence[Tensor]) -> Any:
    return divided.gathered(output[0]), output[1]


def _attend_to_whole_video(
    divided: DividedTokens, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> Tensor:
    keys, values = divided.gathered(torch.cat([key, value])).chunk(2)
    return kernel(query, keys, values, mask)


def divide(denoiser: Network, sharder: TensorSharder) -> None:
    """Apply tensor parallelism to every block's six attentions and two MLPs."""
    for block in denoiser.transformer_blocks:
        attentions = [block.attn1, block.attn2, block.audio_attn1, block.audio_attn2]
        # Between the streams, the rotary embedding has the video's number of heads, and the attention the sound's.
        if block.attn1.heads == block.audio_attn1.heads:
            attentions += [block.audio_to_video_attn, block.video_to_audio_attn]
        for attention in attentions:
            if heads := sharder.share(attention.heads):
                divide_attention(sharder, attention)
                attention.own_heads = slice(heads.start, heads.stop)
                if attention.to_gate_logits is not None:
                    sharder.column_parallel(attention.to_gate_logits, heads)
        for mlp in (block.ff, block.audio_ff):
            divide_feed_forward(sharder, [mlp.net[0].proj], mlp.net[2])
