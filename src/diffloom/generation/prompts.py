"""Finding the LoRAs that a request's prompts name, and checking the prompts before any weight is read."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from diffloom.assembly.model import Model
from diffloom.assembly.prompt_lengths import require_whole
from diffloom.data.lora_folder import TagFolder
from diffloom.errors import some_of
from diffloom.generation.request import GenerationRequest
from diffloom.interop.a1111.prompt_syntax import (
    LOOKS_WEIGHTED,
    has_lora_tags,
    require_no_tags,
    require_one_prompt,
    without_lora_tags,
    words_of,
)
from diffloom.io.logs import log
from diffloom.options import LoadOptions


def settle_adapters(options: LoadOptions, request: GenerationRequest) -> tuple[LoadOptions, GenerationRequest]:
    """Find the LoRAs that the prompts' `<lora:…>` tags name. Move them to the load options if all prompts share them.

    The options' LoRAs are merged into the weights, where they cost nothing at each step.
    """
    prompts = request.prompts
    if not request.is_prompt_recorded:
        folder = TagFolder(options.loras)
        prompts = []
        for prompt in request.prompts:
            require_no_tags(prompt.negative or request.negative or "", "a negative prompt")
            text = text_to_read(prompt.text, options.prompt_syntax)
            prompts.append(replace(prompt, text=text, adapters=prompt.adapters + folder.adapters_in(prompt.text)))
    if len({prompt.adapters for prompt in prompts}) == 1 and not request.keeps_switchable:
        options = replace(options, adapters=options.adapters + prompts[0].adapters)
        prompts = [replace(prompt, adapters=()) for prompt in prompts]
    return options, replace(request, prompts=prompts)


def text_to_read(prompt: str, syntax: str) -> str:
    """Return a prompt's text for the text encoder, without its `<lora:…>` tags.

    A prompt in A1111's syntax keeps them, since its parser skips them.
    """
    return without_lora_tags(prompt) if syntax == "plain" and has_lora_tags(prompt) else prompt


def with_scales(model: Model, request: GenerationRequest) -> GenerationRequest:
    """Return the request with the recommended scale for each few-step LoRA in a prompt, unless the user gave one."""
    prompts = [
        replace(prompt, adapters=model.with_preset_scales(prompt.adapters)) if prompt.adapters else prompt
        for prompt in request.prompts
    ]
    return replace(request, prompts=prompts)


def check_prompts(
    model: Model, options: LoadOptions, request: GenerationRequest, tokenizers: Mapping[str, Any]
) -> None:
    """Refuse prompts that are too long or use unsupported syntax, and warn if plain text looks like A1111's syntax."""
    completed = map(request.complete, request.prompts)
    texts = list(dict.fromkeys(text for prompt in completed for text in (prompt.text, prompt.negative) if text))
    if options.prompt_syntax == "a1111":
        for prompt in () if request.is_prompt_recorded else request.prompts:
            require_one_prompt(prompt.text)
        texts = list(map(words_of, texts))
    elif weighted := [repr(match[0]) for match in map(LOOKS_WEIGHTED.search, texts) if match]:
        log.warning("%s is read as plain text; for weights and BREAK, add --prompt-syntax a1111", some_of(weighted))
    if not options.truncate:
        require_whole(model, tokenizers, texts, is_onnx=options.engine == "onnx")
