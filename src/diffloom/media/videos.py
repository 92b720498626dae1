"""Generated videos, and writing and reading them as MP4, animated WebP or a folder of frames."""

import io
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import ExifTags, Image, ImageSequence

if TYPE_CHECKING:
    import numpy as np

SUFFIXES = ".mp4", ".webp"
# FFmpeg's numbers for the colour tags.
_BT709 = 1
_SRGB = 13
_LIMITED_RANGE = 1
_AAC_BIT_RATE = 192_000
# The same frames must give the same file. x264's result depends on its number of threads, and the vector code of its
# macroblock tree on the CPU.
_H264_OPTIONS = {"crf": "16", "x264-params": "threads=4:sliced-threads=0:mbtree=0:cpu-independent=1"}


@dataclass(frozen=True, eq=False)
class Sound:
    """A video's sound, which starts with its first frame."""

    samples: "np.ndarray"
    """The waveform in fp32 from -1 to 1, as [channels, samples]."""
    rate: int
    """The samples per second."""


@dataclass(frozen=True)
class Video:
    """The frames of a generated video, the rate at which they play, and its sound if it has any."""

    frames: Sequence[Image.Image]
    fps: int
    sound: Sound | None = None

    @property
    def size(self) -> tuple[int, int]:
        return self.frames[0].size


def as_mp4(video: Video, key: str, record: str | None) -> bytes:
    """Encode a video as an H.264 and AAC MP4 that browsers play, with the record as the metadata tag `key`.

    The colour space is tagged, since players would otherwise guess it from the size, and often wrongly.
    """
    import av

    with tempfile.TemporaryDirectory() as folder:  # Moving the index to the front needs a file.
        path = Path(folder, "video.mp4")
        with av.open(
            str(path), "w", options={"movflags": "faststart+use_metadata_tags", "fflags": "bitexact"}
        ) as container:
            if record is not None:
                container.metadata[key] = record
            stream: Any = container.add_stream("libx264", video.fps, _H264_OPTIONS)
            stream.width, stream.height = video.size
            stream.pix_fmt = "yuv420p"
            stream.codec_context.colorspace = _BT709
            stream.codec_context.color_primaries = _BT709
            stream.codec_context.color_trc = _SRGB
            stream.codec_context.color_range = _LIMITED_RANGE
            if video.sound:
                layout = "mono" if len(video.sound.samples) == 1 else "stereo"
                audio: Any = container.add_stream("aac", video.sound.rate, layout=layout, bit_rate=_AAC_BIT_RATE)
                waveform = av.AudioFrame.from_ndarray(video.sound.samples.clip(-1, 1).copy("C"), "fltp", layout)
                waveform.sample_rate = video.sound.rate
                waveform.pts = 0
                container.mux([*audio.encode(waveform), *audio.encode()])
            flags = av.video.reformatter.Interpolation
            exact = flags.BILINEAR | flags.ACCURATE_RND | flags.BITEXACT
            for frame in map(av.VideoFrame.from_image, video.frames):
                converted = frame.reformat(
                    format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG", interpolation=exact, threads=1
                )
                container.mux(stream.encode(converted))
            container.mux(stream.encode())
        return path.read_bytes()


def as_webp(video: Video, record: str | None) -> bytes:
    """Encode a video as an animated WebP. Frames last whole milliseconds, so their durations vary to keep the rate."""
    exif = Image.Exif()
    if record is not None:
        exif[ExifTags.Base.ImageDescription] = record  # EXIF takes only ASCII.
    ends = [round(1000 * index / video.fps) for index in range(len(video.frames) + 1)]
    durations = [end - start for start, end in itertools.pairwise(ends)]
    first, *others = video.frames
    buffer = io.BytesIO()
    first.save(buffer, "WEBP", save_all=True, append_images=others, duration=durations, quality=90, exif=exif or b"")
    return buffer.getvalue()


def is_video_file(path: Path) -> bool:
    """Return whether a path may hold a video: an MP4, a WebP, or a folder of frames."""
    return path.suffix.lower() in SUFFIXES or (path / "0000.png").is_file()


def _open_mp4(path: Path) -> Any:
    import av

    return av.open(f"file:{path}", format="mp4", metadata_errors="replace")


def recorded_text(path: Path, key: str) -> str | None:
    """Return a metadata tag of an MP4. A damaged file raises OSError or ValueError."""
    with _open_mp4(path) as container:
        return container.metadata.get(key)


def frames_in(path: Path) -> Iterator[Image.Image]:
    """Yield the frames of a video, or the one frame of an image. A damaged file raises OSError or ValueError."""
    if path.suffix.lower() == ".mp4":
        with _open_mp4(path) as container:
            yield from (frame.to_image() for frame in container.decode(video=0))
        return
    for file in sorted(path.glob("[0-9]*.png")) if path.is_dir() else [path]:
        with Image.open(file) as image:
            yield from (frame.convert("RGB") for frame in ImageSequence.Iterator(image))


def overview(frames: Sequence[Image.Image]) -> Image.Image:
    """Return four evenly spaced frames of a video as one image, two by two."""
    width, height = frames[0].size
    sheet = Image.new("RGB", (2 * width, 2 * height))
    for index in range(4):
        sheet.paste(frames[round(index * (len(frames) - 1) / 3)], (index % 2 * width, index // 2 * height))
    return sheet
