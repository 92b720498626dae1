"""The defaults for distilling that depend on the model or on the teacher's LoRAs."""

import math
import re

from torch import nn

from diffloom.assembly.arguments import runs_both_branches
from diffloom.assembly.model import Model
from diffloom.spec import Sampling
from diffloom.training.objectives.distillation_settings import DistillationSettings
from diffloom.weights.adapters import adapter_file
from diffloom.weights.files import read_header
from diffloom.weights.networks import empty_network

# The published recipes' rate is for models of this width or more. An Adam step changes a layer's output in proportion
# to its width (Yang et al. 2022, arXiv 2203.03466), so a narrower model needs a higher one.
_USUAL_RATE = 1e-4
_USUAL_WIDTH = 2560
_HIGHEST_RATE = 2e-3
# A step should average over this many positions of the latents. One image of a published model has as many.
_POSITIONS = 512
_LARGEST_BATCH = 8
# The fewer steps the student has, the more it must learn. This many training steps suit a one-step student.
_STEPS_FOR_ONE = 3000
_LONGEST_WARMUP = 750


def _batch_size(settings: DistillationSettings, model: Model) -> int:
    side = max(settings.resolutions[-1], model.latent_space.native_side)
    positions = math.prod(model.latent_space.sides(side, side, max(settings.data.frames or [1])))
    return max(1, min(_LARGEST_BATCH, _POSITIONS // positions))


def _guidance(settings: DistillationSettings, model: Model, usual: Sampling) -> float | None:
    """Return the teacher's guidance scale. By default it is the pipeline's, halved for each student step below four.

    A sampler spreads guidance over many steps, but a student learns its full effect. One that must decide everything
    at once is driven to a few colours by that. DMD2 distils SD 1.5 to one step at 1.75, in place of 7.5.
    """
    if settings.teacher.guidance is not None or usual.guidance is None or not runs_both_branches(model, usual):
        return usual.guidance
    off = model.family.pipelines.guidance_is_off_at
    share = min(1, 2 ** (settings.student.steps - 4))
    return round(off + (usual.guidance - off) * share, 2)


def fill_in_defaults(settings: DistillationSettings, model: Model, sampling: Sampling) -> None:
    """Set the model-dependent defaults for distillation, such as the learning rate and batch size, in `settings`.

    Values from the user or a resumed run are kept. `sampling` has the teacher's generation settings.
    """
    settings.teacher.guidance = _guidance(settings, model, sampling)
    if not settings.was_given("steps"):
        settings.steps = max(settings.steps, _STEPS_FOR_ONE // settings.student.steps)
    if settings.student.warmup is None:
        settings.student.warmup = 0 if settings.lora.init else min(_LONGEST_WARMUP, settings.steps // 4)
    if not settings.was_given("batch_size"):
        settings.batch_size = _batch_size(settings, model)
    spec = model.family.denoiser
    network = empty_network(model.source, spec.name)
    if not settings.was_given("lr") and "adam" in settings.optimizer.name.lower():
        blocks = nn.ModuleList(map(network.get_submodule, spec.streamed_blocks(network)))
        width = max(min(layer.weight.shape) for layer in blocks.modules() if isinstance(layer, nn.Linear))
        rate = _USUAL_RATE * max(1, _USUAL_WIDTH // width)
        settings.lr = round(min(_HIGHEST_RATE, rate), 6)
    if not settings.was_given("lora.targets") and not settings.lora.init:
        settings.lora.targets = [f"{name}.*" for name in spec.quantized_modules(network)]
    if not settings.was_given("schedule.name"):
        settings.schedule.name = "linear"
    if not settings.was_given("data.trigger"):
        settings.data.trigger = _teachers_trigger(settings)
    if re.search(r"adamw?[-_]?(8bit|32bit)?$", settings.optimizer.name.lower()):
        settings.optimizer.args.setdefault("betas", [0.0, 0.99])  # No momentum, since each learner's goal moves.


def _teachers_trigger(settings: DistillationSettings) -> str | None:
    """Return the trigger words in the headers of the teacher's LoRAs, without which it would not show their style."""
    files = (adapter_file(adapter.path) for adapter in settings.merged_adapters)
    phrases = (read_header(file).metadata.get("modelspec.trigger_phrase", "") for file in files)
    return ", ".join(dict.fromkeys(filter(None, phrases))) or None
