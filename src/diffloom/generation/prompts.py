"""Checking a request's prompts against the model, before any weight is read."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from diffloom.assembly.model import Model
from diffloom.assembly.presets import with_preset_scales
from diffloom.assembly.prompt_lengths import require_whole
from diffloom.data.adapter_folder import TagFolder
from diffloom.errors import some_of
from diffloom.generation.request import Request
from diffloom.interop.a1111.prompt_syntax import (
    LOOKS_MARKED,
    has_adapters,
    require_no_tags,
    require_one_prompt,
    without_adapters,
    words_of,
)
from diffloom.io.logs import log
from diffloom.options import LoadOptions


def settle_adapters(options: LoadOptions, request: Request) -> tuple[LoadOptions, Request]:
    """Find the LoRAs that prompts name. If all have the same, they are merged, which costs nothing a step."""
    prompts = request.prompts
    if request.reads_tags:
        folder = TagFolder(options.loras)
        for prompt in prompts:
            require_no_tags(prompt.negative or request.negative or "", "a negative prompt")
        prompts = [
            replace(
                each,
                text=text_to_read(each.text, options.prompt_syntax),
                adapters=each.adapters + folder.adapters_in(each.text),
            )
            for each in prompts
        ]
    if len({each.adapters for each in prompts}) == 1 and not request.keeps_switchable:
        options = replace(options, adapters=options.adapters + prompts[0].adapters)
        prompts = [replace(each, adapters=()) for each in prompts]
    return options, replace(request, prompts=prompts)


def text_to_read(prompt: str, syntax: str) -> str:
    """Take the tags out of a plain prompt. In A1111's syntax they are part of the text, and the encoder skips them."""
    return without_adapters(prompt) if syntax == "plain" and has_adapters(prompt) else prompt


def with_scales(model: Model, request: Request) -> Request:
    """Give the prompts' LoRAs their presets' scales, where the user has chosen none."""
    prompts = [
        replace(each, adapters=with_preset_scales(model, each.adapters)) if each.adapters else each
        for each in request.prompts
    ]
    return replace(request, prompts=prompts)


def check_prompts(model: Model, options: LoadOptions, request: Request, tokenizers: Mapping[str, Any]) -> None:
    """Refuse what cannot be read, and warn once if plain text looks like A1111's syntax."""
    completed = map(request.complete, request.prompts)
    texts = list(dict.fromkeys(text for each in completed for text in (each.text, each.negative) if text))
    if options.prompt_syntax == "a1111":
        for prompt in request.prompts if request.reads_tags else ():
            require_one_prompt(prompt.text)
        texts = list(map(words_of, texts))
    elif marks := [repr(match[0]) for text in texts if (match := LOOKS_MARKED.search(text))]:
        log.warning("%s is read as plain text; for weights and BREAK, add --prompt-syntax a1111", some_of(marks))
    if not options.truncate:
        require_whole(model, tokenizers, texts, is_onnx=options.engine == "onnx")
