"""Adapting FLUX.3's modular pipeline: it takes one prompt in a call, and first rewrites it with a 9B language model."""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from diffusers.modular_pipelines.flux3.encoders import Flux3TextEncoderStep
from diffusers.modular_pipelines.flux3.image_processor import Flux3ImageProcessor
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from diffloom.families.shared.language_models import asked_states
from diffloom.runtime.pipelines import blocks_in, wrap_call
from diffloom.runtime.wrapping import wrap
from diffloom.spec import Condition, Config, Network, Pipeline, Source, Tokenizer

UPSAMPLER = "prompt_upsampler"


def make_upsampler_optional(pipeline: Pipeline) -> None:
    """Make a pipeline that has no prompt upsampler use the prompt as it is, where the stock one would fail."""
    if UPSAMPLER in pipeline._blocks.sub_blocks:
        wrap_call(pipeline._blocks.sub_blocks[UPSAMPLER], _if_loaded)


def _if_loaded(upsample: Callable[..., object], pipeline: Pipeline, state: Any) -> object:
    """Rewrite the prompt if there is an upsampler. The stock step takes only one, so a list is done one by one."""
    prompts = state.get("prompt")
    if getattr(pipeline, UPSAMPLER) is None:
        return pipeline, state
    if not isinstance(prompts, list | tuple):
        return upsample(pipeline, state)
    rewritten = {}
    for prompt in dict.fromkeys(prompts):
        state.set("prompt", prompt)
        upsample(pipeline, state)
        rewritten[prompt] = state.get("prompt")
    state.set("prompt", [rewritten[prompt] for prompt in prompts])
    return pipeline, state


def tune(pipeline: Pipeline) -> None:
    """Let a pipeline take a list of prompts and run without its prompt upsampler."""
    make_upsampler_optional(pipeline)
    for block in blocks_in(pipeline._blocks):
        if isinstance(block, Flux3TextEncoderStep):
            wrap(block, "check_inputs", _check_each_prompt)
            wrap(block, "_get_qwen3_vl_prompt_embeds", _encode_each_prompt)


def _listed(prompts: Any) -> list[Any]:
    return list(prompts) if isinstance(prompts, list | tuple) else [prompts]


def _check_each_prompt(check: Callable[[object], None], state: Any) -> None:
    for prompt in _listed(state.prompt):
        for negative in _listed(getattr(state, "negative_prompt", None)):
            check(SimpleNamespace(prompt=prompt, negative_prompt=negative))


def _encode_each_prompt(encode: Callable[..., Tensor], /, *, prompt: str | Sequence[str], **options: Any) -> Tensor:
    """Encode each prompt alone, as its number of padding tokens changes the image. Zeros fill up the shorter ones."""
    prompts = _listed(prompt)
    reset = asked_states.set(options.get("hidden_states_layers"))
    try:
        encoded = {text: encode(prompt=text, **options)[0] for text in dict.fromkeys(prompts)}
    finally:
        asked_states.reset(reset)
    return pad_sequence([encoded[text] for text in prompts], batch_first=True)


def encode_captions(network: Network, processor: Tokenizer, captions: Sequence[str], index: Config) -> Condition:
    """Encode captions for training. The mask includes the pipeline's padding, which the denoiser attends to."""
    encode = Flux3TextEncoderStep._get_qwen3_vl_prompt_embeds
    states = _encode_each_prompt(encode, prompt=captions, text_encoder=network, tokenizer=processor)
    return {"states": states, "mask": states.any(-1)}


def hand_over(pipeline: Pipeline, condition: Condition, negative: Condition) -> dict[str, Tensor]:
    """Prepare a pipeline without a text encoder for a training run's sample, and return its arguments for the texts."""
    make_upsampler_optional(pipeline)
    negatives = {"negative_prompt_embeds": negative["states"]} if pipeline.requires_unconditional_embeds else {}
    return {"prompt_embeds": condition["states"], **negatives}


@functools.cache
def _image_processor() -> Any:
    return Flux3ImageProcessor()


def single_reference_size(source: Source, size: tuple[int, int]) -> tuple[int, int]:
    """Return the size that the pipeline gives to a lone reference: at most four megapixels, and padded to its grid."""
    processor = _image_processor()
    scaled = processor._resize_if_canvas_exceeds_area(Image.new("1", size))
    height, width = processor._get_canvas_height_width(scaled.height, scaled.width)
    return width, height


def shared_reference_size(source: Source, size: tuple[int, int]) -> tuple[int, int]:
    """Return the size that the pipeline gives to one of several references: at most a megapixel, and cropped."""
    processor = _image_processor()
    height, width = processor.get_default_height_width(processor._resize_if_exceeds_area(Image.new("1", size)))
    return width, height
