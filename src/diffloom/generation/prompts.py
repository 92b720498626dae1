"""Checking a request's prompts against the model, before any weight is read."""

import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from diffloom.assembly.a1111 import windows_of
from diffloom.assembly.model import Model
from diffloom.data.adapter_folder import named_adapters
from diffloom.data.prompt_syntax import LOOKS_MARKED, weighted_parts
from diffloom.errors import some_of
from diffloom.generation.request import Request
from diffloom.io.adapter_choice import AdapterChoice
from diffloom.io.logs import log
from diffloom.io.saved_adapters import adapter_name
from diffloom.options import LoadOptions, Prompt
from diffloom.weights.adapters import adapter_file
from diffloom.weights.drawing_settings import DrawingSettings
from diffloom.weights.files import read_header

T = TypeVar("T", Prompt, Request, LoadOptions)


def settle_adapters(options: LoadOptions, request: Request) -> tuple[LoadOptions, Request]:
    """Find the adapters that prompts name. If all have the same, they are folded, which costs nothing a step."""
    prompts = request.prompts
    if options.prompt_syntax == "a1111":
        prompts = [replace(each, adapters=each.adapters + named_adapters(each.text, options.loras)) for each in prompts]
    if len({each.adapters for each in prompts}) == 1 and not request.keeps_switchable:
        options = replace(options, adapters=options.adapters + prompts[0].adapters)
        prompts = [replace(each, adapters=()) for each in prompts]
    return options, replace(request, prompts=prompts)


def needed_settings(model: Model, name: str, path: str) -> dict[str, Any]:
    """Return the settings that an adapter's header records, or that its name shows it to need."""
    recorded = DrawingSettings.of_header(read_header(adapter_file(path)).metadata, name).given
    own = adapter_name(name)
    if re.fullmatch("(high|low)_noise_model", own):  # lightx2v tells its pairs apart by their folders.
        own = Path(path).absolute().parent.name
    return recorded or dict(model.family.adapters.settings_by_name(own))


def follow_adapters(model: Model, options: LoadOptions, request: Request | None) -> tuple[LoadOptions, Request | None]:
    """Fill in what few-step adapters need, wherever the user has not chosen."""
    used: dict[str, Any] = {}
    needs_of = functools.cache(lambda path: needed_settings(model, path, path))

    def filled(owner: T, adapters: Iterable[AdapterChoice], *others: object) -> T:
        needed = {key: value for each in adapters if each.scale for key, value in needs_of(each.path).items()}
        unset = {
            key: value
            for key, value in needed.items()
            if hasattr(owner, key) and all(getattr(each, key, None) is None for each in (owner, *others))
        }
        used.update(unset)
        return replace(owner, **unset)

    if request:
        prompts = [filled(each, each.adapters, request, options) if each.adapters else each for each in request.prompts]
        request = filled(replace(request, prompts=prompts), options.adapters)
    options = filled(options, options.adapters)
    if used:
        flags = " ".join(
            f"--{key} {value if isinstance(value, str) else format(value, 'g')}" for key, value in used.items()
        )
        log.info("an adapter was made for %s, so those settings are used", flags)
    return options, request


def check_prompts(model: Model, options: LoadOptions, request: Request, tokenizers: Mapping[str, Any]) -> None:
    """Refuse what cannot be read, and warn once of each thing that would be passed over."""
    texts = dict.fromkeys(
        text for each in map(request.complete, request.prompts) for text in (each.text, each.negative) if text
    )
    is_a1111 = options.prompt_syntax == "a1111"
    if is_a1111:
        for text in texts:
            weighted_parts(text)
    elif marks := [repr(match[0]) for text in texts if (match := LOOKS_MARKED.search(text))]:
        log.warning(
            "%s is read as plain text; for weights, BREAK and <lora:name>, add --prompt-syntax a1111", some_of(marks)
        )
    # Where encoders differ, the one that takes most reads the words, and the other only their gist.
    encoder = max(model.family.text_encoders, key=lambda each: each.most_tokens or 0)
    tokenizer = tokenizers[encoder.tokenizer]
    most = encoder.most_tokens or tokenizer.model_max_length

    def length(text: str) -> int:
        if is_a1111:
            return len(windows_of(text, tokenizer, len(text) + most, joins_chunks=False)[0]) + 1
        return len(tokenizer.encode(text, verbose=False))

    if not (is_a1111 and encoder.joins_chunks) and (
        long := [repr(text[:30] + "...") for text in texts if length(text) > most]
    ):
        remedy = "use --prompt-syntax a1111, which takes any length" if encoder.joins_chunks else "shorten them"
        log.warning(
            "%d prompt(s) or negative(s) are cut off after %d tokens (%s); %s", len(long), most, some_of(long), remedy
        )
