"""Distilling a model to a few steps by Trajectory Distribution Matching (Luo et al. 2025, arXiv 2503.06674).

The student draws from noise. A critic learns to denoise what the student draws. Where the guided teacher's estimate of
the clean latent differs from the critic's, the student's is moved by that difference, which is the gradient of the
reverse KL divergence between the two noisy distributions (Yin et al. 2024, arXiv 2311.18828). All three are the one
frozen model, with the student's adapter, the critic's, or none.

That divergence barely notices a kind of image that the student has stopped making. So an anchor, which is DMD's
regression loss, ties the student's first step to where the teacher goes from the same noise.
"""

import functools
import itertools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from diffloom.assembly.arguments import a1111_guidance, runs_both_branches, with_defaults
from diffloom.assembly.model import Model
from diffloom.assembly.schedulers import make_scheduler
from diffloom.device.streams import upload
from diffloom.errors import InputError
from diffloom.spec import Condition, Sampling
from diffloom.training.adapters import RESULT
from diffloom.training.inputs.encodings import Encodings
from diffloom.training.inputs.examples import Example, Examples
from diffloom.training.inputs.prompts import read_prompt_examples
from diffloom.training.objectives import Objective, Updates
from diffloom.training.objectives.diffusion import CLEAN, Diffusion, Level
from diffloom.training.objectives.distilling_defaults import fill_in_defaults
from diffloom.training.settings import Settings
from diffloom.training.trainable import TrainableModel
from diffloom.weights.few_step_settings import FewStepSettings

CRITIC = "critic"
# Near either end, the teacher's estimate says little.
_MARGIN = 0.02
# The critic's loss is that of a velocity, up to this weight. Weighting by the signal-to-noise ratio would leave it
# ignorant of the noisiest levels, where it must notice that the student has stopped drawing some kind of image.
_MOST_WEIGHT = 5
# The anchor follows the teacher in this many steps from pure noise to a clean latent. They are unguided, since guidance
# at high noise costs variety (Kynkäänniemi et al. 2024, arXiv 2404.07724).
_ANCHOR_STEPS = 6
# So few steps give no good detail, so the anchor holds only the layout and colours, on a grid of this side.
_ANCHOR_SIDE = 8
UNGUIDED = "unguided teacher"

Predict = Callable[[str | None, Tensor, Level], Tensor]
"""Returns the prediction of a learner, of the `UNGUIDED` teacher, or with None of the guided one."""


@dataclass(frozen=True)
class Anchor:
    weight: float
    levels: Sequence[Level]
    """Where the teacher's steps start, between pure noise and the end of the student's first step."""
    is_alone: bool = False
    """Whether the first step learns from the anchor only, as it does at the start of a run."""

    def losses(self, predict: Predict, diffusion: Diffusion, noise: Tensor, result: Tensor, end: Level) -> Tensor:
        """Return each row's distance between the student's result and the teacher's from the same noise."""
        latents = noise
        with torch.no_grad():
            for level, following in itertools.pairwise([*self.levels, end]):
                latents = following.mix(*diffusion.parts_of(latents, predict(UNGUIDED, latents, level), level))
        difference = (result - latents).flatten(1, -3) / end.signal
        coarse = F.avg_pool2d(
            difference, [math.ceil(side / _ANCHOR_SIDE) for side in difference.shape[-2:]], ceil_mode=True
        )
        # A squared distance would ask for the mean of the likely results, which is a blend of their colours.
        return self.weight * (_by_row(coarse.square()) + 1e-3).sqrt().flatten()


def matching_losses(
    learner: str,
    predict: Predict,
    diffusion: Diffusion,
    steps: Sequence[Level],
    noises: Sequence[Tensor],
    at: Level,
    anchor: Anchor | None = None,
) -> Tensor:
    """Return each row's loss for the student's step between the last two of `steps`.

    The first of `noises` is the student's input. The second takes that step's result on to `at`, where it is judged.
    """
    (latents, fresh), (*_, start, end) = noises, steps
    for level, following in itertools.pairwise(steps[:-1]):
        with torch.no_grad():
            latents = following.mix(*diffusion.parts_of(latents, predict(RESULT, latents, level), level))
    with torch.set_grad_enabled(learner == RESULT and torch.is_grad_enabled()):
        clean, noise = diffusion.parts_of(latents, predict(RESULT, latents, start), start)
    fading = at.signal / end.signal
    noisy = fading * end.mix(clean, noise).detach() + (at.noise**2 - (fading * end.noise) ** 2) ** 0.5 * fresh
    if learner == CRITIC:
        estimate, _ = diffusion.parts_of(noisy, predict(CRITIC, noisy, at), at)
        weight = torch.as_tensor(at.noise**-2).clamp(max=_MOST_WEIGHT)
        return _by_row((estimate - clean).square() * weight).flatten()
    anchoring = clean.new_zeros(len(clean))
    if anchor and len(steps) == 2:
        anchoring = anchor.losses(predict, diffusion, latents, end.mix(clean, noise), end)
        if anchor.is_alone:
            return anchoring
    with torch.no_grad():
        real, fake = (diffusion.parts_of(noisy, predict(each, noisy, at), at)[0] for each in (None, CRITIC))
        goal, distance = clean + real - fake, _by_row((clean - real).abs())
    return (_by_row((clean - goal).square()) / distance.clamp(min=1e-5)).flatten() + anchoring


def _by_row(values: Tensor) -> Tensor:
    return values.mean(tuple(range(1, values.ndim)), keepdim=True)


def _teachers_sampling(settings: Settings, model: Model) -> Sampling:
    return with_defaults(model, Sampling(*model.image_size(None), guidance=settings.teacher.guidance))


def _anchor_steps(settings: Settings) -> int:
    """Return how many steps the teacher takes in place of the student's first."""
    return max(2, math.ceil(_ANCHOR_STEPS / settings.student.steps)) if settings.teacher.anchor else 0


class Distillation(Objective):
    learners = {RESULT: 1.0, CRITIC: 1.0}  # noqa: RUF012

    def __init__(self, model: Model, settings: Settings) -> None:
        super().__init__(model, settings)
        self.learners = {RESULT: 1.0, CRITIC: settings.critic.lr_ratio}
        self._diffusion, self._guidance = (
            Diffusion(model, settings),
            a1111_guidance(model, _teachers_sampling(settings, model)),
        )
        self.steps = [*self._students_levels(), CLEAN]
        count = _anchor_steps(settings)
        levels = [self.steps[0], *(self._level_above(self.steps[1], 1 - index / count) for index in range(1, count))]
        self._anchor = Anchor(settings.teacher.anchor, levels) if count else None

    @classmethod
    def resolve(cls, settings: Settings, model: Model) -> None:
        sampling, student = _teachers_sampling(settings, model), settings.student
        fill_in_defaults(settings, model, sampling)
        if settings.teacher.negative and not runs_both_branches(model, sampling):
            raise InputError("this teacher has no second guidance branch to steer with; leave out teacher.negative")
        if flow := model.family.flow:
            shape = torch.Size(model.latent_space.shape(settings.resolutions[-1], settings.resolutions[-1]))
            student.shift = student.shift or round(flow.shift(model.source.config_of("scheduler"), shape), 2)
        elif student.shift:
            raise InputError(f"{model.family.title} is not a flow model, so it has no shift; leave out student.shift")
        if re.search(r"adamw?[-_]?(8bit|32bit)?$", settings.optimizer.name.lower()):  # Each learner's goal moves.
            settings.optimizer.args.setdefault("betas", [0.0, 0.99])

    @classmethod
    def drawing(cls, settings: Settings, model: Model) -> FewStepSettings:
        """Each of these schedulers takes first-order steps from pure noise. An embedded guidance costs nothing."""
        flow, pipelines = model.family.flow, model.family.pipelines
        return FewStepSettings(
            steps=settings.student.steps,
            guidance=settings.teacher.guidance if "true_cfg" in pipelines.call_names else pipelines.guidance_is_off_at,
            scheduler="euler-sgm-uniform" if not flow else "euler" if flow.shifts_by_size else "ddim",
            shift=settings.student.shift,
        )

    @classmethod
    def passes(cls, settings: Settings) -> tuple[float, float]:
        critics, drawing = settings.critic.updates, (settings.student.steps + 1) / 2
        anchoring = _anchor_steps(settings) / settings.student.steps
        return critics * (drawing + 1) + drawing + 3 + anchoring, critics + 1

    def _students_levels(self) -> list[Level]:
        """Ask the scheduler that will draw, in the way that the pipeline does."""
        drawing, count, flow = (
            self.drawing(self.settings, self.model),
            self.settings.student.steps,
            self.model.family.flow,
        )
        scheduler = make_scheduler(self.model, drawing.scheduler, shift=drawing.shift)
        if flow and flow.shifts_by_size:
            scheduler.set_timesteps(sigmas=np.linspace(1, 1 / count, count))
        else:
            scheduler.set_timesteps(count)
        times = scheduler.timesteps.tolist()
        if not flow:
            return list(map(self._diffusion.level, times))
        pairs = zip(scheduler.sigmas[:count].tolist(), times, strict=True)
        return [replace(self._diffusion.level(sigma), time=time / 1000) for sigma, time in pairs]

    def read_examples(self, data: str) -> Examples:
        return read_prompt_examples(self.model, data, self.settings)

    def updates(self, examples: Examples, step: int) -> Updates:
        """A seed's remainder is the student's step to train. A batch shares it, so all ranks make the same calls."""
        if self._anchor:
            self._anchor = replace(self._anchor, is_alone=step <= (self.settings.student.warmup or 0))
        batch, count = examples.of_step(step), self.settings.student.steps
        return [
            (
                learner,
                [
                    replace(each, seed=(each.seed // 2 // count + turn) * count + (step + turn) % count)
                    for each in batch
                ],
            )
            for turn, learner in enumerate([*[CRITIC] * self.settings.critic.updates, RESULT])
        ]

    def losses(
        self, learner: str, examples: Sequence[Example], trainee: TrainableModel, encodings: Encodings
    ) -> Tensor:
        def on_device(values: object) -> Tensor:
            return upload(torch.as_tensor(values, dtype=torch.float32), trainee.device)

        steps = self.steps[: examples[0].seed % self.settings.student.steps + 2]
        (width, height), space = examples[0].crop.size, self.model.latent_space
        shape = space.channels, *space.sides(width, height, examples[0].sample.frames)
        generators = [torch.Generator().manual_seed(each.seed) for each in examples]
        first, fresh = (torch.stack([torch.randn(shape, generator=each) for each in generators]) for _ in range(2))
        judged = [self._draw_level(steps[-1], each) for each in generators]
        at = Level(
            on_device([each.time for each in judged]),
            *(
                on_device([getattr(each, name) for each in judged]).view(-1, *[1] * len(shape))
                for name in ("signal", "noise")
            ),
        )
        shared = {"frame": on_device([(height, width, 0, 0, height, width)] * len(examples))}
        if (embedded := self._guidance.get("distilled_cfg_scale")) is not None:
            shared["guidance"] = on_device([embedded] * len(examples))
        texts = encodings.text([(each.caption, None) for each in examples]) | shared
        predict = functools.partial(
            self._predict, trainee, texts, lambda: self._negative(encodings, len(examples)) | shared
        )
        noises = on_device(first if self.model.family.flow else first * steps[0].noise), on_device(fresh)
        losses = matching_losses(learner, predict, self._diffusion, steps, noises, at, self._anchor)
        return losses * on_device([each.weight for each in examples])

    def _draw_level(self, lowest: Level, generator: torch.Generator) -> Level:
        """Draw a level between the end of the student's step and pure noise."""
        return self._level_above(lowest, _MARGIN + (1 - 2 * _MARGIN) * torch.rand((), generator=generator).item())

    def _level_above(self, lowest: Level, share: float) -> Level:
        """Return the level that lies this share of the way from `lowest` to pure noise, in the scheduler's spacing."""
        if not (shift := self.settings.student.shift):
            return self._diffusion.level(float(lowest.time + share * (self.steps[0].time - lowest.time)))
        start = float(lowest.noise / (shift - (shift - 1) * lowest.noise))
        even = start + share * (1 - start)
        return self._diffusion.level(shift * even / (1 + (shift - 1) * even))

    def _negative(self, encodings: Encodings, rows: int) -> Condition:
        text = self.settings.teacher.negative
        condition = encodings.text([(text, None)] * rows)
        is_blank = self.model.family.pipelines.negative_text(self.model.source.index, text or None) is None
        return {name: torch.zeros_like(each) for name, each in condition.items()} if is_blank else condition

    def _predict(
        self,
        trainee: TrainableModel,
        texts: Condition,
        negative: Callable[[], Condition],
        learner: str | None,
        noisy: Tensor,
        level: Level,
    ) -> Tensor:
        time = level.time if isinstance(level.time, Tensor) else noisy.new_full((len(noisy),), level.time)
        with trainee.using(None if learner == UNGUIDED else learner):
            predict = functools.partial(self.model.family.denoiser.predict, trainee.denoiser, noisy, time)
            prediction, scale = predict(texts).float(), self._guidance["cfg_scale"]
            return predict(negative()).float().lerp(prediction, scale) if learner is None and scale > 1 else prediction


OBJECTIVE = Distillation
