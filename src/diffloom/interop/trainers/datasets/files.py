"""The dataset files of kohya's sd-scripts, musubi-tuner, ai-toolkit and OneTrainer, as folders with options."""

import json
import math
import re
import tomllib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from diffloom.data.files import MAX_FILE_BYTES
from diffloom.data.resampling import FILTERS
from diffloom.errors import InputError, require_choice
from diffloom.interop.trainers.datasets.buckets import Bucketing
from diffloom.interop.trainers.datasets.frames import EXTRACTIONS, Cutting
from diffloom.io.text import read_text
from diffloom.io.yaml_files import load_yaml

ALL = "all"
"""Among the options to ignore, this reads a file as diffloom did before it followed other trainers' options."""
Record = dict[str, Any]
"""The options of one folder, by its trainer's names."""

# Each table has the names of all four trainers, which do not clash.
_FIELDS: dict[str, tuple[type, str]] = {
    "folder": (str, "image_dir image_directory video_directory folder_path dataset_path path"),
    "listing": (str, "metadata_file image_jsonl_file video_jsonl_file"),
    "repeats": (int, "num_repeats balancing"),
    "is_reg": (bool, "is_reg"),
    "extension": (str, "caption_extension caption_ext"),
    "default_caption": (str, "class_tokens default_caption"),
    "prefix": (str, "caption_prefix"),
    "suffix": (str, "caption_suffix"),
    "has_wildcards": (bool, "enable_wildcard"),
    "caption_source": (str, "prompt_source"),
    "caption_file": (str, "prompt_path"),
    "has_subfolders": (bool, "include_subdirectories"),
    "references": (str, "control_directory control_path control_path_1"),
    "masks": (str, "conditioning_data_dir mask_path"),
    "has_alpha_masks": (bool, "alpha_mask"),
    "has_named_masks": (bool, "masked_training"),
    "dataset_number": (int, "dataset_number"),
    "bucket_step": (int, "bucket_reso_steps bucket_divisibility"),
    "smallest_bucket": (int, "min_bucket_reso"),
    "largest_bucket": (int, "max_bucket_reso"),
    "filter": (str, "resize_interpolation"),
    "extraction": (str, "frame_extraction"),
    "frame_stride": (int, "frame_stride"),
    "frame_sample": (int, "frame_sample"),
    "max_frames": (int, "max_frames"),
    "source_fps": (float, "source_fps"),
    "fps": (float, "fps"),
    "shrinks_video": (bool, "shrink_video_to_frames"),
}
_SETTINGS: dict[str, tuple[Any, str]] = {
    "resolution": (None, "resolution"),
    "batch_size": (None, "batch_size"),
    "data.frames": (None, "target_frames num_frames"),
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
"""Each setting with its usual value. It has one value for a whole run."""
# These concern caches, sound, or an option that is refused when it is on.
_WITHOUT_EFFECT = """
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
# Any other option is refused unless it is off. These are off at another value than nothing.
_OFF: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("network_multiplier", "network_weight", "loss_multiplier", "loss_weight", "scale"), (1,)),
    **dict.fromkeys(("caption_separator", "tag_delimiter"), (",",)),
    "type": ("image", "STANDARD"),
    "balancing_strategy": ("REPEATS",),
}
_USUAL_BUCKETS = {"kohya": (64, "area"), "musubi": (16, "area"), "ai-toolkit": (16, "pillow_bicubic")}
"""Each trainer's step between buckets, and its filter for scaling."""
_FILTER_SPELLINGS = {"lanczos4": "lanczos", "linear": "bilinear", "cubic": "bicubic"}
_ONLY_WITH_VARIED_TAGS = ("caption_separator", "keep_tokens_separator", "tag_delimiter")
_ONLY_WITH_MASKS = ("mask_min_value", "invert_mask")
_FIRST_READ = (
    *("image_dir", "image_directory", "metadata_file", "class_tokens", "num_repeats", "is_reg"),
    *("caption_extension", "caption_prefix", "caption_suffix"),
)
_OF_IMAGES = {"caption", "tags", "train_resolution", "image_size"}
"""What kohya's metadata files, such as meta_lat.json, say of an image."""
_FIELD_OF = {name: field for field, (_, names) in _FIELDS.items() for name in names.split()}
PATH_KEYS = [key for key, field in _FIELD_OF.items() if field in ("folder", "listing", "references", "masks")]
_SETTING_OF = {name: setting for setting, (_, names) in _SETTINGS.items() for name in names.split()}


@dataclass
class Subset:
    """One folder of a dataset file."""

    trainer: str | None
    """Whose conventions apply: `kohya`, `musubi`, `ai-toolkit`, `onetrainer`, or None for diffloom's own."""
    folder: str | None = None
    listing: str | None = None
    """A file that lists the images with their captions."""
    repeats: int = 1
    is_reg: bool = False
    extension: str | None = None
    default_caption: str = ""
    prefix: str = ""
    suffix: str = ""
    has_wildcards: bool = False
    caption_source: str = "sample"
    caption_file: str | None = None
    has_subfolders: bool = False
    references: str | None = None
    masks: str | None = None
    has_alpha_masks: bool = False
    has_named_masks: bool = False
    dataset_number: int = 0
    """Which of the datasets in kohya's file it belongs to."""
    sides: tuple[int, int] | None = None
    """Its resolution, if that is no square."""
    bucket_step: int | None = None
    smallest_bucket: int = 256
    largest_bucket: int = 1024
    filter: str | None = None
    has_videos: bool = False
    extraction: str = "head"
    frame_stride: int = 1
    frame_sample: int = 1
    max_frames: int = 129
    source_fps: float | None = None
    fps: float = 24
    shrinks_video: bool = True
    settings: dict[str, tuple[str, list[Any]]] = field(default_factory=dict)
    """By diffloom's name: the trainer's name, and the values that it asks for."""
    unsupported: list[str] = field(default_factory=list)
    without_effect: list[str] = field(default_factory=list)

    @property
    def is_json_lines(self) -> bool:
        return (self.listing or "").lower().endswith(".jsonl")

    def values_of(self, setting: str) -> list[Any]:
        return self.settings.get(setting, ("", []))[1]

    def bucketing(self, number: int) -> Bucketing | None:
        """Return its trainer's buckets, if it says enough about them. `number` is its place among the folders."""
        if self.trainer not in _USUAL_BUCKETS or not self.values_of("resolution"):
            return None
        step, usual_filter = _USUAL_BUCKETS[self.trainer]
        return Bucketing(
            self.trainer,
            self.dataset_number if self.trainer == "kohya" else number,
            next((each for each in self.values_of("batch_size") if isinstance(each, int) and each > 0), None),
            self.sides,
            self.bucket_step or step,
            self.smallest_bucket,
            self.largest_bucket,
            self.filter or usual_filter,
        )

    @property
    def cutting(self) -> Cutting | None:
        if not self.has_videos:
            return None
        lengths = tuple(self.values_of("data.frames"))
        if self.trainer == "ai-toolkit":
            return Cutting("shrink" if self.shrinks_video else "anywhere", lengths, fps=self.fps)
        return Cutting(self.extraction, lengths, self.frame_stride, self.frame_sample, self.source_fps)


def parse_file(path: Path) -> Any:
    text, kind = read_text(path, MAX_FILE_BYTES), path.suffix.lower()
    try:
        return tomllib.loads(text) if kind == ".toml" else json.loads(text) if kind == ".json" else load_yaml(text)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        hint = "; write a Windows path in single quotes" * (kind != ".json" and ":\\" in text)
        raise InputError(f"{path} is not valid {kind[1:].upper()} ({' '.join(str(error).split())}){hint}") from None


def lists_captions(content: object) -> bool:
    records = content.values() if isinstance(content, dict) else ()
    return bool(records) and all(isinstance(each, dict) and each.keys() & _OF_IMAGES for each in records)


def _concepts_in(content: object) -> list[dict[str, Any]] | None:
    concepts = content.get("concepts") if isinstance(content, dict) else content
    if not (isinstance(concepts, list) and concepts):
        return None
    return concepts if all(isinstance(each, dict) and {"path", "enabled"} <= each.keys() for each in concepts) else None


def is_dataset_file(name: str) -> bool:
    path = Path(name).expanduser() if name.startswith("~/") else Path(name)
    if path.suffix.lower() == ".json" and path.is_file():
        with suppress(InputError):  # Other JSON is a table of captions.
            content = parse_file(path)
            is_config = isinstance(content, dict) and ("datasets" in content or {"job", "config"} <= content.keys())
            return is_config or lists_captions(content) or _concepts_in(content) is not None
    return path.suffix.lower() in (".toml", ".yaml", ".yml") and path.is_file()


def read_subsets(name: str, ignored: Collection[str] = (), folders: Sequence[Record] = ()) -> list[Subset]:
    """Read a dataset file, or else `folders`, each of which names its trainer."""
    path = Path(name).expanduser()
    records = [(each.get("trainer"), _without(each, "trainer")) for each in folders] or read_records(path)
    if ALL in ignored:
        records = [(None, {key: each[key] for key in _FIRST_READ if key in each}) for _, each in records]
    return [
        subset_of(trainer, {key: value for key, value in record.items() if key not in ignored}, path)
        for trainer, record in records
    ]


def read_records(path: Path) -> list[tuple[str | None, Record]]:
    try:
        return _records(parse_file(path), path)
    except (KeyError, IndexError, TypeError, AttributeError):
        raise InputError(
            f"{path} is not a dataset file of kohya, musubi-tuner, ai-toolkit or OneTrainer; it lists no datasets"
        ) from None


def _records(content: Any, path: Path) -> list[tuple[str | None, dict[str, Any]]]:
    """Return each folder's trainer, and its options with those that it inherits."""
    if lists_captions(content):
        return [(None, {"image_dir": ".", "metadata_file": path.name})]
    if concepts := _concepts_in(content):
        config = content if isinstance(content, dict) else {}
        sides = [int(each) for each in re.findall(r"\d{1,6}", str(config.get("resolution", "")))]
        shared = {"masked_training": config.get("masked_training"), "resolution": sides or None}
        return [
            ("onetrainer", shared | _without(each, "image", "text") | each.get("image", {}) | each.get("text", {}))
            for each in concepts
            if each["enabled"] and each.get("type") != "VALIDATION" and not each.get("validation_concept")
        ]
    if "datasets" not in content:
        process = content["config"]["process"][0]
        return [
            (
                "ai-toolkit",
                each
                | {
                    "include_subdirectories": True,
                    "trigger_word": each.get("trigger_word") or process.get("trigger_word"),
                },
            )
            for each in process["datasets"]
        ]
    return [
        (
            "kohya" if "subsets" in dataset else "musubi",
            _without(content.get("general", {}) | dataset | subset, "subsets")
            | ({"dataset_number": number} if number and "subsets" in dataset else {}),
        )
        for number, dataset in enumerate(content["datasets"])
        for subset in dataset.get("subsets", [{}])
    ]


def _without(record: Mapping[str, object], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in record.items() if key not in keys}


def subset_of(trainer: str | None, record: Mapping[str, object], path: Path, *, is_whole: bool = False) -> Subset:
    """Read a folder's options. They are whole if those of the trainer's command line are among them."""
    subset = Subset(
        trainer, settings={key: ("", [usual]) for key, (usual, _) in _SETTINGS.items() if usual is not None}
    )
    for key, value in ((str(key), value) for key, value in record.items() if value is not None and value != ""):
        if key in _FIELD_OF:
            setattr(subset, _FIELD_OF[key], _checked(key, value, path))
        elif key in _SETTING_OF:
            subset.settings[_SETTING_OF[key]] = key, _setting_values(key, value, trainer, path)
        elif key in _WITHOUT_EFFECT.split() or _is_idle_here(key, record, is_whole=is_whole):
            subset.without_effect.append(key)
        elif (value not in _OFF[key]) if key in _OFF else value:
            subset.unsupported.append(key)
    settings, sides = subset.settings, record.get("resolution")
    if settings["data.shuffle_tags"][1] != [True] and settings["data.tag_dropout"][1] == [0]:
        del settings["data.keep_tags"]
    if trainer in ("kohya", "musubi") and sides and not record.get("enable_bucket"):  # They crop to the resolution.
        settings["data.buckets"] = "enable_bucket", [False]
    if trainer in ("kohya", "musubi") and isinstance(sides, list) and sides[0] != sides[-1]:
        subset.sides = sides[0], sides[-1]
    if subset.filter:
        subset.filter = _FILTER_SPELLINGS.get(subset.filter.lower(), subset.filter.lower())
        require_choice(f"resize_interpolation in {path}", subset.filter, FILTERS)
    _settle_videos(subset, record, path)
    if trainer == "ai-toolkit" and not subset.is_reg:
        settings.setdefault("data.trigger", ("", [None]))
    if subset.has_wildcards or trainer == "onetrainer":
        settings["data.captions"] = "enable_wildcard" if subset.has_wildcards else "prompt_source", ["lines"]
    if masking := [key for key in record if record[key] and _FIELD_OF.get(key, "").endswith("masks")]:
        settings["data.masks"] = masking[0], [True]
    return subset


def _is_idle_here(key: str, record: Mapping[str, object], *, is_whole: bool) -> bool:
    """Return whether a trainer reads an option only together with another, which is off."""
    if key in _ONLY_WITH_MASKS:
        return not (record.get("mask_path") or record.get("alpha_mask"))
    if key not in _ONLY_WITH_VARIED_TAGS or not is_whole:
        return False
    varying = [name for name, setting in _SETTING_OF.items() if setting in ("data.shuffle_tags", "data.tag_dropout")]
    return not any(map(record.get, (*varying, "secondary_separator")))


def _settle_videos(subset: Subset, record: Mapping[str, object], path: Path) -> None:
    """Tell whether a folder has videos, and which lengths they are cut to."""
    name, lengths = subset.settings.pop("data.frames", ("target_frames", [1]))
    if subset.trainer == "ai-toolkit":
        subset.has_videos = lengths != [1]
    elif record.get("video_directory") or record.get("video_jsonl_file"):
        subset.has_videos = True
        require_choice(f"frame_extraction in {path}", subset.extraction, EXTRACTIONS)
        lengths = list(range(1, subset.max_frames + 1)) if subset.extraction == "full" else lengths
        lengths = sorted({(each - 1) // 4 * 4 + 1 for each in lengths})
        # musubi-tuner always puts videos into buckets, so they have no say in what the images get.
        del subset.settings["data.buckets"], subset.settings["data.enlarge"]
    if subset.has_videos:
        subset.settings["data.frames"] = name, lengths


def _checked(key: str, value: object, path: Path) -> Any:
    kind = _FIELDS[_FIELD_OF[key]][0]
    value = int(value) if kind is int and isinstance(value, float) and value.is_integer() else value
    value = float(value) if kind is float and type(value) is int else value
    value = value[0] if key == "control_path" and isinstance(value, list) and len(value) == 1 else value
    if key == "control_path" and isinstance(value, list):
        raise InputError(f"control_path in {path} has {len(value)} folders, and diffloom trains an edit with one")
    if type(value) is not kind or (isinstance(value, int | float) and kind is not bool and not 1 <= value <= 10**4):
        wanted = {
            int: "a whole number from 1 to 10000",
            float: "a number from 1 to 10000",
            str: "one text",
            bool: "true or false",
        }[kind]
        raise InputError(f"{key} in {path} is {repr(value)[:100]}; give {wanted}")
    return value


def _setting_values(key: str, value: Any, trainer: str | None, path: Path) -> list[Any]:
    takes_several = _SETTING_OF[key] in ("resolution", "data.frames")
    values = value if takes_several and isinstance(value, list) else [value]
    if takes_several and not (values and all(type(each) is int and each > 0 for each in values)):
        raise InputError(f"{key} in {path} is {repr(value)[:100]}; give whole numbers above 0")
    if key == "resolution" and trainer in ("kohya", "musubi"):  # Elsewhere a list has several resolutions.
        return [round(math.sqrt(values[0] * values[-1]))]
    if isinstance(values[0], list | dict):
        raise InputError(f"{key} in {path} should have a single value")
    if _SETTING_OF[key] == "data.crop":
        return ["random" if value else "center"]
    return [not value] if key == "bucket_no_upscale" else values
