"""Images or clips while training, drawn by the stock pipeline around the networks as they are."""

import functools
import inspect
from collections.abc import Sequence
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
from diffloom.generation.pipeline_call import draw
from diffloom.generation.request import Request
from diffloom.generation.sampling import sampling_of
from diffloom.optimize.precision import cast_at_autoencoder, sample_noise_in_fp32
from diffloom.options import Prompt
from diffloom.runtime.stock import Scheduler
from diffloom.runtime.wrapping import wrap
from diffloom.spec import ImageEncoderSpec, Sampling
from diffloom.split.world import World
from diffloom.training.adapters import RESULT
from diffloom.training.inputs.encodings import Encodings
from diffloom.training.inputs.examples import Picture, Text
from diffloom.training.inputs.windows import Windows
from diffloom.training.objectives import objective_named
from diffloom.training.settings import Settings
from diffloom.training.strategies.base import Strategy
from diffloom.training.trainable import TrainableModel
from diffloom.training.video import longest_video, needs_first_frames


@dataclass(frozen=True)
class SamplePrompt:
    text: str
    negative: str
    seed: int
    sampling: Sampling
    has_own_size: bool


def sample_prompt(model: Model, settings: Settings, index: int = 0, line: str = "") -> SamplePrompt:
    """Settle how one of `sample.prompts` is drawn. Its own options beat the `sample.*` settings."""
    sample, multiple = settings.sample, model.latent_space.multiple
    side = max(1, round(settings.resolutions[-1] / multiple)) * multiple
    needed = objective_named(settings.objective).drawing(settings, model).given
    sample = replace(sample, **{name: needed[name] for name in needed.keys() & {"steps", "guidance"}})
    try:
        own = prompt_with_options(line) if sample.options and line else Prompt(line)
        guidance, size = sample.guidance if own.guidance is None else own.guidance, own.size or sample.size
        request = Request([Prompt("")], size=size or str(side), steps=own.steps or sample.steps, guidance=guidance)
        request = replace(request, frames=sample.frames or longest_video(settings), fps=settings.data.fps)
        inputs = InputImages(Image.new("RGB", (1, 1)) if needs_first_frames(model) else None)
        sampling = replace(sampling_of(model, request, request.complete(Prompt("")), inputs), negative=None)
    except InputError as error:
        raise InputError(f"sample: {error}") from None
    seed = (settings.seed if sample.seed is None else sample.seed) + index if own.seed is None else own.seed
    negative = (own.negative or sample.negative) if runs_both_branches(model, sampling) else ""
    return SamplePrompt(own.text, negative, seed, sampling, bool(size))


class Sampler:
    """Prompts are encoded with the captions, so the frozen text encoders are never loaded again."""

    def __init__(
        self, model: Model, settings: Settings, world: World, plan: Plan, references: Sequence[Picture]
    ) -> None:
        """To show an edit or to animate, each prompt takes the next of the `references`."""
        self._model, self._settings, self._world, self._references = model, settings, world, references
        self._plan, self.usual = plan, sample_prompt(model, settings)
        self.prompts = [sample_prompt(model, settings, *each) for each in enumerate(settings.sample.prompts)]
        self._task = "edit" if references and not self.usual.sampling.frames else self.usual.sampling.task
        self.windows = Windows.for_all_of(model, (text for text, _ in self.texts))
        self.needed = objective_named(settings.objective).drawing(settings, model)
        self.preset = self.needed if self.needed.given else model.preset
        """The settings that the result needs, or else those that the model does."""
        for steps in {each.sampling.steps for each in self.prompts}:
            check_steps(model, self.scheduler(), steps)
        if settings.parallel in ("fsdp", "zero3") and len({_calls(each.sampling) for each in self.prompts}) > 1:
            raise InputError(
                f"with parallel={settings.parallel}, all devices draw in step; "
                "give every sample prompt the same steps and guidance"
            )

    def scheduler(self) -> Scheduler:
        return make_scheduler(self._model, preset=self.preset, stored_changes=self._settings.scheduler_changes)

    def _texts_of(self, index: int) -> list[Text]:
        reference = self._references[index % len(self._references)] if self._references else None
        return [(self.prompts[index].text, reference), (self.prompts[index].negative, reference)]

    @property
    def texts(self) -> list[Text]:
        return [text for index in range(len(self.prompts)) for text in self._texts_of(index)]

    def draw(self, trainee: TrainableModel, strategy: Strategy, encodings: Encodings) -> list[tuple[str, Any]]:
        """Ranks divide the prompts. Each draws equally many, since sharded weights need all of them."""
        ranks, pipeline, family = self._world.ranks, self._pipeline(trainee), self._model.family

        def draw_one(index: int) -> Any:
            prompt, pair, inputs = self.prompts[index], self._texts_of(index), None
            sampling = prompt.sampling
            trained = trainee.encode([caption for caption, _ in pair], self.windows)
            embeds = family.pipelines.embeds(encodings.text(pair, self.windows) | trained)
            arguments: dict[str, Any] = {name: value[:1] for name, value in embeds.items()}
            taken = inspect.signature(pipeline.__call__).parameters
            arguments |= {f"negative_{name}": each[1:] for name, each in embeds.items() if f"negative_{name}" in taken}
            if reference := pair[0][1]:
                source = reference[1].of(reference[0].image())
                inputs = InputImages(source) if sampling.frames else InputImages(references=(source,))
                width, height = (sampling.width, sampling.height) if prompt.has_own_size else reference[1].size
                sampling = replace(sampling, task=self._task, width=width, height=height)
            with trainee.using(RESULT, with_helper=False):
                return draw(pipeline, self._model, sampling, [prompt.seed], inputs=inputs, **arguments)[0]

        images = []
        for start in range(0, len(self.prompts), ranks.size):
            index = min(start + ranks.index, len(self.prompts) - 1)
            images += ranks.all_gather_object(strategy.evaluate(functools.partial(draw_one, index)))
        return [(prompt.text, image) for prompt, image in zip(self.prompts, images, strict=False)]

    def _pipeline(self, trainee: TrainableModel) -> Any:
        family, name = self._model.family, self._model.family.autoencoder.name
        vae = load_alone(self._model, name, self._plan.components[name], self._world.device)
        cast_at_autoencoder(vae)
        wrap(vae, "decode", functools.partial(as_own_phase, self._world.device))
        components = {name: vae, **trainee.denoisers, "scheduler": self.scheduler()}
        for spec in (each for each in family.with_role(ImageEncoderSpec) if each.name in self._model.source.components):
            encoder = load_alone(self._model, spec.name, self._plan.components[spec.name], self._world.device)
            components |= {spec.name: encoder, spec.processor: self._model.load_helper(spec.processor)}
        pipeline = self._model.pipeline_of(components | family.without_checkers, self._task)
        sample_noise_in_fp32(pipeline)
        return pipeline


def _calls(sampling: Sampling) -> tuple[int, float]:
    return sampling.steps, sampling.guidance
