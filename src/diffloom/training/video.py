"""What only a run on a video model has: the lengths of its clips, its first frames and its experts."""

from contextlib import suppress

from diffloom.assembly.arguments import with_defaults
from diffloom.assembly.model import Model
from diffloom.data.videos import usual_frames
from diffloom.errors import InputError
from diffloom.io.experts import EXPERTS
from diffloom.spec import Sampling
from diffloom.training.settings import Settings


def resolve_video(settings: Settings, model: Model) -> None:
    """Fill in the settings for video, and refuse those that do not suit the model."""
    space, data, lora, name = model.latent_space, settings.data, settings.lora, model.source.choice.name
    if lora.expert and len(model.denoisers) == 1:
        raise InputError(f"{name} has only one denoiser; leave out lora.expert")
    if not space.is_video:
        given = {"data.frames": data.frames, "data.fps": data.fps, "sample.frames": settings.sample.frames}
        for key in filter(given.get, given):
            raise InputError(f"{model.family.title} draws images, and {key} is for video; leave it out")
        return
    data.frames, data.fps = sorted(set(data.frames or usual_frames(space.native_frames))), data.fps or space.fps
    for frames in (each for each in data.frames if each != space.nearest_frames(each)):
        raise InputError(
            f"data.frames has {frames}, but this model's clips have one frame more than a multiple of "
            f"{space.temporal_factor}; use {space.nearest_frames(frames)}"
        )
    if needs_first_frames(model) and not _takes_first_frame_alone(model):
        raise InputError(f"{name} draws between two frames, which diffloom cannot train; use a first-frame model")
    if data.masks:
        raise InputError("diffloom cannot weight the loss of a clip by a mask; leave out data.masks")
    if settings.distills and (len(model.denoisers) > 1 or needs_first_frames(model)):
        raise InputError(f"{name} has two experts or needs a first frame, and diffloom cannot distil such a model")
    if len(model.denoisers) > 1:
        if not settings.trains_adapter or settings.parallel != "ddp":
            raise InputError(f"{name} has two experts, which take only adapters; use method=lora and parallel=ddp")
        lora.expert = lora.expert or "both"


def _takes_first_frame_alone(model: Model) -> bool:
    with suppress(InputError):
        return bool(with_defaults(model, Sampling(*model.image_size(None), task="animate", has_last_frame=False)))
    return False


def needs_first_frames(model: Model) -> bool:
    return model.tasks.keys() == {"animate"}


def longest_video(settings: Settings) -> int | None:
    return max(settings.data.frames) if settings.data.frames else None


def trained_denoisers(model: Model, settings: Settings) -> tuple[str, ...]:
    expert = settings.lora.expert
    return (model.denoisers[EXPERTS.index(expert)],) if expert in EXPERTS else model.denoisers


def held_denoisers(model: Model, settings: Settings) -> tuple[str, ...]:
    """Samples need the other expert too."""
    return model.denoisers if settings.sample.prompts else trained_denoisers(model, settings)
