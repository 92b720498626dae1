"""`caption`: the missing captions of a folder, written one batch at a time so that nothing is lost by stopping."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from diffloom.captioning.folder import CaptionFolder
from diffloom.data import videos as clips
from diffloom.data.files import File
from diffloom.data.images import BadImageError, decode_image
from diffloom.errors import InputError, require_choice
from diffloom.io.hub import local_path
from diffloom.io.logs import log, progress_bar
from diffloom.io.storage import key_of
from diffloom.options import DTYPES, Prompt
from diffloom.runtime.importing import import_name

# It follows instructions well, has the Apache licence, and fits an 8 GB card.
DEFAULT_MODEL = "Qwen/Qwen3-VL-2B-Instruct"
DEFAULT_PROMPT = (
    "Write a caption of one or two sentences. Say what is shown, where, and in what style. "
    "Begin with the subject itself."
)
_OF_CLIPS = "These are frames of one video clip, in their order. Describe the clip as a whole, with its motion. "
_FRAMES = 4
_FRAME_SIDE = 512
# Some models would take a photo whole, as thousands of tokens.
_IMAGE_SIDE = 1024


def caption(
    data: str,
    *,
    model: str = DEFAULT_MODEL,
    prompt: str = DEFAULT_PROMPT,
    trigger: str | None = None,
    overwrite: bool = False,
    batch_size: int = 4,
    max_tokens: int = 128,
    resolution: int | None = None,
    device: str = "auto",
    dtype: str = "auto",
) -> dict[str, Any]:
    require_choice("dtype", dtype, DTYPES)
    for name, value, most in (("batch-size", batch_size, 256), ("max-tokens", max_tokens, 2048)):
        if not 1 <= value <= most:
            raise InputError(f"--{name} is {value}; give a number from 1 to {most}")
    if resolution is not None and not 64 <= resolution <= 4096:
        raise InputError(f"--resolution is {resolution}; give a number from 64 to 4096")
    Prompt(prompt, trigger)  # They have a prompt's limits.
    local_path(model)
    folder = CaptionFolder(Path(data).expanduser(), key_of(model, prompt, trigger), overwrite)
    written = {}
    if folder.wanted:
        captioner = import_name("diffloom.captioning.captioner:Captioner")(model, device, dtype)
    with progress_bar("captioning", len(folder.wanted), shown=bool(folder.wanted), unit="file") as bar:
        for files in _batches(folder.wanted, batch_size):
            is_video = _is_video(files[0])
            side = resolution or (_FRAME_SIDE if is_video else None)
            batch = {}
            for file in files:
                try:
                    batch[file] = _images_of(file, side or _IMAGE_SIDE), (_OF_CLIPS + prompt if is_video else prompt)
                except InputError as error:
                    folder.problems.append(str(error))
            texts = captioner.describe([*batch.values()], max_tokens, side) if batch else []
            for file, text in zip(batch, texts, strict=True):
                if not text:
                    folder.problems.append(f"the model said nothing about {file.name}; try another --prompt")
                    continue
                whole = f"{' '.join(trigger.split())}, {text}" if trigger else text
                if path := folder.write(file, whole):
                    written[str(path)] = whole
            bar.update(len(files))
    folder.finish()
    for problem in folder.problems:
        log.warning("%s", problem)
    return {"captions": written, "kept": folder.kept, "problems": folder.problems}


def _is_video(file: File) -> bool:
    return file.name.lower().endswith(clips.SUFFIXES)


def _batches(files: Collection[File], size: int) -> Iterator[list[File]]:
    """Yield images and videos in separate batches, since a batch is padded to its longest member."""
    for is_video in (False, True):
        alike = [each for each in files if _is_video(each) == is_video]
        yield from (alike[start : start + size] for start in range(0, len(alike), size))


def _images_of(file: File, side: int) -> list[Image.Image]:
    try:
        images = clips.spaced_frames(file, _FRAMES) if _is_video(file) else [decode_image(file.read())]
    except BadImageError as error:
        raise InputError(f"{file.name} {error}") from None
    for image in images:
        image.thumbnail((side, side), Image.Resampling.LANCZOS)
    return images
