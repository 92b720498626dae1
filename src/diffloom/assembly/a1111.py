"""Encoding prompts as A1111 does: with weights, and in windows of tokens for any length."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from diffusers.utils import scale_lora_layers, unscale_lora_layers
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor

from diffloom.assembly.model import Model
from diffloom.assembly.switching import load_by_prompt
from diffloom.data.adapter_folder import named_adapters
from diffloom.data.prompt_syntax import BREAK, LOOKS_MARKED, has_adapters, has_weights, weighted_parts
from diffloom.errors import InputError
from diffloom.io.logs import log
from diffloom.runtime import calls
from diffloom.runtime.stock import Network, Pipeline, Tokenizer
from diffloom.runtime.wrapping import wrap
from diffloom.spec import Condition, TextEncoderSpec

# A full window ends at a comma if there is one this near, so that a phrase stays whole.
_COMMA_REACH = 20

Window = list[tuple[int, float]]
"""Token ids with their weights."""


def windows_of(prompt: str, tokenizer: Tokenizer, room: int, *, joins_chunks: bool) -> list[Window]:
    windows: list[Window] = [[]]
    comma, added = tokenizer.get_vocab().get(",</w>"), tokenizer.added_tokens_encoder
    for part in weighted_parts(prompt):
        if part is BREAK:
            windows += [[]] * joins_chunks
            continue
        for token in tokenizer.tokenize(part[0], verbose=False):
            # An embedding has a token for each of its vectors, which stay in one window.
            spelt = [token]
            while token in added and f"{token}_{len(spelt)}" in added:
                spelt.append(f"{token}_{len(spelt)}")
            ids = tokenizer.convert_tokens_to_ids(spelt)
            if len(last := windows[-1]) + len(ids) > room and last and joins_chunks:
                commas = [
                    index + 1 for index, (each, _) in enumerate(last) if each == comma and room - index <= _COMMA_REACH
                ]
                cut = commas[-1] if commas and ids != [comma] else len(last)
                windows[-1:] = last[:cut], last[cut:]
            windows[-1] += [(each, part[1]) for each in ids]
    return [window[:room] for window in windows]


def padded(window: Window, tokenizer: Tokenizer, length: int) -> Window:
    """Add the tokens for the start and the end."""
    row = [(tokenizer.bos_token_id, 1.0)] * (tokenizer.bos_token_id is not None) + [
        *window,
        (tokenizer.eos_token_id, 1.0),
    ]
    return row + [(tokenizer.pad_token_id, 1.0)] * (length - len(row))


def _encode(
    encoder: TextEncoderSpec,
    network: Network,
    tokenizer: Tokenizer,
    prompts: Sequence[str],
    length: int,
    device: torch.device,
) -> list[Condition]:
    """Return each prompt's windows' states one after the other, and its first window's pooled output."""
    assert encoder.from_tokens
    room = length - 1 - (tokenizer.bos_token_id is not None)
    windows = [windows_of(each, tokenizer, room, joins_chunks=encoder.joins_chunks) for each in prompts]
    outputs = []
    for index in range(max(map(len, windows))):  # With a row for each prompt, since each may have its own adapters.
        rows = [padded(own[index] if index < len(own) else [], tokenizer, length) for own in windows]
        ids, weights = (torch.tensor([[pair[side] for pair in row] for row in rows]).to(device) for side in (0, 1))
        outputs.append({name: _weighted(each, weights) for name, each in encoder.from_tokens(network, ids).items()})
    return [
        {
            name: torch.cat([output[name][row] for output in outputs[: len(own) if first.ndim == 3 else 1]])
            for name, first in outputs[0].items()
        }
        for row, own in enumerate(windows)
    ]


def _weighted(states: Tensor, weights: Tensor) -> Tensor:
    """Each token's state is multiplied by its weight, and the window then gets its mean back."""
    if states.ndim < 3:
        return states
    scaled = states.float() * weights[..., None]
    restored = scaled * (states.float().mean((1, 2), keepdim=True) / scaled.mean((1, 2), keepdim=True)).nan_to_num(
        1, 1, 1
    )
    return restored.to(states.dtype)


@dataclass(repr=False, eq=False)
class A1111Prompts:
    """Wraps a pipeline's `encode_prompt`, and hands it finished embeddings."""

    pipeline: Pipeline
    model: Model
    folder: str | None
    _named: set[str] = field(default_factory=set)
    _negative: Any = None
    """The running call's negative prompt. Some pipelines encode it by itself, as if it were a prompt."""
    _has_read_prompt: bool = False

    def install(self, *, warns: bool) -> None:
        """Wrap the pipeline. With `warns`, warn if another pipeline reads marks with this one's tokenizer."""
        if hasattr(self.pipeline, "check_inputs"):
            wrap(self.pipeline, "check_inputs", self._start_call)
        wrap(self.pipeline, "encode_prompt", self)
        if warns and hasattr(tokenizer := self.model.tokenizer_of(self.pipeline), "_encode_plus"):
            wrap(tokenizer, "_encode_plus", functools.partial(_warn_of_marks, []))

    def _start_call(self, check: Callable[..., object], *args: object, **kwargs: object) -> object:
        """A call that gives embeddings must not inherit the adapters of the last prompt."""
        self._negative = inspect.signature(check).bind(*args, **kwargs).arguments.get("negative_prompt")
        _require_no_adapters(_listed(self._negative, 1))
        self._switch_adapters([])
        self._has_read_prompt = False
        return check(*args, **kwargs)

    def __call__(self, encode: Callable[..., object], *args: object, **kwargs: object) -> object:
        call = inspect.signature(self.pipeline.encode_prompt).bind(*args, **kwargs)
        given, family = call.arguments, self.model.family
        if given.get("prompt") is None or given.get("prompt_embeds") is not None:
            return encode(*args, **kwargs)
        prompts = _listed(given["prompt"], 1)
        negatives = _listed(given.get("negative_prompt"), len(prompts))
        _require_no_adapters(negatives)
        if not (self._has_read_prompt and prompts == [each or "" for each in _listed(self._negative, len(prompts))]):
            self._switch_adapters(prompts)
        self._has_read_prompt = True
        if not all(encoder.from_tokens for encoder in family.text_encoders):
            given["prompt"] = list(map(self._unweighted, prompts))
            given["negative_prompt"] = [self._unweighted(each or "") for each in negatives]
            return encode(*call.args, **call.kwargs)
        if given.get("clip_skip") or any(
            given.get(f"{name}prompt_2") not in (None, given.get(f"{name}prompt")) for name in ("", "negative_")
        ):
            raise InputError(
                'prompt_syntax="a1111" takes one prompt for all encoders, and no clip_skip in the call; '
                "leave out prompt_2 and negative_prompt_2, and give clip_skip to diffloom.load"
            )
        sides = {"": prompts}
        negatives = [family.pipelines.negative_text(self.pipeline.config, each) for each in negatives]
        if (
            given.get("do_classifier_free_guidance", True)
            and None not in negatives
            and given.get("negative_prompt_embeds") is None
        ):
            sides["negative_"] = negatives
        given |= self._embeds(sides, given.get("lora_scale"), given.get("max_sequence_length")) | dict.fromkeys(
            given.keys() & {"prompt", "prompt_2", "negative_prompt", "negative_prompt_2"}
        )
        return encode(*call.args, **call.kwargs)

    def _unweighted(self, prompt: str) -> str:
        if has_weights(prompt):
            raise InputError(rf"{self.model.family.title} takes no weights in a prompt; write brackets as \( and \)")
        return "".join(part[0] if part else " " for part in weighted_parts(prompt))

    def _embeds(self, sides: dict[str, list[str]], scale: float | None, limit: int | None) -> Condition:
        pipeline, family = self.pipeline, self.model.family
        rows: dict[str, list[Condition]] = {side: [{} for _ in prompts] for side, prompts in sides.items()}
        for encoder in family.text_encoders:
            network, tokenizer = getattr(pipeline, encoder.name), getattr(pipeline, encoder.tokenizer)
            window = (encoder.most_tokens and (limit or encoder.most_tokens)) or tokenizer.model_max_length
            with _scaled(network, scale):
                for side, prompts in sides.items():
                    encoded = _encode(encoder, network, tokenizer, prompts, window, pipeline._execution_device)
                    for row, own in zip(rows[side], encoded, strict=True):
                        row |= own
        # Repeating a prompt's keys leaves attention as it is, so prompts of any lengths can share a batch.
        length = math.lcm(
            *(len(each) for side in rows.values() for row in side for each in row.values() if each.ndim == 2)
        )
        embeds: Condition = {}
        for side, conditions in rows.items():
            stacked = {
                name: torch.stack(
                    [
                        row[name].repeat(length // len(row[name]), 1) if first.ndim == 2 else row[name]
                        for row in conditions
                    ]
                )
                for name, first in conditions[0].items()
            }
            embeds |= {side + name: each for name, each in family.pipelines.embeds(stacked).items()}
        return embeds

    def _switch_adapters(self, prompts: list[str]) -> None:
        """Turn off the adapters that the last prompts named. Those that `set_adapters` chose stay on."""
        if (current := calls.current()) and current.adapters is not None:
            return
        chosen = [named_adapters(prompt, self.folder) for prompt in prompts]
        if not any(chosen) and not self._named:
            return
        networks = [each for each in self.pipeline.components.values() if isinstance(each, torch.nn.Module)]

        def layers() -> list[Any]:
            return [layer for network in networks for layer in network.modules() if isinstance(layer, BaseTunerLayer)]

        before = {layer: [name for name in layer.active_adapters if name not in self._named] for layer in layers()}
        scales = load_by_prompt(self.pipeline, chosen)
        self._named |= scales.keys()
        for layer in layers():
            layer.set_adapter([*before.get(layer, ()), *scales])
            for name, by_prompt in scales.items():
                layer.set_scale(name, by_prompt)


@contextmanager
def _scaled(network: Network, scale: float | None) -> Iterator[None]:
    """Apply a call's `scale` for adapters, which stock applies only while it encodes a prompt itself."""
    if scale is not None:
        scale_lora_layers(network, scale)
    try:
        yield
    finally:
        if scale is not None:
            unscale_lora_layers(network, scale)


def _require_no_adapters(negatives: Sequence[str | None]) -> None:
    if any(has_adapters(each or "") for each in negatives):
        raise InputError("<lora:name> has no meaning in a negative prompt; move it to the prompt")


def _warn_of_marks(warned: list[str], tokenize: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """`from_pipe` shares the tokenizer, but makes a pipeline that reads plain text."""
    texts = _listed(args[0] if args else kwargs.get("text"), 1)
    if not warned and (marked := [text for text in texts if isinstance(text, str) and LOOKS_MARKED.search(text)]):
        warned += marked
        log.warning(
            "this pipeline reads A1111's marks as plain text; "
            "give it embeddings from encode_prompt of the pipeline that diffloom.load returned"
        )
    return tokenize(*args, **kwargs)


def _listed(prompts: object, count: int) -> list[Any]:
    return list(prompts) if isinstance(prompts, list | tuple) else [prompts] * count
