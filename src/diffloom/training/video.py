"""The parts of a run that only video models have: the videos' lengths, first frames, sound, and two experts."""

from diffloom.assembly.arguments import with_defaults
from diffloom.assembly.model import Model
from diffloom.data.videos import usual_frames
from diffloom.errors import InputError
from diffloom.loras.experts import EXPERTS
from diffloom.spec import AutoencoderSpec, Sampling
from diffloom.training.settings import Settings


def resolve_video(settings: Settings, model: Model) -> None:
    """Fill in the settings for video, and refuse those that do not suit the model."""
    space = model.latent_space
    data = settings.data
    name = model.source.choice.name
    if settings.lora.expert and len(model.denoisers) == 1:
        raise InputError(f"{name} has only one denoiser; leave out lora.expert")
    if not space.is_video:
        given = {"data.frames": data.frames, "data.fps": data.fps, "sample.frames": settings.sample.frames}
        if keys := [key for key, value in given.items() if value]:
            raise InputError(f"{model.family.title} generates images, and {keys[0]} is for video; leave it out")
        return
    data.frames = sorted(set(data.frames or usual_frames(space.native_frames)))
    data.fps = data.fps or space.fps
    for frames in data.frames:
        if frames != space.nearest_frames(frames):
            raise InputError(
                f"data.frames has {frames}, but this model's videos have one frame more than a multiple of "
                f"{space.temporal_factor}; use {space.nearest_frames(frames)}"
            )
    if needs_first_frames(model) and not _takes_first_frame_alone(model):
        raise InputError(
            f"{name} generates a video between two frames, which diffloom cannot train; "
            "use an image-to-video model that takes only the first frame"
        )
    if data.masks:
        raise InputError("diffloom cannot weight the loss of a video by a mask; leave out data.masks")
    if len(model.denoisers) > 1:
        if not settings.trains_adapter or settings.parallel != "ddp":
            raise InputError(
                f"{name} has two experts, which only an adapter can train; use method=lora and parallel=ddp"
            )
        settings.lora.expert = settings.lora.expert or "both"


def _takes_first_frame_alone(model: Model) -> bool:
    try:
        return bool(with_defaults(model, Sampling(*model.image_size(None), task="animate", has_last_frame=False)))
    except InputError:
        return False


def needs_first_frames(model: Model) -> bool:
    """Return whether a model is image-to-video only, so that each example needs its first frame."""
    return model.tasks.keys() == {"animate"}


def sound_autoencoder(model: Model) -> AutoencoderSpec | None:
    """Return the spec of the autoencoder for a video's sound, or None for a silent model."""
    return next((spec for spec in model.family.autoencoders.values() if spec.sample_rate), None)


def longest_video(settings: Settings) -> int | None:
    """Return the most frames that an example has, or None for an image model."""
    return max(settings.data.frames) if settings.data.frames else None


def trained_denoisers(model: Model, settings: Settings) -> tuple[str, ...]:
    """Return the names of the denoisers that are trained: all, or the expert that `lora.expert` chooses."""
    expert = settings.lora.expert
    return (model.denoisers[EXPERTS.index(expert)],) if expert in EXPERTS else model.denoisers


def held_denoisers(model: Model, settings: Settings) -> tuple[str, ...]:
    """Return the names of the denoisers that a run loads. Samples need the untrained expert too."""
    return model.denoisers if settings.sample.prompts else trained_denoisers(model, settings)
