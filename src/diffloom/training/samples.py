"""Pictures while training, drawn by the stock pipeline around the networks as they are."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from PIL import Image

from diffloom.assembly.model import Model
from diffloom.assembly.networks import load_alone
from diffloom.assembly.schedulers import check_steps, make_scheduler
from diffloom.device.capabilities import TORCH_DTYPES
from diffloom.device.memory import as_own_phase
from diffloom.errors import InputError
from diffloom.generation.drawing import draw
from diffloom.generation.inputs import InputPictures
from diffloom.generation.request import Request
from diffloom.generation.sampling import samplings_of
from diffloom.optimize.offload import Schedule
from diffloom.optimize.precision import cast_at_autoencoder, draw_noise_in_fp32
from diffloom.options import Prompt
from diffloom.runtime.wrapping import wrap
from diffloom.split.world import World
from diffloom.training.inputs.encodings import Encodings
from diffloom.training.inputs.examples import Picture, Text
from diffloom.training.settings import Settings
from diffloom.training.strategies.base import Strategy
from diffloom.training.trainee import Trainee


class Sampler:
    """Prompts are encoded with the captions, so the frozen text encoders are never loaded again."""

    def __init__(self, model: Model, settings: Settings, world: World, references: Sequence[Picture]) -> None:
        """To show an edit, each prompt takes the next of the `references`."""
        self._model, self._settings, self._world, self._references = model, settings, world, references
        self.prompts, sample, multiple = settings.sample.prompts, settings.sample, model.latent_space.multiple
        size = sample.size or str(max(1, round((settings.resolution or 0) / multiple)) * multiple)
        try:
            request = Request([Prompt("")], size=size, steps=sample.steps, guidance=sample.guidance)
            self.sampling = replace(next(iter(samplings_of(model, request).values())), negative=None)
        except InputError as error:
            raise InputError(f"sample: {error}") from None
        if self.prompts:
            check_steps(model, make_scheduler(model), sample.steps)

    def _texts_of(self, index: int) -> list[Text]:
        reference = self._references[index % len(self._references)] if self._references else None
        return [(self.prompts[index], reference), ("", reference)]

    @property
    def texts(self) -> list[Text]:
        return [text for index in range(len(self.prompts)) for text in self._texts_of(index)]

    def draw(self, trainee: Trainee, strategy: Strategy, encodings: Encodings) -> list[tuple[str, Image.Image]]:
        """Ranks divide the prompts. Each draws equally many, since sharded weights need all of them."""
        ranks, pipeline, family = self._world.ranks, self._pipeline(trainee), self._model.family

        def draw_one(index: int) -> Image.Image:
            pair, sampling, inputs = self._texts_of(index), self.sampling, None
            embeds = family.pipeline_embeds(encodings.text(pair) | trainee.encode([caption for caption, _ in pair]))
            arguments: dict[str, Any] = {name: value[:1] for name, value in embeds.items()}
            arguments |= {f"negative_{name}": value[1:] for name, value in embeds.items()}
            if reference := pair[0][1]:
                inputs = InputPictures(references=(reference[1].of(reference[0].image()),))
                width, height = (sampling.width, sampling.height) if self._settings.sample.size else reference[1].size
                sampling = replace(sampling, task="edit", width=width, height=height)
            with trainee.without_helper():
                return draw(pipeline, family, sampling, [self._settings.seed + index], inputs=inputs, **arguments)[0]

        images = []
        for start in range(0, len(self.prompts), ranks.size):
            index = min(start + ranks.index, len(self.prompts) - 1)
            images += ranks.all_gather_object(strategy.evaluate(functools.partial(draw_one, index)))
        return list(zip(self.prompts, images, strict=False))

    def _pipeline(self, trainee: Trainee) -> Any:
        family = self._model.family
        vae = load_alone(self._model, "vae", TORCH_DTYPES[self._settings.dtype], self._world.device, Schedule())
        cast_at_autoencoder(vae)
        wrap(vae, "decode", functools.partial(as_own_phase, self._world.device))
        components = {"vae": vae, family.denoiser: trainee.denoiser, "scheduler": make_scheduler(self._model)}
        pipeline = self._model.pipeline_of(
            components | dict(family.without_checkers), "edit" if self._references else "text"
        )
        draw_noise_in_fp32(pipeline)
        return pipeline
