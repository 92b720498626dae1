"""Pictures while training, drawn by the stock pipeline around the networks as they are."""

import functools
from dataclasses import replace
from typing import Any

from PIL import Image

from diffloom.assembly.model import Model
from diffloom.assembly.networks import load_alone
from diffloom.assembly.schedulers import check_steps, make_scheduler
from diffloom.core.device import TORCH_DTYPES
from diffloom.core.errors import InputError
from diffloom.core.options import Prompt
from diffloom.generation.drawing import draw, samplings_of
from diffloom.generation.request import Request
from diffloom.optimize.offload import Schedule
from diffloom.optimize.precision import cast_at_autoencoder, draw_noise_in_fp32
from diffloom.split.world import World
from diffloom.training.encodings import Encodings
from diffloom.training.settings import Settings
from diffloom.training.strategies.base import Strategy
from diffloom.training.trainee import Trainee


class Sampler:
    """Prompts are encoded with the captions, so the frozen text encoders are never loaded again."""

    def __init__(self, model: Model, settings: Settings, world: World) -> None:
        self._model, self._settings, self._world = model, settings, world
        self.prompts, sample, multiple = settings.sample.prompts, settings.sample, model.latent_space.multiple
        size = sample.size or str(max(1, round((settings.resolution or 0) / multiple)) * multiple)
        try:
            request = Request([Prompt("")], size=size, steps=sample.steps, guidance=sample.guidance)
            self._sampling = replace(next(iter(samplings_of(model, request).values())), negative=None)
        except InputError as error:
            raise InputError(f"sample.size: {error}") from None
        if self.prompts:
            check_steps(model, make_scheduler(model), sample.steps)

    @property
    def captions(self) -> list[str]:
        return [*self.prompts, ""] if self.prompts else []

    def draw(self, trainee: Trainee, strategy: Strategy, encodings: Encodings) -> list[tuple[str, Image.Image]]:
        """Ranks divide the prompts. Each draws equally many, since sharded weights need all of them."""
        ranks, pipeline = self._world.ranks, self._pipeline(trainee)

        def draw_one(index: int) -> Image.Image:
            pair = [self.prompts[index], ""]
            embeds = self._model.family.pipeline_embeds(encodings.text(pair) | trainee.encode(pair))
            arguments: dict[str, Any] = {name: value[:1] for name, value in embeds.items()}
            arguments |= {f"negative_{name}": value[1:] for name, value in embeds.items()}
            return draw(pipeline, self._model.family, self._sampling, [self._settings.seed + index], **arguments)[0]

        images = []
        for start in range(0, len(self.prompts), ranks.size):
            index = min(start + ranks.index, len(self.prompts) - 1)
            images += ranks.from_all(strategy.evaluate(functools.partial(draw_one, index)))
        return list(zip(self.prompts, images, strict=False))

    def _pipeline(self, trainee: Trainee) -> Any:
        family = self._model.family
        vae = load_alone(self._model, "vae", TORCH_DTYPES[self._settings.dtype], self._world.device, Schedule())
        cast_at_autoencoder(vae)
        components = {"vae": vae, family.denoiser: trainee.denoiser, "scheduler": make_scheduler(self._model)}
        pipeline = self._model.pipeline_of(components | dict(family.without_checkers))
        draw_noise_in_fp32(pipeline)
        return pipeline
