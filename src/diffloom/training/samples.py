"""Generating sample images or videos during training, with the stock pipeline around the networks in training."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image

from diffloom.assembly.arguments import runs_both_branches
from diffloom.assembly.builder import load_alone
from diffloom.assembly.model import Model
from diffloom.assembly.plan import Plan
from diffloom.assembly.schedulers import check_steps, make_scheduler
from diffloom.data.prompts import prompt_with_options
from diffloom.device.memory import as_own_phase
from diffloom.errors import InputError
from diffloom.generation.inputs import InputImages
from diffloom.generation.pipeline_call import call_pipeline
from diffloom.generation.request import GenerationRequest
from diffloom.generation.sampling import sampling_of
from diffloom.optimize.precision import cast_at_autoencoder, sample_noise_in_fp32
from diffloom.options import Prompt
from diffloom.runtime.stock import Scheduler
from diffloom.runtime.wrapping import wrap
from diffloom.spec import Condition, Sampling
from diffloom.split.world import World
from diffloom.training.adapters import RESULT
from diffloom.training.encoded_prompts import prompt_arguments
from diffloom.training.inputs.encodings import Encodings, image_encoders, image_of
from diffloom.training.inputs.examples import Cropped, Text
from diffloom.training.inputs.windows import Windows
from diffloom.training.objective import objective_class
from diffloom.training.settings import Settings
from diffloom.training.strategies.base import Strategy
from diffloom.training.trainable import TrainableModel
from diffloom.training.video import longest_video, needs_first_frames


@dataclass(frozen=True)
class SamplePrompt:
    """One of `sample.prompts`, with all the settings to generate it."""

    text: str
    negative: str
    seed: int
    sampling: Sampling
    has_own_size: bool


def sample_prompt(model: Model, settings: Settings, index: int = 0, line: str = "") -> SamplePrompt:
    """Resolve one line of `sample.prompts`. Its own options take priority over the `sample.*` settings."""
    multiple = model.latent_space.multiple
    side = max(1, round(settings.resolutions[-1] / multiple)) * multiple
    needed = objective_class(settings).generation_settings(settings, model).given
    sample = settings.sample.model_copy(update={name: needed[name] for name in needed.keys() & {"steps", "guidance"}})
    try:
        own = prompt_with_options(line) if sample.options and line else Prompt(line)
        guidance = sample.guidance if own.guidance is None else own.guidance
        size = own.size or sample.size
        request = GenerationRequest(
            size=size or str(side),
            steps=own.steps or sample.steps,
            guidance=guidance,
            frames=sample.frames or longest_video(settings),
            fps=settings.data.fps,
        )
        inputs = InputImages(Image.new("RGB", (1, 1)) if needs_first_frames(model) else None)
        sampling = replace(sampling_of(model, request, request.complete(Prompt("")), inputs), negative=None)
    except InputError as error:
        raise InputError(f"sample: {error.message.spelled('sample.{}'.format)}") from None
    first_seed = settings.seed if sample.seed is None else sample.seed
    seed = first_seed + index if own.seed is None else own.seed
    negative = (own.negative or sample.negative) if runs_both_branches(model, sampling) else ""
    return SamplePrompt(own.text, negative, seed, sampling, bool(size))


class Sampler:
    """Generates the sample prompts. They are encoded with the captions, so no frozen text encoder is loaded again."""

    def __init__(
        self, model: Model, settings: Settings, world: World, plan: Plan, references: Sequence[Cropped]
    ) -> None:
        """Resolve the sample prompts and check their settings.

        For image editing or image-to-video, each prompt takes the next of the `references` as its input image.
        """
        self._model = model
        self._settings = settings
        self._world = world
        self._references = references
        self._plan = plan
        self.usual = sample_prompt(model, settings)
        """An empty prompt with the `sample.*` settings."""
        self.prompts = [
            sample_prompt(model, settings, index, line) for index, line in enumerate(settings.sample.prompts)
        ]
        self._task = "edit" if references and not self.usual.sampling.frames else self.usual.sampling.task
        self.windows = Windows.for_all_of(model, (text for text, _ in self.texts))
        self.needed = objective_class(settings).generation_settings(settings, model)
        self.preset = self.needed if self.needed.given else model.preset
        """The settings that the result needs, or else those that the model does."""
        for steps in {prompt.sampling.steps for prompt in self.prompts}:
            check_steps(model, self.scheduler(), steps)
        kinds = {(prompt.sampling.steps, prompt.sampling.guidance) for prompt in self.prompts}
        if settings.parallel in ("fsdp", "zero3") and len(kinds) > 1:
            raise InputError(
                f"with parallel={settings.parallel}, all devices generate in lockstep; "
                "give every sample prompt the same steps and guidance"
            )

    def scheduler(self, sampling: Sampling | None = None) -> Scheduler:
        """Return a new scheduler for the samples, or for one of them, whose family may have given it a schedule."""
        preset = sampling.preset if sampling and not self.needed.given else self.preset
        return make_scheduler(self._model, preset=preset, stored_changes=self._settings.scheduler_changes)

    def _texts_of(self, index: int) -> list[Text]:
        """Return the sample prompt at `index` and its negative prompt, each paired with its input image, if any."""
        reference = self._references[index % len(self._references)] if self._references else None
        return [(self.prompts[index].text, reference), (self.prompts[index].negative, reference)]

    @property
    def texts(self) -> list[Text]:
        """Every text that must be encoded for the samples."""
        return [text for index in range(len(self.prompts)) for text in self._texts_of(index)]

    def generate(self, trainable: TrainableModel, strategy: Strategy, encodings: Encodings) -> list[Any]:
        """Return an image or a video for each prompt, on every rank.

        The ranks divide the prompts. Each generates equally many, since sharded weights need all ranks in every call.
        """
        ranks = self._world.ranks
        components = self._components(trainable)
        samples = []
        for start in range(0, len(self.prompts), ranks.size):
            index = min(start + ranks.index, len(self.prompts) - 1)
            work = functools.partial(self._generate_one, components, trainable, encodings, index)
            samples += ranks.all_gather_object(strategy.evaluate(work))
        return samples[: len(self.prompts)]

    def _generate_one(
        self, components: Mapping[str, object], trainable: TrainableModel, encodings: Encodings, index: int
    ) -> Any:
        def encode(batch: Sequence[Text]) -> Condition:
            trained = trainable.encode([text for text, _ in batch], self.windows)
            return encodings.text(batch, self.windows) | trained

        prompt = self.prompts[index]
        texts = self._texts_of(index)
        pipeline = self._model.pipeline_of({**components, "scheduler": self.scheduler(prompt.sampling)}, self._task)
        arguments = prompt_arguments(self._model.family, pipeline, texts, encode)
        sample_noise_in_fp32(pipeline)
        sampling = prompt.sampling
        inputs = None
        if reference := texts[0][1]:
            sample, crop = reference
            source = crop.of(image_of(self._model, self._settings.data, sample))
            inputs = InputImages(source) if sampling.frames else InputImages(references=(source,))
            width, height = (sampling.width, sampling.height) if prompt.has_own_size else crop.size
            sampling = replace(sampling, task=self._task, width=width, height=height)
        with trainable.using(RESULT, with_helper=False):
            return call_pipeline(pipeline, self._model, sampling, [prompt.seed], inputs=inputs, **arguments)[0]

    def _components(self, trainable: TrainableModel) -> dict[str, object]:
        """Load what a stock pipeline needs around the trained denoisers, which is all but the text encoders."""
        family = self._model.family
        components: dict[str, object] = {**trainable.denoisers}
        components |= {spec.tokenizer: self._model.load_helper(spec.tokenizer) for spec in family.text_encoders}
        for name, autoencoder in family.autoencoders.items():
            components |= {companion: self._load(companion) for companion in autoencoder.companions}
            components[name] = vae = self._load(name)
            cast_at_autoencoder(vae)
            wrap(vae, "decode", functools.partial(as_own_phase, self._world.device))
        for spec in image_encoders(self._model):
            components |= {spec.name: self._load(spec.name), spec.processor: self._model.load_helper(spec.processor)}
        return components | family.without_checkers

    def _load(self, name: str) -> Any:
        return load_alone(self._model, name, self._plan.components[name], self._world.device)
