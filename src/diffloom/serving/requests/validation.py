"""Validating a client's request, before it is queued, and turning it into one job for each image."""

import functools
import itertools
import math
import secrets
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from PIL.Image import Image

from diffloom.assembly.arguments import runs_both_branches
from diffloom.assembly.pipeline import Assembly
from diffloom.assembly.prompt_lengths import main_encoder, require_whole
from diffloom.assembly.schedulers import check_steps, scheduler_names
from diffloom.assembly.token_windows import windows_of
from diffloom.assembly.validation import check_sampling
from diffloom.assembly.vocabulary import about_unknown_words, unknown_words
from diffloom.data.lora_folder import UnknownAdapterError
from diffloom.errors import InputError, Message, as_flag
from diffloom.generation.inputs import InputImages, resized
from diffloom.generation.planner import usual_sampling
from diffloom.generation.prompts import text_to_read
from diffloom.generation.request import GenerationRequest
from diffloom.generation.sampling import sampling_of, size_note
from diffloom.interop.a1111.prompt_syntax import lora_tags, require_no_tags, require_one_prompt, words_of
from diffloom.interop.a1111.samplers import parse_scheduler
from diffloom.io.storage import cache_folder
from diffloom.loras.choice import AdapterChoice
from diffloom.media.encoding import LONGEST_SIDES
from diffloom.media.records import expanded, public_name
from diffloom.options import Prompt, parse_size
from diffloom.planning.capacity import Capacity
from diffloom.serving.adapters import AdapterCatalogue
from diffloom.serving.http.errors import ApiError
from diffloom.serving.queue.messages import AdapterFile, ImageJob
from diffloom.serving.requests.fields import HTTP_NAMES, PER_REQUEST_OPTIONS
from diffloom.serving.requests.uploads import PackedInputs, Size, Uploads, with_margins
from diffloom.serving.settings import MAX_INPUT_PIXELS, MAX_SCALE, ServerSettings
from diffloom.spec import FewStepSettings, Sampling

_MAX_TOKEN_CHUNKS = 60
_JOB_NUMBERS = itertools.count()


@dataclass
class ClientRequest:
    """A request from any of the APIs: a prompt, its settings and uploads, and the way to deliver the result."""

    prompt: str
    settings: dict[str, Any]
    """Values for the fields of `GenerationRequest` and the `PER_REQUEST_OPTIONS`. None means the server's default."""
    adapters: Sequence[AdapterChoice] = ()
    """The LoRAs to use. Each one's `path` is a name in the server's `--loras` folder."""
    uploads: Uploads = field(default_factory=Uploads)
    model: str | None = None
    is_video: bool = False
    increments_variation_seed: bool = False
    """Whether all images share the seed, and count up the variation seed instead, as in A1111."""
    crop: Size | None = None
    """The size to which the result is cropped, around its centre."""
    output_format: str = "png"
    previews: int = 0
    reports_steps: bool = False
    notes: list[str] = field(default_factory=list)
    """Messages for the client about anything that was done differently from what it may expect."""
    field_names: Mapping[str, str] = field(default_factory=dict)
    """This API's names for fields in messages, where they differ from the `HTTP_NAMES`."""

    def name_of(self, keyword: str | None) -> str | None:
        """Return the HTTP field name of a setting, such as `num_inference_steps` for `steps`, or else None."""
        return {**HTTP_NAMES, **self.field_names}.get(keyword or "")


class RequestValidator:
    """Validate the requests for one model, and turn them into jobs.

    Args:
        defaults: The server's values for the settings that a request leaves out.
        loras: The folder of LoRAs that requests may name.
    """

    def __init__(
        self,
        name: str,
        assembly: Assembly,
        capacity: Capacity,
        settings: ServerSettings,
        defaults: GenerationRequest,
        loras: str | None,
    ) -> None:
        self.name = name
        self.assembly = assembly
        self.model = assembly.model
        self.capacity = capacity
        self.settings = settings
        self.defaults = usual_sampling(self.model, defaults)
        self.schedulers = scheduler_names(self.model)
        options = assembly.options
        self.default_sampler = parse_scheduler(options.scheduler or type(assembly.ready["scheduler"]).__name__)[0]
        choice = self.model.source.choice
        paths = [choice.name, choice.vae, choice.base, *dict(choice.parts).values(), *choice.controlnets]
        paths += [*(adapter.path for adapter in options.adapters), *dict(options.embeddings)]
        self.public_names = {path: public_name(path) for path in paths if path}
        """The name that clients see for each of the model's paths on the server."""
        paths += [loras, options.graphs, str(self.model.source.folder), str(cache_folder())]
        self._hidden_paths = {str(expanded(path)): expanded(path).name for path in paths if path} | self.public_names
        """The name that replaces each of the server's paths in a message. A folder's also covers the files in it."""
        self._default_request = defaults
        self._catalogue = AdapterCatalogue(loras, assembly.adapter_target)
        self._encoder = main_encoder(self.model)
        self._tokenizer = self.model.load_helper(self._encoder.tokenizer)
        self._tokenizer_lock = threading.Lock()
        self._check_scheduler_once = functools.lru_cache(1024)(self._check_scheduler)

    def adapter_names(self) -> list[str]:
        """Return the names of the LoRAs that requests may use."""
        return [] if self.assembly.graphs else self._catalogue.names()

    def has_adapter(self, name: str) -> bool:
        """Return whether a LoRA of this name exists, even if the model cannot use it."""
        try:
            return bool(self._catalogue.find([name]))
        except InputError as error:
            return not isinstance(error, UnknownAdapterError)

    def defaults_for(self, request: ClientRequest) -> Sampling:
        """Return the default settings for a request. They differ from the model's if it uses a few-step LoRA."""
        try:
            preset = self.model.preset_with(_as_choices(self._find_adapters(request)))
        except InputError:  # `make_jobs` reports this later.
            return self.defaults
        return usual_sampling(self.model, self._default_request_with(preset), preset)

    def unsupported_settings(self, task: str) -> set[str]:
        """Return the model-specific settings, such as `true_cfg`, that the pipeline for `task` does not take."""
        parameters = self.model.call_defaults(task)
        return {ours for ours, theirs in self.model.family.pipelines.call_names.items() if theirs not in parameters}

    def set_size(self, request: ClientRequest, size: Size, fit: Callable[[Image, Size], Image] = resized) -> None:
        """Set a request's output size, rounding it up to a multiple that the model accepts and cropping the result.

        `fit` stretches, crops or pads the input images to the delivered size.
        """
        width, height = (side + -side % self.model.latent_space.multiple for side in size)
        request.settings["size"] = f"{width}x{height}"
        if width * height > self.settings.max_pixels:
            return  # `make_jobs` rejects this size, and must not first enlarge the inputs to it.
        if (width, height) != size:
            request.crop = size
        if request.crop or fit is not resized:
            request.uploads.resize = lambda image: with_margins(fit(image, size), (width, height))

    def api_error(self, status: int, message: Message, request: ClientRequest) -> ApiError:
        """Convert a message to an `ApiError`, whose `param` is the first request field that the message names."""
        return ApiError(status, self._as_text(message, request), request.name_of(InputError(message).field))

    def _as_text(self, message: Message, request: ClientRequest) -> str:
        """Format a message for the client, with the API's field names and the server's flags, and no server paths."""
        text = message.spelled(lambda keyword: request.name_of(keyword) or as_flag(keyword))
        for path in sorted(self._hidden_paths, key=len, reverse=True):
            if "/" in path or "\\" in path:
                text = text.replace(path, self._hidden_paths[path])
        return text

    def make_jobs(self, request: ClientRequest, key: str = "") -> list[ImageJob]:
        """Return a job for each image of a request, or raise an `ApiError`. `key` is the API key's name."""
        if request.is_video != self.model.latent_space.is_video:
            kind, route = ("images", "/v1/images/generations") if request.is_video else ("video", "/v1/videos")
            raise ApiError(400, f"the model {self.name!r} generates {kind}; send the request to {route}", "model")
        try:
            return self._make_jobs(request, key)
        except UnknownAdapterError as error:
            raise ApiError(404, self._as_text(error.message, request), "lora", "lora_not_found") from None
        except InputError as error:
            raise self.api_error(400, error.message, request) from None

    def _make_jobs(self, request: ClientRequest, key: str) -> list[ImageJob]:
        syntax = request.settings.get("prompt_syntax") or self.assembly.options.prompt_syntax
        scheduler = request.settings.get("scheduler")
        shift = request.settings.get("shift")
        adapters = self._find_adapters(request)
        prompt = Prompt(text_to_read(request.prompt, syntax), adapters=_as_choices(adapters))
        preset = self.model.preset_with(prompt.adapters)
        if preset != self.model.preset:
            scheduler = scheduler or preset.scheduler
            shift = shift or preset.shift
        generation = self._with_defaults(request, prompt, preset)
        images = generation.images(secrets.randbelow(2**32) if generation.seed is None else generation.seed)
        self._check_prompts(prompt.text, generation.negative or "", syntax)

        if self.model.family.is_derived:
            self._check_limits_before_trial(generation)
        inputs = request.uploads.decode()
        sampling = sampling_of(self.model, generation, images[0], inputs)
        if request.uploads and generation.size is None and sampling.width * sampling.height > self.settings.max_pixels:
            sampling = sampling_of(self.model, generation, replace(images[0], size=self._scaled_down(sampling)), inputs)
        at_own_size = generation.size is None or generation.only_masked
        self._check_result_size(request, generation.count, sampling, inputs if at_own_size else InputImages())
        fitting = min(map(self._images_per_batch, sampling.passes))
        for one_pass in sampling.passes:
            # A request without guidance is fine under the cfg axis: it only leaves a rank idle.
            check_sampling(self.model, replace(self.assembly.split, cfg=1), one_pass)
            self._check_scheduler_once(scheduler, shift, preset, one_pass.steps)
        request.notes += self._notes(request, prompt.text, sampling, inputs, syntax)

        is_batched = sampling.task not in self.model.family.pipelines.unbatched_tasks
        job = ImageJob(
            number=0,
            model=self.name,
            key=key,
            prompt=prompt.text,
            seed=images[0].seed or 0,
            sampling=sampling,
            inputs=PackedInputs.pack(request.uploads, inputs, sampling),
            adapters=adapters,
            scheduler=scheduler,
            shift=shift,
            prompt_syntax=syntax,
            max_batch=min(fitting, self.settings.max_batch) if is_batched else 1,
            may_pause=fitting > 1,
            previews=0 if self.model.family.is_derived else request.previews,
            reports_steps=request.reports_steps,
            at_own_size=at_own_size,
        )
        if request.increments_variation_seed and sampling.variation:
            seed, strength = sampling.variation
            varied = [replace(sampling, variation=(seed + index, strength)) for index in range(len(images))]
            return [replace(job, number=next(_JOB_NUMBERS), sampling=variation) for variation in varied]
        return [replace(job, number=next(_JOB_NUMBERS), seed=image.seed or 0) for image in images]

    def _check_limits_before_trial(self, asked: GenerationRequest) -> None:
        """Reject settings that are over the server's limits, for which even a trial call would take much memory."""
        usual = self.defaults
        width, height = parse_size(asked.size) if asked.size else (usual.width, usual.height)
        steps = asked.steps or usual.steps
        frames = asked.frames or usual.frames
        self._images_per_batch(replace(usual, width=width, height=height, steps=steps, frames=frames))

    def _default_request_with(self, preset: FewStepSettings) -> GenerationRequest:
        """Return the server's defaults, without the steps and the guidance if a request's few-step LoRA sets them."""
        if preset == self.model.preset:
            return self._default_request
        unset: Any = dict.fromkeys(preset.given.keys() & {"steps", "guidance"})
        return replace(self._default_request, **unset)

    def _with_defaults(self, request: ClientRequest, prompt: Prompt, preset: FewStepSettings) -> GenerationRequest:
        """Return the client's settings, completed by those of the server's defaults that apply to its task."""
        given = {
            name: value
            for name, value in request.settings.items()
            if value is not None and name not in PER_REQUEST_OPTIONS
        }
        files = request.uploads.files
        if request.uploads:
            given = dict.fromkeys(self.unsupported_settings(self.model.task_for(files.task))) | given
            if not given.get("only_masked"):
                given.setdefault("size", None)  # The input image's size beats the server's default.
        return replace(self._default_request_with(preset), prompts=[prompt], inputs=files, **given)

    def _find_adapters(self, request: ClientRequest) -> tuple[tuple[AdapterFile, float], ...]:
        """Return the files of the LoRAs that a request's fields and its prompt's tags name, with their scales."""
        named = [*request.adapters, *lora_tags(request.prompt)]
        files = self._catalogue.find([choice.path for choice in named])
        located = [replace(choice, path=file.path) for choice, file in zip(named, files, strict=True)]
        scales = defaultdict[AdapterFile, float](float)
        for choice, file in zip(self.model.with_preset_scales(located), files, strict=True):
            if abs(choice.scale) > MAX_SCALE:
                raise InputError(f"the LoRA {file.name!r} has the scale {choice.scale}; give at most {MAX_SCALE}")
            scales[replace(file, portion=choice.portion, in_prompt=choice.in_prompt)] += choice.scale
        if len(scales) > self.settings.max_loras:
            raise InputError(f"the request has {len(scales)} LoRAs; use at most {self.settings.max_loras}")
        if scales and self.assembly.graphs:
            raise InputError("this server runs an ONNX export, which cannot switch LoRAs; leave them out")
        return tuple((file, scale) for file, scale in scales.items() if scale)

    def _check_prompts(self, prompt: str, negative: str, syntax: str) -> None:
        """Reject a prompt and its negative if they use unsupported syntax, or are too long."""
        is_plain = syntax == "plain"
        if not is_plain:
            require_one_prompt(prompt)
        require_no_tags(negative, "a negative prompt")
        truncates = self.assembly.options.truncate
        with self._tokenizer_lock:
            if not truncates:
                words = [text if is_plain else words_of(text) for text in (prompt, negative)]
                tokenizers = {self._encoder.tokenizer: self._tokenizer}
                require_whole(self.model, tokenizers, words, is_onnx=bool(self.assembly.graphs))
            if not self._encoder.joins_chunks or (truncates and is_plain):
                return
            length = self._tokenizer.model_max_length - 2
            counts = [
                len(windows_of(text, self._tokenizer, length, joins_chunks=True, is_plain=is_plain))
                for text in (prompt, negative)
            ]
        if math.lcm(*counts) > _MAX_TOKEN_CHUNKS:
            raise InputError(
                f"the prompt and its negative take {counts[0]} and {counts[1]} chunks of {length} tokens, and "
                f"repeating them to an equal length takes over {_MAX_TOKEN_CHUNKS}; shorten them, or use fewer BREAKs"
            )

    def _scaled_down(self, sampling: Sampling) -> str:
        """Return the largest size with the same aspect ratio that is within the server's limit on pixels."""
        multiple = self.model.latent_space.multiple
        scale = math.sqrt(self.settings.max_pixels / (sampling.width * sampling.height))
        sides = (max(1, int(side * scale) // multiple) * multiple for side in (sampling.width, sampling.height))
        return "{}x{}".format(*sides)

    def _check_result_size(self, request: ClientRequest, count: int, sampling: Sampling, inputs: InputImages) -> None:
        """Reject results that are too large for their format or for memory. Inpainted `inputs` keep their size."""
        size = sampling.passes[-1].width, sampling.passes[-1].height
        if inputs.image and inputs.mask:
            size = inputs.image.size
            if math.prod(size) * count > max(MAX_INPUT_PIXELS, self.settings.max_pixels * count):
                raise InputError(
                    f"{count} images of the input's size have over {MAX_INPUT_PIXELS:,} pixels; "
                    "ask for fewer, or give a size"
                )
        if max(size) > (longest := LONGEST_SIDES.get(request.output_format, math.inf)):
            raise ApiError(
                400, f"this output_format allows sides of at most {longest} pixels; use png", "output_format"
            )

    def _images_per_batch(self, sampling: Sampling) -> int:
        """Return how many images of these settings fit in memory at once.

        Raise `InputError` if none fits, or if the size or the steps are over the server's limits.
        """
        pixels = sampling.width * sampling.height
        size = f"{sampling.width}x{sampling.height}"
        if pixels > self.settings.max_pixels:
            raise InputError.about(
                "{size} has over {limit:,} pixels; lower $size", size=size, limit=self.settings.max_pixels
            )
        if sampling.steps > self.settings.max_steps:
            raise InputError.about(
                "{steps} steps are over the limit of {limit}; lower $steps",
                steps=sampling.steps,
                limit=self.settings.max_steps,
            )
        if not (fitting := self.capacity.images(pixels, sampling.further_pixels)):
            remedy = Message("lower $size or $frames" if sampling.frames else "lower $size")
            raise InputError.about("{size} would not fit in the server's memory; {remedy}", size=size, remedy=remedy)
        return fitting

    def _check_scheduler(self, name: str | None, shift: float | None, preset: FewStepSettings, steps: int) -> None:
        check_steps(self.model, self.assembly.scheduler(name, shift, preset), steps)

    def _notes(
        self, request: ClientRequest, prompt: str, sampling: Sampling, inputs: InputImages, syntax: str
    ) -> list[str]:
        """Return the warnings about a valid request: how its mask was read, an unusual size, and ignored text."""
        mask_note = inputs.mask_reading
        if mask_note and request.uploads.mask is request.uploads.image:
            mask_note = mask_note.replace("the mask", "the image", 1)
        notes: list[object] = [mask_note, size_note(self.model, sampling)]
        if request.settings.get("negative") and not runs_both_branches(self.model, sampling):
            notes.append("the negative prompt has no effect without guidance")
        tokenizer = self.assembly.ready[self.model.family.text_encoders[0].tokenizer]
        texts = [words_of(text) if syntax == "a1111" else text for text in (prompt, sampling.negative or "")]
        if words := unknown_words(tokenizer, texts):
            notes.append(about_unknown_words(tokenizer, words))
        return [self._as_text(Message("{note}", note=note), request) for note in notes if note]


def _as_choices(adapters: Sequence[tuple[AdapterFile, float]]) -> tuple[AdapterChoice, ...]:
    return tuple(AdapterChoice(file.path, scale, file.portion) for file, scale in adapters)
