"""The output files of a `generate` job: their names, formats and metadata. This imports no torch."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from diffloom.data.images import on_white
from diffloom.errors import InputError
from diffloom.generation.request import GenerationRequest
from diffloom.io.libraries import require_library
from diffloom.io.logs import log
from diffloom.media.encoding import (
    FORMATS_BY_SUFFIX,
    IMAGE_SUFFIXES,
    LONGEST_SIDES,
    encode_image,
    encode_png,
    encode_video,
    exif_of,
)
from diffloom.media.output_folder import OutputFolder
from diffloom.media.videos import Video
from diffloom.options import Prompt

_VIDEO_SUFFIXES = {"mp4": ".mp4", "webp": ".webp", "png": ""}
_ROOM_FOR_SETTINGS = " " * 4000
"""Stands in for the rest of a record, when checking that a prompt fits in a JPEG's EXIF."""

Content = bytes | list[bytes]
"""A file, or the frames of a folder."""


def divide_output(output: str, request: GenerationRequest) -> tuple[str, GenerationRequest]:
    """Split the output path into a folder and a file name. Return the folder, and the request with that name set.

    An output such as `fox.jpg` sets the name and the format. A folder leaves the request as it is.
    """
    path = Path(output)
    file_format = FORMATS_BY_SUFFIX.get(path.suffix.lower())
    if file_format is None or path.is_dir() or output.endswith(("/", "\\")):
        return output, request
    if request.format not in (None, file_format):
        raise InputError.about(
            "$format is {format}, but the output is {output}; leave out $format", format=request.format, output=output
        )
    prompts = [
        prompt if prompt.name else replace(prompt, name=path.stem, suffix=path.suffix) for prompt in request.prompts
    ]
    return str(path.parent), replace(request, prompts=prompts, format=file_format)


class Output:
    """The output folder of a job. Any rank may encode images or videos for it, and one rank writes them."""

    def __init__(self, folder: str, request: GenerationRequest, *, is_video: bool) -> None:
        self._folder = OutputFolder(Path(folder))
        self._request = request
        self._is_video = is_video
        self._has_warned_of_sound = False
        self._suffixes = _VIDEO_SUFFIXES if is_video else IMAGE_SUFFIXES
        formats = set(map(self._format_of, request.prompts))
        self.is_limited = not is_video and formats != {"png"}
        """Whether any image is a JPEG or WebP, whose limits `check` enforces."""
        if wrong := formats - self._suffixes.keys():
            kind = "videos" if is_video else "images"
            raise InputError(f"this model makes {kind}, which cannot be {min(wrong)}; use {', '.join(self._suffixes)}")
        if "mp4" in formats:
            require_library("av")

    def _format_of(self, prompt: Prompt) -> str:
        own = _own_format(prompt)
        if self._is_video:  # In a table that serves for images too, `.png` does not ask for a folder of frames.
            return own if own and own != "png" else self._request.format or "mp4"
        return own or self._request.format or "png"

    def check(self, prompt: Prompt, size: tuple[int, int], *, is_transparent: bool) -> None:
        """Refuse an image that its format cannot hold, before it is generated."""
        file_format = self._format_of(prompt)
        if max(size) > LONGEST_SIDES.get(file_format, max(size)):
            raise InputError(f"a {file_format} has sides of at most {LONGEST_SIDES[file_format]} pixels; use png")
        if file_format != "jpeg":
            return
        if is_transparent:
            raise InputError.about(
                "a JPEG cannot keep the transparency of {image}; use png or webp, or add $opaque",
                image=prompt.inputs.image,
            )
        if not self._request.no_metadata:
            texts = {"prompt": prompt.text + _ROOM_FOR_SETTINGS, "negative": prompt.negative}
            exif_of(texts | {"model": "", "steps": 1, "seed": 0, "width": size[0], "height": size[1]}, file_format)

    def encode(self, result: Any, record: Mapping[str, Any] | None, prompt: Prompt) -> Content:
        """Encode an image or a `Video` in its prompt's format, with its record unless the user wants none."""
        record = None if self._request.no_metadata else record
        file_format = self._format_of(prompt)
        if isinstance(result, Video):
            if result.sound and file_format != "mp4" and not self._has_warned_of_sound:
                self._has_warned_of_sound = True
                log.warning("%s cannot hold the video's sound, which is left out; mp4 keeps it", file_format)
            if file_format == "png":
                return [encode_png(frame, record) for frame in result.frames]
            return encode_video(result, record, file_format)
        if file_format == "jpeg" and result.mode == "RGBA":
            result = on_white(result.convert("RGB"), result.getchannel("A"))
        return encode_image(result, record, file_format)

    def write(self, content: Content, prompt: Prompt) -> Path:
        """Write an encoded image or video under its prompt's output file name, or else under the next number."""
        file_format = self._format_of(prompt)
        suffix = self._suffixes[file_format]
        if suffix and prompt.suffix and _own_format(prompt) == file_format:  # It keeps a spelling such as .jpeg.
            suffix = prompt.suffix
        return self._folder.add(content, suffix, prompt.name)


def _own_format(prompt: Prompt) -> str | None:
    return FORMATS_BY_SUFFIX.get((prompt.suffix or "").lower())
