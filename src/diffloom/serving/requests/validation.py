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
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from diffloom.assembly.arguments import runs_both_branches
from diffloom.assembly.pipeline import Assembly
from diffloom.assembly.presets import with_preset_scales
from diffloom.assembly.prompt_lengths import main_encoder, require_whole
from diffloom.assembly.schedulers import check_steps, scheduler_names
from diffloom.assembly.token_windows import windows_of
from diffloom.assembly.validation import check_sampling
from diffloom.assembly.vocabulary import about_unknown_words, unknown_words
from diffloom.data.adapter_folder import UnknownAdapterError
from diffloom.errors import InputError, as_flag
from diffloom.generation.inputs import cropped
from diffloom.generation.planner import usual_sampling
from diffloom.generation.prompts import text_to_read
from diffloom.generation.records import record_of
from diffloom.generation.request import Request
from diffloom.generation.sampling import sampling_of, size_note
from diffloom.interop.a1111.prompt_syntax import lora_tags, require_no_tags, require_one_prompt, words_of
from diffloom.interop.a1111.samplers import parse_scheduler
from diffloom.io.adapter_choice import AdapterChoice
from diffloom.media.file_index import remember_place
from diffloom.media.records import public_name, without_folders
from diffloom.media.videos import Video
from diffloom.options import Prompt
from diffloom.planning.capacity import Capacity
from diffloom.serving.adapters import AdapterCatalogue
from diffloom.serving.http.errors import RefusedError
from diffloom.serving.queue.messages import AdapterFile, Drawn, ImageJob
from diffloom.serving.requests.uploads import PackedInputs, Uploads
from diffloom.serving.settings import MAX_INPUT_PIXELS, MAX_SCALE, MAX_WINDOWS, ServerSettings
from diffloom.spec import FewStepSettings, Sampling

_FIELDS = {
    "--steps": "num_inference_steps",
    "--guidance": "guidance_scale",
    "--true-cfg": "true_cfg_scale",
    "--negative": "negative_prompt",
    "--reference": "image",
    **{
        f"--{name}": name.replace("-", "_")
        for name in ("size", "strength", "image", "mask", "guidance-rescale", "shift")
    },
    **{f"--{name}": name.replace("-", "_") for name in ("control", "control-scale", "control-mode")},
    "--hires": "hires_scale",
    "--only-masked": "only_masked",
    "--padding": "padding",
    "--frames": "num_frames",
    "--fps": "fps",
    "--guidance-2": "guidance_scale_2",
    "--last-image": "last_image",
}
_NUMBERS = itertools.count()


@dataclass
class ImageRequest:
    """`settings` are those of a `Request`; None leaves one to the server."""

    prompt: str
    count: int
    settings: dict[str, Any]
    adapters: Sequence[AdapterChoice] = ()
    """With names for paths."""
    scheduler: str | None = None
    prompt_syntax: str | None = None
    shift: float | None = None
    uploads: Uploads = field(default_factory=Uploads)
    previews: int = 0
    reports_steps: bool = False
    longest_side: int | None = None
    """What the output format can hold."""
    notes: list[str] = field(default_factory=list)
    """For the client: what is done otherwise than it may expect."""
    model: str | None = None
    keeps_seed: bool = False
    """As in A1111, the images then count up the variation's seed in place of their own."""
    crop: tuple[int, int] | None = None
    """The result is cut to this size, around its centre."""
    field_names: Mapping[str, str] = field(default_factory=dict)
    """For messages, where this API has other fields for the command's options than OpenAI's."""
    is_video: bool = False


def from_base64(text: str, name: str) -> bytes:
    """Decode base64, plain or as a data URL. Nothing is ever fetched."""
    try:
        content = re.sub(r"^data:[^,]*,", "", text).encode("ascii")
        return base64.b64decode(content.translate(None, b" \t\r\n"), validate=True)
    except ValueError:
        raise RefusedError(400, f"{name} must be an image in base64; paths and URLs are not read", name) from None


def _choices(adapters: Sequence[tuple[AdapterFile, float]]) -> tuple[AdapterChoice, ...]:
    return tuple(AdapterChoice(file.path, scale, file.portion) for file, scale in adapters)


def _cropped(result: Any, size: tuple[int, int]) -> Any:
    """Cut an image, or each frame of a video, to a size around its centre. One that is too small is enlarged first."""
    if isinstance(result, Video):
        return replace(result, frames=[_cropped(frame, size) for frame in result.frames])
    left = (result.width - size[0]) // 2
    top = (result.height - size[1]) // 2
    if min(left, top) < 0:
        return cropped(result, size)
    return result.crop((left, top, left + size[0], top + size[1]))


class RequestValidator:
    """Validate the requests for one model, and turn them into jobs."""

    def __init__(
        self,
        name: str,
        assembly: Assembly,
        capacity: Capacity,
        settings: ServerSettings,
        defaults: Request,
        loras: str | None,
    ) -> None:
        self.name, self.assembly, self.model, self.settings = name, assembly, assembly.model, settings
        self.capacity, self._defaults = capacity, defaults
        self._catalogue = AdapterCatalogue(loras, assembly.adapter_target)
        self.usual = usual_sampling(self.model, defaults)
        self.schedulers = scheduler_names(self.model)
        own = type(assembly.ready["scheduler"]).__name__
        self.sampler = parse_scheduler(assembly.options.scheduler or own)[0]
        """The server's own, for a request that names only a schedule."""
        choice, options = self.model.source.choice, assembly.options
        places = choice.name, choice.vae, choice.base, *dict(choice.parts).values(), *choice.controlnets
        places += (*(each.path for each in options.adapters), *dict(options.embeddings))
        self._public = {place: public_name(place) for place in places if place}
        self.source = self._public[choice.name]
        """The model as its images' records name it."""
        self._encoder = main_encoder(self.model)
        self._tokenizer = self.model.load_helper(self._encoder.tokenizer)
        self._tokenizing = threading.Lock()
        self._check_scheduler = functools.lru_cache(1024)(self._try_scheduler)

    def adapters(self) -> list[str]:
        return [] if self.assembly.graphs else self._catalogue.names()

    def has_adapter(self, name: str) -> bool:
        try:
            return bool(self._catalogue.find([name]))
        except InputError as error:  # One that is there but unusable gets its own message later.
            return not isinstance(error, UnknownAdapterError)

    def usual_for(self, asked: ImageRequest) -> Sampling:
        """Return the settings that a request gets where it is silent, which a few-step LoRA of its own changes."""
        try:
            preset = self.model.preset_with(_choices(self._find(asked)))
        except InputError:  # It gets its own message later.
            return self.usual
        return usual_sampling(self.model, self._defaults_under(preset), preset)

    def _defaults_under(self, preset: FewStepSettings) -> Request:
        """The server's own steps and guidance are for the model as it was loaded, and not for a few-step LoRA."""
        if preset == self.model.preset:
            return self._defaults
        unset: Any = dict.fromkeys(preset.given.keys() & {"steps", "guidance"})
        return replace(self._defaults, **unset)

    def for_client(self, message: str, names: Mapping[str, str] | None = None) -> str:
        """Reword a message with the request's fields for the command's options, and without the server's paths."""
        for place in sorted(self._public, key=len, reverse=True):
            message = message.replace(place, self._public[place]) if "/" in place or "\\" in place else message
        return re.sub(r"--[a-z0-9-]+", lambda match: {**_FIELDS, **(names or {})}.get(match[0], match[0]), message)

    def jobs(self, asked: ImageRequest, key: str = "") -> list[ImageJob]:
        if asked.is_video != self.model.latent_space.is_video:
            kind, route = ("pictures", "/v1/images/generations") if asked.is_video else ("video", "/v1/videos")
            raise RefusedError(400, f"the model {self.name!r} draws {kind}; ask it at {route}", "model")
        try:
            return self._jobs(asked, key)
        except UnknownAdapterError as error:
            raise RefusedError(404, str(error), "lora", "lora_not_found") from None
        except InputError as error:
            raise RefusedError(400, self.for_client(error.message.spelled(as_flag), asked.field_names)) from None

    def _jobs(self, asked: ImageRequest, key: str) -> list[ImageJob]:
        syntax = asked.prompt_syntax or self.assembly.options.prompt_syntax
        uploads, files = asked.uploads, asked.uploads.files
        adapters = self._find(asked)
        text = text_to_read(asked.prompt, syntax)
        preset = self.model.preset_with(_choices(adapters))
        scheduler, shift = asked.scheduler, asked.shift
        if preset != self.model.preset:
            scheduler, shift = scheduler or preset.scheduler, shift or preset.shift
        given = {name: value for name, value in asked.settings.items() if value is not None}
        defaults = self._defaults_under(preset)
        if uploads:
            own_size = defaults.size if given.get("only_masked") else None
            defaults = replace(defaults, size=own_size, **self.lacking(self.model.task_for(files.task)))
        prompt = Prompt(text, adapters=_choices(adapters))
        request = replace(defaults, prompts=[prompt], count=asked.count, inputs=files, **given)
        prompts = request.images(secrets.randbelow(2**32) if request.seed is None else request.seed)
        if syntax == "a1111":
            require_one_prompt(text)
        require_no_tags(request.negative or "", "a negative prompt")
        self._check_lengths([text, request.negative or ""], syntax)
        inputs = uploads.read()
        if reading := inputs.mask_reading:
            asked.notes.append(reading.replace("the mask", "the image", uploads.mask is uploads.image))
        sampling = sampling_of(self.model, request, prompts[0], inputs)
        if uploads and request.size is None and sampling.width * sampling.height > self.settings.max_pixels:
            sampling = sampling_of(self.model, request, replace(prompts[0], size=self._scaled_down(sampling)), inputs)
        at_own_size, last = request.size is None or request.only_masked, sampling.passes[-1]
        keeps_size = inputs.image and inputs.mask and at_own_size
        size = inputs.image.size if inputs.image and keeps_size else (last.width, last.height)
        if asked.longest_side and max(size) > asked.longest_side:
            raise RefusedError(
                400, f"this output_format allows sides of at most {asked.longest_side} pixels; use png", "output_format"
            )
        if keeps_size and math.prod(size) * asked.count > max(MAX_INPUT_PIXELS, self.settings.max_pixels * asked.count):
            raise InputError(
                f"{asked.count} images of the input's size have over {MAX_INPUT_PIXELS:,} pixels; "
                "ask for fewer, or give a size"
            )
        fitting = min(map(self._fitting, sampling.passes))
        for each in sampling.passes:
            # Under the cfg axis, a request without guidance only leaves a rank idle.
            check_sampling(self.model, replace(self.assembly.split, cfg=1), each)
            self._check_scheduler(scheduler, shift, preset, each.steps)
        asked.notes += self._notes(asked, sampling, syntax)
        is_batched = sampling.task not in self.model.family.pipelines.unbatched_tasks
        first = ImageJob(
            number=0,
            prompt=text,
            seed=prompts[0].seed or 0,
            sampling=sampling,
            inputs=PackedInputs.of(uploads, inputs, sampling),
            adapters=adapters,
            scheduler=scheduler,
            shift=shift,
            prompt_syntax=syntax,
            max_batch=min(fitting, self.settings.max_batch) if is_batched else 1,
            previews=asked.previews,
            reports_steps=asked.reports_steps,
            at_own_size=at_own_size,
            model=self.name,
            key=key,
            has_room=fitting > 1,
        )
        if asked.keeps_seed and (variation := sampling.variation):
            varied = (replace(sampling, variation=(variation[0] + each, variation[1])) for each in range(asked.count))
            return [replace(first, number=next(_NUMBERS), sampling=each) for each in varied]
        return [replace(first, number=next(_NUMBERS), seed=each.seed or 0) for each in prompts]

    def _notes(self, asked: ImageRequest, sampling: Sampling, syntax: str) -> list[str]:
        notes, texts = [size_note(self.model, sampling)], [text_to_read(asked.prompt, syntax), sampling.negative or ""]
        tokenizer = self.assembly.ready[self.model.family.text_encoders[0].tokenizer]
        if syntax == "a1111":
            texts = list(map(words_of, texts))
        if asked.settings.get("negative") and not runs_both_branches(self.model, sampling):
            notes.append("the negative prompt has no effect without guidance")
        if words := unknown_words(tokenizer, texts):
            notes.append(about_unknown_words(tokenizer, words))
        return [self.for_client(each, asked.field_names) for each in notes if each]

    def lacking(self, task: str) -> dict[str, Any]:
        """Return None for each setting that the family's text pipeline has, and this task's has not."""
        taken = inspect.signature(self.model.pipeline_class(task).__call__).parameters
        return dict.fromkeys(
            ours for ours, theirs in self.model.family.pipelines.call_names.items() if theirs not in taken
        )

    def _scaled_down(self, sampling: Sampling) -> str:
        multiple = self.model.latent_space.multiple
        scale = math.sqrt(self.settings.max_pixels / (sampling.width * sampling.height))
        return "x".join(
            str(max(1, int(side * scale) // multiple) * multiple) for side in (sampling.width, sampling.height)
        )

    def _check_lengths(self, texts: list[str], syntax: str) -> None:
        """Refuse a prompt and its negative if they would be cut off, or would take too much memory."""
        is_plain, tokenizer = syntax == "plain", self._tokenizer
        words = texts if is_plain else list(map(words_of, texts))
        truncates = self.assembly.options.truncate
        if not truncates:
            with self._tokenizing:
                require_whole(
                    self.model, {self._encoder.tokenizer: tokenizer}, words, is_onnx=bool(self.assembly.graphs)
                )
        if not self._encoder.joins_chunks or (truncates and is_plain):
            return
        room = tokenizer.model_max_length - 2
        with self._tokenizing:
            counts = [len(windows_of(text, tokenizer, room, joins_chunks=True, is_plain=is_plain)) for text in texts]
        if math.lcm(*counts) > MAX_WINDOWS:  # They are repeated until they are equally long.
            raise InputError(
                f"the prompt and its negative take {counts[0]} and {counts[1]} windows of {room} tokens, and the "
                f"limit for their least common multiple is {MAX_WINDOWS}; shorten them, or use fewer BREAKs"
            )

    def _find(self, asked: ImageRequest) -> tuple[tuple[AdapterFile, float], ...]:
        """Return the files of the LoRAs that a request's fields and its prompt's tags name, with their scales."""
        named = [*asked.adapters, *lora_tags(asked.prompt)]
        files = self._catalogue.find([each.path for each in named])
        located = [replace(choice, path=file.path) for choice, file in zip(named, files, strict=True)]
        scales = defaultdict[AdapterFile, float](float)
        for choice, file in zip(with_preset_scales(self.model, located), files, strict=True):
            if abs(choice.scale) > MAX_SCALE:
                raise InputError(f"the adapter {file.name!r} has the scale {choice.scale}; the limit is {MAX_SCALE}")
            scales[replace(file, portion=choice.portion, in_prompt=choice.in_prompt)] += choice.scale
        if len(scales) > self.settings.max_loras:
            raise InputError(f"{len(scales)} adapters were named; the limit is {self.settings.max_loras}")
        if scales and self.assembly.graphs:
            raise InputError("this server runs ONNX stages, which cannot switch adapters")
        return tuple((file, scale) for file, scale in scales.items() if scale)

    def _fitting(self, sampling: Sampling) -> int:
        """Return how many such images fit in a step, or refuse one that is over a limit."""
        limits, pixels, size = self.settings, sampling.width * sampling.height, f"{sampling.width}x{sampling.height}"
        if pixels > limits.max_pixels:
            raise RefusedError(400, f"{size} has over {limits.max_pixels:,} pixels; give a smaller size", "size")
        if sampling.steps > limits.max_steps:
            raise RefusedError(
                400, f"{sampling.steps} steps are over the limit of {limits.max_steps}", "num_inference_steps"
            )
        if not (fitting := self.capacity.images(pixels, sampling.further_pixels)):
            remedy = "give a smaller size" + ", or a shorter clip" * bool(sampling.frames)
            raise RefusedError(400, f"{size} would not fit in the server's memory; {remedy}", "size")
        return fitting

    def _try_scheduler(self, name: str | None, shift: float | None, preset: FewStepSettings, steps: int) -> None:
        check_steps(self.model, self.assembly.scheduler(name, shift, preset), steps)

    def finish(self, asked: ImageRequest, job: ImageJob, drawn: Drawn) -> tuple[Any, dict[str, Any]]:
        """The image, and its record with names in place of paths."""
        image = asked.uploads.restore(drawn.image, at_own_size=job.at_own_size, padding=job.sampling.padding)
        image = _cropped(image, asked.crop) if asked.crop else image
        adapters = tuple(AdapterChoice(file.name, scale, file.portion, file.in_prompt) for file, scale in job.adapters)
        size = None if job.at_own_size else "{}x{}".format(*image.size)
        prompt = Prompt(
            job.prompt, seed=job.seed, adapters=adapters, size=size, scheduler=job.scheduler, shift=job.shift
        )
        digests = [*drawn.settings["identities"]["adapters"], *drawn.adapter_digests]
        record = drawn.settings | record_of(self.assembly, prompt, job.sampling, job.inputs.records, image.size)
        record |= {"prompt_syntax": job.prompt_syntax, "served_as": self.name}
        if image.size != drawn.image.size and "hires" in record:
            record["hires"]["cropped"] = True
        elif asked.crop:
            record["asked_size"] = "{}x{}".format(*drawn.image.size)
        record["identities"] = record["identities"] | {"adapters": digests}
        for (file, _), digest in zip(job.adapters, drawn.adapter_digests, strict=False):
            remember_place(file.name, digest, file.path)
        names = {*(each.path for each in adapters), *(each["path"] for each in job.inputs.records)}
        return image, without_folders(record, names - self._public.keys())

    def without_paths(self, listed: Mapping[str, Sequence[dict[str, Any]]]) -> dict[str, Any]:
        """Return lists of the merged LoRAs with names in place of their paths."""
        return {key: [each | {"path": self._public[each["path"]]} for each in loras] for key, loras in listed.items()}
