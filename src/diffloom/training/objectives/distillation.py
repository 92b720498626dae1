"""Distilling a model to a few steps by Trajectory Distribution Matching (Luo et al. 2025, arXiv 2503.06674).

The student generates from noise. A critic learns to denoise the results. Where the guided teacher's estimate of
the clean latent differs from the critic's, the student's is moved by that difference, which is the gradient of the
reverse KL divergence between the two noisy distributions (Yin et al. 2024, arXiv 2311.18828). All three are the one
frozen model, with the student's adapter, the critic's, or none.

That divergence barely notices a kind of image that the student has stopped making. So an anchor, which is DMD's
regression loss, ties the student's first step to where the teacher goes from the same noise.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from diffloom.assembly.arguments import a1111_guidance, runs_both_branches, with_defaults
from diffloom.assembly.model import Model
from diffloom.assembly.schedulers import make_scheduler
from diffloom.errors import InputError
from diffloom.layers.adapters.lora import LowRank
from diffloom.spec import Condition, Sampling
from diffloom.training.adapters import RESULT
from diffloom.training.diffusion import CLEAN, Diffusion, Level, as_tensor
from diffloom.training.inputs.encodings import Encodings
from diffloom.training.inputs.examples import Example, Examples
from diffloom.training.inputs.prompts import read_prompt_examples
from diffloom.training.objective import Objective, Updates
from diffloom.training.objectives.distillation_defaults import fill_in_defaults
from diffloom.training.objectives.distillation_settings import DistillationSettings
from diffloom.training.streams import ONE_STREAM, Streams, predict_streams
from diffloom.training.trainable import TrainableModel
from diffloom.training.video import needs_first_frames
from diffloom.weights.adapter_target import Adapter
from diffloom.weights.few_step_settings import FewStepSettings
from diffloom.weights.files import WeightFiles

CRITIC = "critic"
# Near a clean latent or pure noise, the teacher's estimate says little.
_MARGIN = 0.02
# The critic's loss is that of a velocity, up to this weight. Weighting by the signal-to-noise ratio would leave it
# ignorant of the noisiest levels, where it must notice that the student has stopped generating some kind of image.
_MAX_WEIGHT = 5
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
    """The regression loss that ties the student's first step to the teacher's result from the same noise."""

    weight: float
    levels: Sequence[Level]
    """Where the teacher's steps start, between pure noise and the end of the student's first step."""
    is_alone: bool = False
    """Whether the first step learns from the anchor only, as it does at the start of a run."""

    def losses(
        self, predict: Predict, diffusion: Diffusion, noise: Tensor, result: Tensor, end: Level, streams: Streams
    ) -> Tensor:
        """Return each example's distance between the student's result and the teacher's from the same noise."""
        latents = noise
        with torch.no_grad():
            for level, following in itertools.pairwise([*self.levels, end]):
                latents = following.mix(*diffusion.parts_of(latents, predict(UNGUIDED, latents, level), level))
        return self.weight * _summed(_coarse_distance, streams, (result - latents) / end.signal)


def _coarse_distance(difference: Tensor) -> Tensor:
    sides = [math.ceil(side / _ANCHOR_SIDE) for side in difference.shape[-2:]]
    coarse = F.avg_pool2d(difference.flatten(1, -3), sides, ceil_mode=True)
    # A squared distance would ask for the mean of the likely results, which is a blend of their colours.
    return (_mean_by_example(coarse.square()) + 1e-3).sqrt()


def matching_losses(
    learner: str,
    predict: Predict,
    diffusion: Diffusion,
    steps: Sequence[Level],
    noises: Sequence[Tensor],
    at: Level,
    anchor: Anchor | None = None,
    streams: Streams = ONE_STREAM,
) -> Tensor:
    """Return each example's distribution-matching loss for the student, or its denoising loss for the critic.

    The loss is for the student's step between the last two noise levels in `steps`.

    The first of `noises` is the student's input. The second takes that step's result on to `at`, where it is judged.
    """
    latents, fresh = noises
    start, end = steps[-2:]
    for level, following in itertools.pairwise(steps[:-1]):
        with torch.no_grad():
            latents = following.mix(*diffusion.parts_of(latents, predict(RESULT, latents, level), level))
    with torch.set_grad_enabled(learner == RESULT and torch.is_grad_enabled()):
        clean, noise = diffusion.parts_of(latents, predict(RESULT, latents, start), start)
    fading = at.signal / end.signal
    noisy = fading * end.mix(clean, noise).detach() + (at.noise**2 - (fading * end.noise) ** 2) ** 0.5 * fresh
    if learner == CRITIC:
        estimate, _ = diffusion.parts_of(noisy, predict(CRITIC, noisy, at), at)
        weight = torch.as_tensor(at.noise**-2).clamp(max=_MAX_WEIGHT)
        return _summed(_mean_by_example, streams, (estimate - clean).square() * weight)
    anchoring = clean.new_zeros(len(clean))
    if anchor and len(steps) == 2:
        anchoring = anchor.losses(predict, diffusion, latents, end.mix(clean, noise), end, streams)
        if anchor.is_alone:
            return anchoring
    with torch.no_grad():
        real, fake = (diffusion.parts_of(noisy, predict(judge, noisy, at), at)[0] for judge in (None, CRITIC))
        goal = clean + real - fake
        distance = (clean - real).abs()
    return _summed(_relative_error, streams, clean - goal, distance) + anchoring


def _relative_error(error: Tensor, distance: Tensor) -> Tensor:
    return _mean_by_example(error.square()) / _mean_by_example(distance).clamp(min=1e-5)


def _summed(loss: Callable[..., Tensor], streams: Streams, *joined: Tensor) -> Tensor:
    """Return the sum of each example's loss in every stream, so that a sound counts as much as its far larger video."""
    return functools.reduce(torch.add, (part.flatten() for part in map(loss, *map(streams.split, joined))))


def _mean_by_example(values: Tensor) -> Tensor:
    return values.mean(tuple(range(1, values.ndim)), keepdim=True)


def _teachers_sampling(settings: DistillationSettings, model: Model) -> Sampling:
    """Return the generation settings of the teacher: the pipeline's defaults, with `teacher.guidance`."""
    return with_defaults(model, Sampling(*model.image_size(None), guidance=settings.teacher.guidance))


def _anchor_steps(settings: DistillationSettings) -> int:
    """Return how many steps the teacher takes in place of the student's first."""
    return max(2, math.ceil(_ANCHOR_STEPS / settings.student.steps)) if settings.teacher.anchor else 0


class Distillation(Objective[DistillationSettings]):
    """Trains a LoRA with which a model generates in a few steps, without guidance."""

    settings_class = DistillationSettings
    default_rank = 32
    replayable = False

    def __init__(self, model: Model, settings: DistillationSettings) -> None:
        super().__init__(model, settings)
        self._diffusion = Diffusion(model, settings)
        self._guidance = a1111_guidance(model, _teachers_sampling(settings, model))
        self.steps = [*self._students_levels(), CLEAN]
        count = _anchor_steps(settings)
        later = [self._level_above(self.steps[1], 1 - index / count) for index in range(1, count)]
        self._anchor_levels = [self.steps[0], *later]

    @classmethod
    def resolve(cls, settings: DistillationSettings, model: Model) -> None:
        if len(model.denoisers) > 1 or needs_first_frames(model):
            raise InputError(
                f"{model.source.choice.name} has two experts or needs a first frame, and diffloom cannot distil such "
                "a model; use a text-to-video model with one denoiser"
            )
        sampling = _teachers_sampling(settings, model)
        fill_in_defaults(settings, model, sampling)
        if settings.teacher.negative and not runs_both_branches(model, sampling):
            raise InputError(
                "a negative prompt needs classifier-free guidance, and this teacher runs no second guidance branch; "
                "leave out teacher.negative"
            )
        student = settings.student
        if flow := model.family.flow:
            shape = torch.Size(model.latent_space.shape(settings.resolutions[-1], settings.resolutions[-1]))
            student.shift = student.shift or round(flow.shift(model.source.config_of("scheduler"), shape), 2)
        elif student.shift:
            raise InputError(f"{model.family.title} is not a flow model, so it has no shift; leave out student.shift")

    @classmethod
    def learners(cls, settings: DistillationSettings) -> dict[str, float]:
        return {RESULT: 1.0, CRITIC: settings.critic.lr_ratio}

    @classmethod
    def generation_settings(cls, settings: DistillationSettings, model: Model) -> FewStepSettings:
        """Return the student's steps, and a scheduler that takes first-order steps from pure noise.

        An embedded guidance costs nothing, so a model that has one keeps the teacher's value.
        """
        scheduler = "euler-sgm-uniform"
        if flow := model.family.flow:
            scheduler = "euler" if flow.shifts_by_size else "ddim"
        pipelines = model.family.pipelines
        return FewStepSettings(
            steps=settings.student.steps,
            guidance=settings.teacher.guidance if "true_cfg" in pipelines.call_names else pipelines.guidance_is_off_at,
            scheduler=scheduler,
            shift=settings.student.shift,
        )

    @classmethod
    def passes(cls, settings: DistillationSettings) -> tuple[float, float]:
        critics = settings.critic.updates
        generating = (settings.student.steps + 1) / 2
        anchoring = _anchor_steps(settings) / settings.student.steps
        return critics * (generating + 1) + generating + 3 + anchoring, critics + 1

    def _students_levels(self) -> list[Level]:
        """Return the noise levels of the student's steps, as the scheduler will give them to the pipeline."""
        needed = self.generation_settings(self.settings, self.model)
        count = self.settings.student.steps
        flow = self.model.family.flow
        scheduler = make_scheduler(self.model, needed.scheduler, shift=needed.shift)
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
        return read_prompt_examples(self.model, data, self.settings, other_texts=[self.settings.teacher.negative])

    def updates(self, examples: Examples, step: int) -> Updates:
        """Return the critic's updates, and then the student's, each with seeds of its own.

        A seed's remainder says which of the student's steps is trained. A batch shares it, so that all ranks make
        the same calls.
        """
        batch = examples.of_step(step)
        count = self.settings.student.steps

        def reseeded(example: Example, turn: int) -> Example:
            return replace(example, seed=(example.seed // 2 // count + turn) * count + (step + turn) % count)

        learners = [CRITIC] * self.settings.critic.updates + [RESULT]
        return [(learner, [reseeded(example, turn) for example in batch]) for turn, learner in enumerate(learners)]

    def losses(
        self, learner: str, examples: Sequence[Example], trainable: TrainableModel, encodings: Encodings
    ) -> Tensor:
        on_device = functools.partial(as_tensor, device=trainable.device)
        steps = self.steps[: examples[0].seed % self.settings.student.steps + 2]
        width, height = examples[0].crop.size
        streams = Streams.of(self.model, (width, height), examples[0].sample.frames, self.settings.data.fps)
        shape = streams.shape
        generators = [torch.Generator().manual_seed(example.seed) for example in examples]
        first = torch.stack([torch.randn(shape, generator=generator) for generator in generators])
        fresh = torch.stack([torch.randn(shape, generator=generator) for generator in generators])
        judged = [self._sample_level(steps[-1], generator) for generator in generators]
        by_example = -1, *[1] * len(shape)
        at = Level(
            time=on_device([level.time for level in judged]),
            signal=on_device([level.signal for level in judged]).view(by_example),
            noise=on_device([level.noise for level in judged]).view(by_example),
        )
        shared = {"frame": on_device([(height, width, 0, 0, height, width)] * len(examples))}
        if fps := self.settings.data.fps:
            shared["fps"] = torch.tensor(fps)
        if (embedded := self._guidance.get("distilled_cfg_scale")) is not None:
            shared["guidance"] = on_device([embedded] * len(examples))
        texts = encodings.text([(example.caption, None) for example in examples]) | shared
        predict = functools.partial(
            self._predict, trainable, streams, texts, lambda: self._negative(encodings, len(examples)) | shared
        )
        noises = on_device(first if self.model.family.flow else first * steps[0].noise), on_device(fresh)
        is_warming_up = examples[0].step <= (self.settings.student.warmup or 0)
        weight = self.settings.teacher.anchor
        anchor = Anchor(weight, self._anchor_levels, is_alone=is_warming_up) if weight else None
        losses = matching_losses(learner, predict, self._diffusion, steps, noises, at, anchor, streams)
        return losses * on_device([example.weight for example in examples])

    def exported_adapter(self, trainable: TrainableModel, weights: WeightFiles) -> Adapter:
        """Return the student's LoRA, concatenated with the teacher's LoRAs that were merged into the frozen model."""
        adapter = super().exported_adapter(trainable, weights)
        for component, changes in trainable.merged.items():
            exported = adapter.setdefault(component, {})
            for weight, updates in changes.items():
                loras = [update for update in (*updates, exported.get(weight)) if isinstance(update, LowRank)]
                down = torch.cat([lora.down for lora in loras])
                exported[weight] = LowRank(down, torch.cat([lora.up for lora in loras], 1))
        return adapter

    def _sample_level(self, lowest: Level, generator: torch.Generator) -> Level:
        """Sample a level between the end of the student's step and pure noise."""
        return self._level_above(lowest, _MARGIN + (1 - 2 * _MARGIN) * torch.rand((), generator=generator).item())

    def _level_above(self, lowest: Level, share: float) -> Level:
        """Return the noise level at `share` of the way from `lowest` to pure noise, in the scheduler's spacing."""
        shift = self.settings.student.shift
        if not shift:
            return self._diffusion.level(float(lowest.time + share * (self.steps[0].time - lowest.time)))
        start = float(lowest.noise / (shift - (shift - 1) * lowest.noise))
        even = start + share * (1 - start)
        return self._diffusion.level(shift * even / (1 + (shift - 1) * even))

    def _negative(self, encodings: Encodings, count: int) -> Condition:
        """Return the condition of the teacher's negative branch, which some pipelines zero for an empty prompt."""
        text = self.settings.teacher.negative
        condition = encodings.text([(text, None)] * count)
        is_blank = self.model.family.pipelines.negative_text(self.model.source.index, text or None) is None
        return {name: torch.zeros_like(tensor) for name, tensor in condition.items()} if is_blank else condition

    def _predict(
        self,
        trainable: TrainableModel,
        streams: Streams,
        texts: Condition,
        negative: Callable[[], Condition],
        learner: str | None,
        noisy: Tensor,
        level: Level,
    ) -> Tensor:
        time = level.time if isinstance(level.time, Tensor) else noisy.new_full((len(noisy),), level.time)
        if learner == RESULT:
            following = self.steps[self.steps.index(level) + 1]
            texts = texts | {"next_time": torch.full_like(time, float(following.time))}

        def predict(condition: Condition) -> Tensor:
            spec = self.model.family.denoiser
            return streams.join(
                predict_streams(spec, trainable.denoiser, streams.split(noisy), time, condition)
            ).float()

        with trainable.using(None if learner == UNGUIDED else learner):
            prediction = predict(texts)
            scale = self._guidance["cfg_scale"]
            return predict(negative()).lerp(prediction, scale) if learner is None and scale > 1 else prediction


OBJECTIVE = Distillation
