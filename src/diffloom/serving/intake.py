"""From what a client asks for, by either API, to jobs. All that can be refused without drawing is refused here."""

import base64
import functools
import itertools
import math
import re
import secrets
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL.Image import Image

from diffloom.assembly.pipeline import Assembly
from diffloom.assembly.schedulers import check_steps, make_scheduler, scheduler_names
from diffloom.assembly.validation import check_sampling
from diffloom.core.errors import InputError, nearest
from diffloom.core.options import AdapterChoice, InputFiles, Prompt
from diffloom.data.images import BadImageError, count_pixels, decode_mask
from diffloom.data.prompt_syntax import adapter_marks, weighted_parts
from diffloom.families.base import Sampling
from diffloom.generation.inputs import InputPictures
from diffloom.generation.plans import usual_sampling
from diffloom.generation.records import record_of
from diffloom.generation.request import Request
from diffloom.generation.sampling import sampling_of
from diffloom.planning.capacity import Capacity
from diffloom.serving.adapters import list_adapters
from diffloom.serving.errors import RefusedError
from diffloom.serving.messages import AdapterFile, Drawn, Job
from diffloom.serving.settings import MAX_INPUT_PIXELS, MAX_SCALE, ServerSettings

_FIELDS = {
    "--steps": "num_inference_steps",
    "--guidance": "guidance_scale",
    "--true-cfg": "true_cfg_scale",
    "--negative": "negative_prompt",
    "--reference": "image",
    **{f"--{name}": name.replace("-", "_") for name in ("size", "strength", "image", "mask", "guidance-rescale")},
    **{f"--{name}": name.replace("-", "_") for name in ("control", "control-scale", "control-mode")},
}


@dataclass
class Wish:
    """`settings` are those of a `Request`; None leaves one to the server."""

    prompt: str
    count: int
    settings: dict[str, Any]
    adapters: Sequence[tuple[str, float]] = ()
    scheduler: str | None = None
    prompt_syntax: str | None = None
    image: bytes | None = None
    mask: bytes | None = None
    references: Sequence[bytes] = ()
    controls: Sequence[bytes] = ()
    read_mask: Callable[[bytes], Image] = decode_mask
    adjust: Callable[[InputPictures], InputPictures] | None = None
    previews: int = 0
    reports_steps: bool = False


def from_base64(text: str, name: str) -> bytes:
    """Plain, or as a data URL. Nothing is ever fetched."""
    try:
        return base64.b64decode("".join(re.sub(r"^data:[^,]*,", "", text).split()), validate=True)
    except ValueError:
        raise RefusedError(400, f"{name} must be a picture in base64; paths and URLs are not read", name) from None


def _public(place: str) -> str:
    """A Hub id as it is, and a path without its folders."""
    return Path(place).resolve().name if Path(place).exists() else place


class Intake:
    def __init__(self, assembly: Assembly, capacity: Capacity, settings: ServerSettings, defaults: Request) -> None:
        self.assembly, self.model, self.settings = assembly, assembly.model, settings
        self._capacity, self._defaults, self._numbers = capacity, defaults, itertools.count()
        self.usual = usual_sampling(self.model, defaults)
        self.schedulers = scheduler_names(self.model)
        choice, options = self.model.source.choice, assembly.options
        places = choice.name, choice.vae, choice.base, *dict(choice.parts).values(), *choice.controlnets
        places += (*(each.path for each in options.adapters), *dict(options.embeddings))
        self._public = {place: _public(place) for place in places if place}
        self.name = self._public[choice.name]
        self._check_scheduler = functools.lru_cache(1024)(self._try_scheduler)

    def adapters(self) -> dict[str, AdapterFile]:
        return list_adapters(self.settings.loras)

    def for_client(self, message: str) -> str:
        """With the request's words for the command's options, and without the server's paths."""
        for place in sorted(self._public, key=len, reverse=True):
            message = message.replace(place, self._public[place]) if "/" in place or "\\" in place else message
        return re.sub(r"--[a-z-]+", lambda match: _FIELDS.get(match[0], match[0]), message)

    def jobs(self, wish: Wish) -> list[Job]:
        try:
            return self._jobs(wish)
        except InputError as error:
            raise RefusedError(400, self.for_client(str(error))) from None

    def _jobs(self, wish: Wish) -> list[Job]:
        syntax, named = wish.prompt_syntax or self.assembly.options.prompt_syntax, list(wish.adapters)
        files, uploads = _named_uploads(wish)
        given = {name: value for name, value in wish.settings.items() if value is not None}
        # An input picture has a size of its own.
        defaults = replace(self._defaults, size=None) if uploads else self._defaults
        request = replace(defaults, prompts=[Prompt(wish.prompt)], count=wish.count, inputs=files, **given)
        prompts = request.pictures(secrets.randbelow(2**32) if request.seed is None else request.seed)
        if syntax == "a1111":
            for text in filter(None, (wish.prompt, request.negative)):
                weighted_parts(text)
            named += adapter_marks(wish.prompt)
        adapters, inputs = self._find(named), InputPictures.read(files, uploads, wish.read_mask)
        inputs = wish.adjust(inputs) if wish.adjust else inputs
        sampling = sampling_of(self.model, request, prompts[0], inputs)
        max_batch = self._batch_within_limits(sampling)
        check_sampling(self.model, self.assembly.split, sampling)
        self._check_scheduler(wish.scheduler, sampling.steps)
        rest = sampling, inputs, adapters, wish.scheduler, syntax, max_batch, wish.previews, wish.reports_steps
        return [Job(next(self._numbers), each.text, each.seed or 0, *rest, request.size is None) for each in prompts]

    def _find(self, named: Sequence[tuple[str, float]]) -> tuple[tuple[AdapterFile, float], ...]:
        known, scales = self.adapters() if named else {}, defaultdict[AdapterFile, float](float)
        for name, scale in named:
            if name not in known:
                hint = f"try {nearest(name[:100], known)!r}" if known else "the server's --loras has none"
                raise RefusedError(404, f"there is no adapter {name[:100]!r}; {hint}", "lora", "lora_not_found")
            if abs(scale) > MAX_SCALE:
                raise InputError(f"the adapter {name!r} has the scale {scale}; the limit is {MAX_SCALE}")
            scales[known[name]] += scale
        if len(scales) > self.settings.max_loras:
            raise InputError(f"{len(scales)} adapters were named; the limit is {self.settings.max_loras}")
        if scales and self.assembly.graphs:
            raise InputError("this server runs ONNX stages, which cannot switch adapters")
        return tuple((file, scale) for file, scale in scales.items() if scale)

    def _batch_within_limits(self, sampling: Sampling) -> int:
        limits, pixels, size = self.settings, sampling.width * sampling.height, f"{sampling.width}x{sampling.height}"
        if pixels > limits.max_pixels:
            raise RefusedError(400, f"{size} has over {limits.max_pixels:,} pixels; give a smaller size", "size")
        if sampling.steps > limits.max_steps:
            raise RefusedError(
                400, f"{sampling.steps} steps are over the limit of {limits.max_steps}", "num_inference_steps"
            )
        if not (fitting := self._capacity.pictures(pixels, sum(map(math.prod, sampling.references)))):
            raise RefusedError(400, f"{size} would not fit in the server's memory; give a smaller size", "size")
        return min(fitting, limits.max_batch) if self.model.family.takes_batches(sampling.task) else 1

    def _try_scheduler(self, name: str | None, steps: int) -> None:
        options = self.assembly.options
        check_steps(self.model, make_scheduler(self.model, name or options.scheduler, options.spacing), steps)

    def finish(self, job: Job, drawn: Drawn) -> tuple[Image, dict[str, Any]]:
        """The picture, and its record with names in place of paths."""
        image = job.inputs.restore(drawn.image, at_own_size=job.at_own_size)
        adapters = tuple(AdapterChoice(file.name, scale) for file, scale in job.adapters)
        prompt = Prompt(job.prompt, seed=job.seed, adapters=adapters)
        record = drawn.settings | record_of(self.assembly, prompt, job.sampling, job.inputs, image.size)
        record |= {"scheduler": job.scheduler or record["scheduler"], "prompt_syntax": job.prompt_syntax}
        texts = {name: record[name] for name in ("prompt", "negative")}
        return image, self._without_paths(record) | texts

    def _without_paths(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: self._without_paths(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self._without_paths, value))
        return self._public.get(value, value) if isinstance(value, str) else value


def _named_uploads(wish: Wish) -> tuple[InputFiles, dict[str, bytes]]:
    uploads, pixels = {}, 0

    def named(name: str, content: bytes | None) -> Any:
        nonlocal pixels
        if content is None:
            return None
        try:
            uploads[name], pixels = content, pixels + count_pixels(content)
        except BadImageError as error:
            raise InputError(f"the {name} {error}") from None
        if pixels > MAX_INPUT_PIXELS:
            raise InputError(f"the input pictures have over {MAX_INPUT_PIXELS:,} pixels; scale them down")
        return name

    several = (
        tuple(named(f"{role} {number}", each) for number, each in enumerate(contents, 1))
        for role, contents in (("image", wish.references), ("control", wish.controls))
    )
    return InputFiles(named("image", wish.image), named("mask", wish.mask), *several), uploads
