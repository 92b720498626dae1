"""A drawn clip, and its files, which record how it was made as a PNG does."""

import io
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image, ImageSequence

FORMATS = "mp4", "webp", "png"
SUFFIXES = ".mp4", ".webp"
_BT709, _SRGB, _LIMITED_RANGE = 1, 13, 1
_IMAGE_DESCRIPTION = 270
# The same frames must give the same file. x264's result depends on its number of threads, and the vector code of its
# macroblock tree on the CPU.
_H264_OPTIONS = {"crf": "16", "x264-params": "threads=4:sliced-threads=0:mbtree=0:cpu-independent=1"}


@dataclass(frozen=True)
class Video:
    frames: Sequence[Image.Image]
    fps: int

    @property
    def size(self) -> tuple[int, int]:
        return self.frames[0].size


def as_mp4(clip: Video, key: str, record: str | None) -> bytes:
    """Return H.264 that browsers play. Without its colour tags, they would guess by the size, and often wrongly."""
    import av

    with tempfile.TemporaryDirectory() as folder:  # Moving the index to the front needs a file.
        path = Path(folder, "clip.mp4")
        with av.open(
            str(path), "w", options={"movflags": "faststart+use_metadata_tags", "fflags": "bitexact"}
        ) as container:
            if record is not None:
                container.metadata[key] = record
            stream: Any = container.add_stream("libx264", clip.fps, _H264_OPTIONS)
            (stream.width, stream.height), stream.pix_fmt, codec = clip.size, "yuv420p", stream.codec_context
            codec.colorspace, codec.color_primaries = _BT709, _BT709
            codec.color_trc, codec.color_range = _SRGB, _LIMITED_RANGE
            flags = av.video.reformatter.Interpolation
            exact = flags.BILINEAR | flags.ACCURATE_RND | flags.BITEXACT
            for frame in map(av.VideoFrame.from_image, clip.frames):
                converted = frame.reformat(
                    format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG", interpolation=exact, threads=1
                )
                container.mux(stream.encode(converted))
            container.mux(stream.encode())
        return path.read_bytes()


def as_webp(clip: Video, record: str | None) -> bytes:
    """Return an animated WebP. A frame lasts whole milliseconds, so the durations differ to keep the rate."""
    exif = Image.Exif()
    if record is not None:
        exif[_IMAGE_DESCRIPTION] = record  # EXIF takes only ASCII.
    ends = [round(1000 * index / clip.fps) for index in range(len(clip.frames) + 1)]
    durations = [end - start for start, end in itertools.pairwise(ends)]
    first, *others = clip.frames
    buffer = io.BytesIO()
    first.save(buffer, "WEBP", save_all=True, append_images=others, duration=durations, quality=90, exif=exif or b"")
    return buffer.getvalue()


def is_video_file(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES or (path / "0000.png").is_file()


def _open_mp4(path: Path) -> Any:
    import av

    return av.open(f"file:{path}", format="mp4", metadata_errors="replace")


def recorded_text(path: Path, key: str) -> str | None:
    """Return the record of an MP4. This and `frames_in` raise OSError or ValueError for a damaged file."""
    with _open_mp4(path) as container:
        return container.metadata.get(key)


def frames_in(path: Path) -> Iterator[Image.Image]:
    """Yield the frames of a clip in any of the formats, or the one of an image."""
    if path.suffix.lower() == ".mp4":
        with _open_mp4(path) as container:
            yield from (frame.to_image() for frame in container.decode(video=0))
        return
    for file in sorted(path.glob("[0-9]*.png")) if path.is_dir() else [path]:
        with Image.open(file) as image:
            yield from (frame.convert("RGB") for frame in ImageSequence.Iterator(image))


def overview(frames: Sequence[Image.Image]) -> Image.Image:
    """Return four frames from the first to the last as one image, in reading order."""
    width, height = frames[0].size
    sheet = Image.new("RGB", (2 * width, 2 * height))
    for index in range(4):
        sheet.paste(frames[round(index * (len(frames) - 1) / 3)], (index % 2 * width, index // 2 * height))
    return sheet
