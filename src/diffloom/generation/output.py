"""The files of a `generate` job: their formats, and what they hold beside pixels. This imports no torch."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from diffloom.data.images import on_white
from diffloom.errors import InputError
from diffloom.generation.request import Request
from diffloom.io.libraries import require_library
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

Content = bytes | list[bytes]
"""A file, or the frames of a folder."""


def divide_output(output: str, request: Request) -> tuple[str, Request]:
    """Return the output's folder. An output such as `fox.jpg` also gives the request its files' name and format."""
    path = Path(output)
    file_format = FORMATS_BY_SUFFIX.get(path.suffix.lower())
    if file_format is None or path.is_dir() or output.endswith(("/", "\\")):
        return output, request
    if request.format not in (None, file_format):
        raise InputError(f"--format is {request.format}, but the output is {output}; leave out --format")
    prompts = [each if each.name else replace(each, name=path.stem, suffix=path.suffix) for each in request.prompts]
    return str(path.parent), replace(request, prompts=prompts, format=file_format)


class Output:
    """Encodes images or videos on any rank, and writes them on one."""

    def __init__(self, folder: str, request: Request, *, is_video: bool) -> None:
        self._folder, self._request, self._is_video = OutputFolder(Path(folder)), request, is_video
        self._suffixes = _VIDEO_SUFFIXES if is_video else IMAGE_SUFFIXES
        formats = set(map(self._format_of, request.prompts))
        self.is_limited = not is_video and formats != {"png"}
        """Whether an image may fail `check`."""
        for file_format in formats:
            if file_format not in self._suffixes:
                kind = "videos" if is_video else "images"
                raise InputError(
                    f"this model makes {kind}, which cannot be {file_format}; use {', '.join(self._suffixes)}"
                )
            if file_format == "mp4":
                require_library("av")

    def _format_of(self, prompt: Prompt) -> str:
        own = FORMATS_BY_SUFFIX.get((prompt.suffix or "").lower())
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
            raise InputError(
                f"a JPEG cannot keep the transparency of {prompt.inputs.image}; use png or webp, or add --opaque"
            )
        if not self._request.no_metadata:
            texts = {"prompt": prompt.text + _ROOM_FOR_SETTINGS, "negative": prompt.negative}
            exif_of(texts | {"model": "", "steps": 1, "seed": 0, "width": size[0], "height": size[1]}, file_format)

    def encode(self, drawn: Any, record: Mapping[str, Any] | None, prompt: Prompt) -> Content:
        record = None if self._request.no_metadata else record
        file_format = self._format_of(prompt)
        if not isinstance(drawn, Video):
            is_flattened = file_format == "jpeg" and drawn.mode == "RGBA"
            return encode_image(
                on_white(drawn.convert("RGB"), drawn.getchannel("A")) if is_flattened else drawn, record, file_format
            )
        if file_format == "png":
            return [encode_png(frame, record) for frame in drawn.frames]
        return encode_video(drawn, record, file_format)

    def write(self, content: Content, prompt: Prompt) -> Path:
        usual = self._suffixes[self._format_of(prompt)]
        is_own = usual and FORMATS_BY_SUFFIX.get((prompt.suffix or "").lower()) == self._format_of(prompt)
        return self._folder.add(content, prompt.suffix if is_own and prompt.suffix else usual, prompt.name)
