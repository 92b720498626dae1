"""From what a client asks for, by either API, to jobs. All that can be refused without drawing is refused here."""

import base64
import functools
import inspect
import itertools
import math
import re
import secrets
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL.Image import Image

from diffloom.assembly.a1111 import windows_of
from diffloom.assembly.pipeline import Assembly
from diffloom.assembly.schedulers import check_steps, make_scheduler, scheduler_names
from diffloom.assembly.validation import check_sampling
from diffloom.core.errors import InputError, nearest
from diffloom.core.options import AdapterChoice, InputFiles, Prompt
from diffloom.core.pictures import with_paths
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
from diffloom.serving.settings import MAX_INPUT_PIXELS, MAX_SCALE, MAX_WINDOWS, ServerSettings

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
    longest_side: int | None = None
    """What the output format can hold."""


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
        joining = [each.tokenizer for each in self.model.family.text_encoders if each.joins_chunks]
        self._tokenizer = self.model.source.load_helper(joining[0]) if joining else None
        self._tokenizing = threading.Lock()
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
        defaults = self._defaults_for(files.task) if uploads else self._defaults
        request = replace(defaults, prompts=[Prompt(wish.prompt)], count=wish.count, inputs=files, **given)
        prompts = request.pictures(secrets.randbelow(2**32) if request.seed is None else request.seed)
        if syntax == "a1111":
            self._check_windows(wish.prompt, request.negative or "")
            named += adapter_marks(wish.prompt)
        adapters, inputs = self._find(named), InputPictures.read(files, uploads, wish.read_mask)
        inputs = wish.adjust(inputs) if wish.adjust else inputs
        sampling = sampling_of(self.model, request, prompts[0], inputs)
        if uploads and request.size is None and sampling.width * sampling.height > self.settings.max_pixels:
            sampling = sampling_of(self.model, request, replace(prompts[0], size=self._scaled_down(sampling)), inputs)
        sides = sampling.width, sampling.height, *(inputs.image.size if inputs.image and inputs.mask else ())
        if wish.longest_side and max(sides) > wish.longest_side:
            raise RefusedError(400, f"this format ends at sides of {wish.longest_side}; use png", "output_format")
        max_batch, inputs = self._batch_within_limits(sampling), inputs.fitted(sampling)
        check_sampling(self.model, self.assembly.split, sampling)
        self._check_scheduler(wish.scheduler, sampling.steps)
        rest = sampling, inputs, adapters, wish.scheduler, syntax, max_batch, wish.previews, wish.reports_steps
        return [Job(next(self._numbers), each.text, each.seed or 0, *rest, request.size is None) for each in prompts]

    def _defaults_for(self, task: str) -> Request:
        """An input picture has a size of its own, and its pipeline may lack a setting that the text one has."""
        taken = inspect.signature(self.model.pipeline_class(task).__call__).parameters
        lacking = {ours for ours, theirs in self.model.family.call_names.items() if theirs not in taken}
        return replace(self._defaults, size=None, **dict.fromkeys(lacking))  # type: ignore[arg-type]

    def _scaled_down(self, sampling: Sampling) -> str:
        multiple = self.model.latent_space.multiple
        scale = math.sqrt(self.settings.max_pixels / (sampling.width * sampling.height))
        return "x".join(
            str(max(1, int(side * scale) // multiple) * multiple) for side in (sampling.width, sampling.height)
        )

    def _check_windows(self, *texts: str) -> None:
        """A prompt and its negative are repeated until they are equally long, which multiplies their lengths."""
        for text in texts:
            weighted_parts(text)
        if tokenizer := self._tokenizer:
            room = tokenizer.model_max_length - 2
            with self._tokenizing:
                counts = [len(windows_of(text, tokenizer, room, joins_chunks=True)) for text in texts]
            if math.lcm(*counts) > MAX_WINDOWS:
                raise InputError(
                    f"the prompt and its negative take {counts[0]} and {counts[1]} windows of {room} tokens, and the "
                    f"limit for their least common multiple is {MAX_WINDOWS}; shorten them, or use fewer BREAKs"
                )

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
        prompt = Prompt(
            job.prompt, seed=job.seed, adapters=adapters, size=None if job.at_own_size else "{}x{}".format(*image.size)
        )
        digests = [*drawn.settings["identities"]["adapters"], *drawn.adapter_digests]
        record = drawn.settings | record_of(self.assembly, prompt, job.sampling, job.inputs, image.size)
        record |= {"scheduler": job.scheduler or record["scheduler"], "prompt_syntax": job.prompt_syntax}
        record["identities"] = record["identities"] | {"adapters": digests}
        return image, self.without_paths(record)

    def without_paths(self, record: Mapping[str, Any]) -> dict[str, Any]:
        return with_paths(record, lambda value: self._public.get(value, value))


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
