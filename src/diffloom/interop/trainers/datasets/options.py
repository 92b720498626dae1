"""The options of one dataset folder in kohya's scripts, musubi-tuner, ai-toolkit or OneTrainer.

Each table has the names of all four trainers, since they do not clash.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import StrictBool, StrictStr

from diffloom.data.resampling import FILTERS
from diffloom.errors import InputError, require_choice
from diffloom.interop.trainers.datasets.buckets import Bucketing
from diffloom.interop.trainers.datasets.frames import EXTRACTIONS, FrameExtraction
from diffloom.interop.trainers.options import Count, Rate, Sizes, validated

Record = dict[str, Any]
"""The options of one dataset folder, under its trainer's names."""

_RUN_SETTINGS: dict[str, tuple[Any, str]] = {
    "resolution": (None, "resolution"),
    "batch_size": (None, "batch_size"),
    "data.frames": (None, "target_frames num_frames"),
    "data.fps": (None, "target_fps"),
    "data.trigger": (None, "trigger_word"),
    "data.buckets": (True, "enable_bucket buckets"),
    "data.enlarge": (True, "bucket_no_upscale"),
    "data.flip": (False, "flip_aug flip_x enable_random_flip"),
    "data.crop": ("center", "random_crop enable_crop_jitter"),
    "data.shuffle_tags": (False, "shuffle_caption shuffle_tokens enable_tag_shuffling"),
    "data.tag_dropout": (0, "caption_tag_dropout_rate token_dropout_rate"),
    "data.keep_tags": (0, "keep_tokens keep_tags_count"),
    "data.caption_dropout": (0, "caption_dropout_rate"),
}
"""The dataset options that diffloom sets for a whole run. By setting: the trainers' default, and their names for it."""
_SETTING_OF = {name: setting for setting, (_, names) in _RUN_SETTINGS.items() for name in names.split()}
# These options concern caches or sound, or only tune an option that is refused when it is on.
_NO_EFFECT = """
    cache_info cache_directory debug_dataset validation_seed token_warmup_min bucket_tolerance fp_latent_window_size
    cache_latents cache_latents_to_disk cache_tensors_to_disk cache_clip_vision_to_disk cache_text_embeddings
    load_image_when_caching_latents cache_latents_num_workers num_workers prefetch_factor fast_image_size debug
    do_i2v do_audio audio_normalize audio_preserve_pitch trim_auto_frame_count_tail
    random_triggers_max num_controls_from_same_folder replay_transforms guidance_type full_size_control_images
    control_transparent_color diff_output_preservation_class
    __version name seed enabled concept_stats image_variations text_variations resolution_override
    random_rotate_max_angle random_brightness_max_strength random_contrast_max_strength random_hue_max_strength
    random_saturation_max_strength tag_dropout_mode tag_dropout_probability tag_dropout_special_tags_mode
    tag_dropout_special_tags tag_dropout_special_tags_regex caps_randomize_mode caps_randomize_probability
"""
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("network_multiplier", "network_weight", "loss_multiplier", "loss_weight", "scale"), (1,)),
    **dict.fromkeys(("caption_separator", "tag_delimiter"), (",",)),
    "type": ("image", "STANDARD"),
    "balancing_strategy": ("REPEATS",),
}
"""The values at which these unsupported options change nothing. Any other unknown option must be 0, false or empty."""
_BUCKET_DEFAULTS = {"kohya": (64, "area"), "musubi": (16, "area"), "ai-toolkit": (16, "pillow_bicubic")}
"""Each trainer's default step between bucket sizes, and its default resize filter."""
_FILTER_ALIASES = {"lanczos4": "lanczos", "linear": "bilinear", "cubic": "bicubic"}
_TAG_SEPARATORS = ("caption_separator", "keep_tokens_separator", "tag_delimiter")


class Requested(NamedTuple):
    """The values that a folder in a dataset file gives for one diffloom setting, and the option that gave them."""

    option: str
    """The trainer's name for the option, or "" if the file leaves it at its default."""
    values: list[Any]


def _option(kind: Any, default: object, names: str, similar_setting: str | None = None) -> Any:
    """Declare a dataclass field of `Subset`, with the other trainers' option `names` from which it is read.

    `similar_setting` does the same job for a plain folder, and is suggested to users who type one of the names.
    """
    return field(default=default, metadata={"kind": kind, "names": names.split(), "similar": similar_setting})


@dataclass
class Subset:
    """One folder of another trainer's dataset file, with its validated options."""

    trainer: str | None
    """The trainer whose conventions apply: `kohya`, `musubi`, `ai-toolkit`, `onetrainer`, or None for diffloom's."""
    folder: str | None = _option(
        StrictStr, None, "image_dir image_directory video_directory folder_path dataset_path path", "dataset"
    )
    listing: str | None = _option(StrictStr, None, "metadata_file image_jsonl_file video_jsonl_file")
    """The path of a file that lists the images with their captions."""
    repeats: int = _option(Count, 1, "num_repeats balancing", "data.repeats")
    is_reg: bool = _option(StrictBool, False, "is_reg", "prior.data")
    caption_extension: str | None = _option(StrictStr, None, "caption_extension caption_ext")
    default_caption: str = _option(StrictStr, "", "class_tokens default_caption", "data.prompt")
    caption_prefix: str = _option(StrictStr, "", "caption_prefix", "data.trigger")
    caption_suffix: str = _option(StrictStr, "", "caption_suffix")
    has_wildcards: bool = _option(StrictBool, False, "enable_wildcard", "data.captions")
    caption_source: str = _option(StrictStr, "sample", "prompt_source")
    caption_file: str | None = _option(StrictStr, None, "prompt_path")
    has_subfolders: bool = _option(StrictBool, False, "include_subdirectories")
    references: str | None = _option(
        StrictStr, None, "control_directory control_path control_path_1", "data.references"
    )
    masks: str | None = _option(StrictStr, None, "conditioning_data_dir mask_path", "data.masks")
    has_alpha_masks: bool = _option(StrictBool, False, "alpha_mask")
    has_named_masks: bool = _option(StrictBool, False, "masked_training")
    dataset_number: int = _option(Count, 0, "dataset_number")
    """The index of the `[[datasets]]` table in kohya's file to which the folder belongs."""
    bucket_step: int | None = _option(Count, None, "bucket_reso_steps bucket_divisibility")
    min_bucket_side: int = _option(Count, 256, "min_bucket_reso")
    max_bucket_side: int = _option(Count, 1024, "max_bucket_reso")
    filter: str | None = _option(StrictStr, None, "resize_interpolation")
    extraction: str = _option(StrictStr, "head", "frame_extraction")
    frame_stride: int = _option(Count, 1, "frame_stride")
    frame_sample: int = _option(Count, 1, "frame_sample")
    max_frames: int = _option(Count, 129, "max_frames")
    frame_multiple: int = _option(Count, 4, "frame_multiple")
    """The number of frames that the model encodes together, after the first."""
    has_only_listed_media: bool = _option(StrictBool, False, "only_listed_media")
    """Whether videos are left out of a folder of images, also for a video model."""
    source_fps: float | None = _option(Rate, None, "source_fps")
    fps: float = _option(Rate, 24, "fps")
    shrinks_video: bool = _option(StrictBool, True, "shrink_video_to_frames")
    sides: tuple[int, int] | None = None
    """The width and height of the folder's resolution, if that is not square."""
    has_videos: bool = False
    settings: dict[str, Requested] = field(default_factory=dict)
    """What the folder asks of the run, by the keys of diffloom's settings."""
    unsupported: list[str] = field(default_factory=list)
    without_effect: list[str] = field(default_factory=list)

    @property
    def is_json_lines(self) -> bool:
        """Whether a JSON Lines file lists the images, as musubi-tuner allows."""
        return (self.listing or "").lower().endswith(".jsonl")

    def values_of(self, setting: str) -> list[Any]:
        """Return the values that this folder's options give for a diffloom setting, or an empty list."""
        return self.settings[setting].values if setting in self.settings else []

    def bucketing(self, index: int) -> Bucketing | None:
        """Return the trainer's bucket rules for the folder at this `index`, or None if it names no resolution."""
        if self.trainer not in _BUCKET_DEFAULTS or not self.values_of("resolution"):
            return None
        default_step, default_filter = _BUCKET_DEFAULTS[self.trainer]
        batch_sizes = [size for size in self.values_of("batch_size") if isinstance(size, int) and size > 0]
        return Bucketing(
            trainer=self.trainer,
            dataset=self.dataset_number if self.trainer == "kohya" else index,
            batch_size=batch_sizes[0] if batch_sizes else None,
            sides=self.sides,
            step=self.bucket_step or default_step,
            min_side=self.min_bucket_side,
            max_side=self.max_bucket_side,
            filter=self.filter or default_filter,
        )

    def frame_extraction(self) -> FrameExtraction | None:
        """Return the trainer's rules for taking frames from the folder's videos, or None if it has no videos."""
        if not self.has_videos:
            return None
        lengths = tuple(self.values_of("data.frames"))
        if self.trainer == "ai-toolkit":
            return FrameExtraction("shrink" if self.shrinks_video else "anywhere", lengths, fps=self.fps)
        return FrameExtraction(
            self.extraction,
            lengths,
            self.frame_stride,
            self.frame_sample,
            self.source_fps,
            detects_fps="data.fps" in self.settings,
        )


_FIELD_OF = {name: declared for declared in fields(Subset) for name in declared.metadata.get("names", ())}
PATH_OPTIONS = [name for name in _FIELD_OF if _FIELD_OF[name].name in ("folder", "listing", "references", "masks")]
SIMILAR_SETTINGS: dict[str, str] = _SETTING_OF | {
    name: declared.metadata["similar"] for name, declared in _FIELD_OF.items() if declared.metadata["similar"]
}
"""For each dataset option that has one, the diffloom setting that does the same job."""


def parse_subset(
    trainer: str | None, record: Mapping[str, Any], path: Path, *, has_all_options: bool = False
) -> Subset:
    """Validate the options of one dataset folder, and sort out those that are unsupported or have no effect.

    `has_all_options` says that the record includes the dataset options of the trainer's command line.
    """
    settings = {key: Requested("", [default]) for key, (default, _) in _RUN_SETTINGS.items() if default is not None}
    subset = Subset(trainer, settings=settings)
    given = {str(key): value for key, value in record.items() if value not in (None, "")}
    if isinstance(folders := given.get("control_path"), list):
        if len(folders) != 1:
            raise InputError(
                f"control_path in {path} has {len(folders)} folders, but diffloom takes one source image; keep one"
            )
        given["control_path"] = folders[0]
    for key, value in given.items():
        if key in _FIELD_OF:
            setattr(subset, _FIELD_OF[key].name, validated(value, _FIELD_OF[key].metadata["kind"], key, path))
        elif key in _SETTING_OF:
            settings[_SETTING_OF[key]] = Requested(key, _setting_values(key, value, trainer, path))
        elif key in _NO_EFFECT.split() or _is_unread(key, given, has_all_options=has_all_options):
            subset.without_effect.append(key)
        elif (value not in _NEUTRAL_VALUES[key]) if key in _NEUTRAL_VALUES else value:
            subset.unsupported.append(key)
    if subset.values_of("data.shuffle_tags") != [True] and subset.values_of("data.tag_dropout") == [0]:
        del settings["data.keep_tags"]
    if trainer in ("kohya", "musubi") and (sides := given.get("resolution")):
        if not given.get("enable_bucket"):  # These trainers then crop every image to the resolution.
            settings["data.buckets"] = Requested("enable_bucket", [False])
        if isinstance(sides, list) and sides[0] != sides[-1]:
            subset.sides = (sides[0], sides[-1])
    if subset.filter:
        subset.filter = _FILTER_ALIASES.get(subset.filter.lower(), subset.filter.lower())
        require_choice(f"resize_interpolation in {path}", subset.filter, FILTERS)
    _resolve_video_options(subset, given, path)
    if trainer == "ai-toolkit" and not subset.is_reg:
        settings.setdefault("data.trigger", Requested("", [None]))
    if subset.has_wildcards or trainer == "onetrainer":
        settings["data.captions"] = Requested("enable_wildcard" if subset.has_wildcards else "prompt_source", ["lines"])
    if mask_options := [key for key in given if given[key] and key in _FIELD_OF and "masks" in _FIELD_OF[key].name]:
        settings["data.masks"] = Requested(mask_options[0], [True])
    return subset


def _is_unread(key: str, record: Mapping[str, object], *, has_all_options: bool) -> bool:
    """Return whether the other trainer would ignore a dataset option, because an option that it depends on is off."""
    if key in ("mask_min_value", "invert_mask"):
        return not (record.get("mask_path") or record.get("alpha_mask"))
    varying = [name for name, setting in _SETTING_OF.items() if setting in ("data.shuffle_tags", "data.tag_dropout")]
    return key in _TAG_SEPARATORS and has_all_options and not any(map(record.get, (*varying, "secondary_separator")))


def _resolve_video_options(subset: Subset, record: Mapping[str, object], path: Path) -> None:
    """Decide whether a folder has videos, and if so to which numbers of frames they are cut."""
    option, lengths = subset.settings.pop("data.frames", Requested("target_frames", [1]))
    if subset.trainer == "ai-toolkit":
        subset.has_videos = lengths != [1]
    elif record.get("video_directory") or record.get("video_jsonl_file"):
        subset.has_videos = True
        require_choice(f"frame_extraction in {path}", subset.extraction, EXTRACTIONS)
        wanted = range(1, subset.max_frames + 1) if subset.extraction == "full" else lengths
        lengths = sorted({(length - 1) // subset.frame_multiple * subset.frame_multiple + 1 for length in wanted})
        # musubi-tuner always puts videos into buckets, so their folder has no say in what the images get.
        del subset.settings["data.buckets"], subset.settings["data.enlarge"]
    if subset.has_videos:
        subset.settings["data.frames"] = Requested(option, lengths)


def _setting_values(key: str, value: Any, trainer: str | None, path: Path) -> list[Any]:
    """Convert the value of another trainer's dataset option into a list of values for the matching diffloom setting."""
    if _SETTING_OF[key] in ("resolution", "data.frames"):
        sizes = validated(value if isinstance(value, list) else [value], Sizes, key, path)
        # In these two trainers a list is a width and a height. In the others it is several resolutions.
        is_one_size = key == "resolution" and trainer in ("kohya", "musubi")
        return [round(math.sqrt(sizes[0] * sizes[-1]))] if is_one_size else sizes
    if isinstance(value, list | dict):
        raise InputError(f"{key} in {path} should have a single value, not a list or a mapping")
    if _SETTING_OF[key] == "data.crop":
        return ["random" if value else "center"]
    return [not value] if key == "bucket_no_upscale" else [value]
