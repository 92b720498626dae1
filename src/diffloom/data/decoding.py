"""Decoding a video or an animated image into timed frames. A long one costs no more memory than a short one."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps, ImageSequence

from diffloom.data import display
from diffloom.data.files import File
from diffloom.data.images import MAX_PIXELS, on_white, to_srgb
from diffloom.errors import InputError

ANIMATIONS = (".webp", ".png", ".apng", ".avif")
"""The animated formats that Pillow decodes. FFmpeg takes GIF."""
# FFmpeg goes by a file's content, and would otherwise follow a playlist to other files or addresses.
_CONTAINERS = {"format_whitelist": "mov,mp4,m4a,3gp,3g2,mj2,matroska,webm,avi,gif,flv,asf,mpeg,mpegts,ogg,mxf,dv"}
# These store only the order of decoding, and FFmpeg's guesses at the times of B-frames are out of order.
_WITHOUT_DISPLAY_TIMES = ("avi", "asf")
# In these, the clock may start anew where two recordings were joined.
_WITH_JUMPS, _LONGEST_GAP = ("mpeg", "mpegts", "ogg"), 10
# FFmpeg's own decoders for WebM leave out its transparency.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
# Decoding starts this many seconds early, since frames may depend on those before their keyframe.
_LEAD_IN = 1
# Browsers show an animation's frame for 100 ms if it asks for 10 ms or less.
_SHORTEST_DELAY, _USUAL_DELAY = 10, 100
_USUAL_RATE = 25


@dataclass(frozen=True)
class Frame:
    start: float
    """In seconds from the first frame."""
    end: float
    """When it ends, unless another frame follows."""
    size: tuple[int, int]
    image: Callable[[], Image.Image]
    """Converts the frame, which is wasted on those that are skipped."""


@dataclass(frozen=True)
class _Index:
    origin: float
    """The time of the first frame."""
    geometry: display.Geometry
    keyframes: list[tuple[float, int]]
    """The time of each, and the number of its packet."""


def frames_of(file: File, after: float = 0) -> Iterator[Frame]:
    """Yield the frames as a player shows them, from one that starts no later than `after` seconds."""
    if file.size is not None:
        raise InputError(f"{file.name} is inside a tar, where a video cannot be read; unpack that")
    return _animation_frames(file) if file.name.lower().endswith(ANIMATIONS) else _video_frames(file, after)


def stored_frames_of(file: File) -> Iterator[Frame]:
    """Yield the frames as they are stored, only turned upright. That is `data.display=false`."""
    with _opened(file) as stream:
        origin, end = None, 0.0
        for frame in stream.container.decode(stream):
            start = end if frame.time is None else frame.time
            origin = start if origin is None else origin
            end = start + _duration(frame, stream)
            size = (frame.height, frame.width) if frame.rotation % 180 else (frame.width, frame.height)
            yield Frame(start - origin, end - origin, size, functools.partial(_upright, frame))


def _upright(frame: Any) -> Image.Image:
    return frame.to_image().rotate(frame.rotation, expand=True)


@contextmanager
def _opened(file: File) -> Iterator[Any]:
    """Open a file's main video stream, which is never its cover image."""
    import av

    try:
        with av.open(f"file:{file.path}", options=_CONTAINERS, metadata_errors="ignore") as container:
            stream: Any = container.streams.best("video")
            if stream is None or stream.disposition & av.stream.Disposition.attached_pic:
                raise InputError(f"{file.name} has no image, only sound or text")
            if stream.codec_context is None:
                raise InputError(f"{file.name} has a codec that FFmpeg cannot decode; convert it to H.264")
            yield stream
    except av.FFmpegError as error:
        raise InputError(f"{file.name} is damaged, or is no video ({error.strerror})") from None


def _duration(frame: Any, stream: Any) -> float:
    if frame.duration:
        return float(frame.duration * stream.time_base)
    return 1 / float(stream.average_rate or stream.guessed_rate or _USUAL_RATE)


def _packets(stream: Any) -> Iterator[Any]:
    """Yield the stream's packets, on a clock that runs on without jumps."""
    may_jump = stream.container.format.name in _WITH_JUMPS
    offset, expected = 0, None
    for packet in stream.container.demux(stream):
        if may_jump and packet.dts is not None:
            if expected is not None:
                gap = packet.dts + offset - expected
                if not -2 * (packet.duration or 0) <= gap <= _LONGEST_GAP / stream.time_base:
                    offset -= gap
            packet.dts += offset
            packet.pts = None if packet.pts is None else packet.pts + offset
            expected = packet.dts + (packet.duration or 0)
        yield packet


def _decoded(stream: Any, first_packet: int = 0) -> Iterator[tuple[tuple[float, float], Any]]:
    """Yield each frame after its start and end."""
    import av

    decoder = stream.codec_context
    tags = {key.lower(): value for key, value in stream.metadata.items()}
    if tags.get("alpha_mode") == "1" and decoder.name in _ALPHA_DECODERS:
        decoder = av.CodecContext.create(_ALPHA_DECODERS[decoder.name], "r")
    has_display_times = stream.container.format.name not in _WITHOUT_DISPLAY_TIMES
    end = 0.0
    for packet in itertools.islice(_packets(stream), first_packet, None):
        for frame in decoder.decode(packet):
            stamp = frame.pts if has_display_times else frame.dts
            start = end if stamp is None else float(stamp * stream.time_base)
            end = start + _duration(frame, stream)
            yield (start, end), frame


@functools.lru_cache(16)
def _index(file: File, modified: int) -> _Index:
    """Decode the first frame, and list the keyframes. Headers may lack both, as those of a browser's recordings do."""
    with _opened(file) as stream:
        times, first = next(_decoded(stream), (None, None))
        if times is None:
            raise InputError(f"{file.name} has no frame that can be decoded")
        if display.needs_dolby_vision(first):
            raise InputError(f"{file.name} has Dolby Vision colours without an HDR10 or HLG layer; export it as SDR")
        geometry = display.Geometry.of(stream, first)
    if min(geometry.unturned_size) < 1 or math.prod(geometry.unturned_size) > MAX_PIXELS:
        raise InputError(
            "{} asks to be shown at {}x{} pixels; export it again".format(file.name, *geometry.unturned_size)
        )
    with _opened(file) as stream:
        keyframes = [
            (float(packet.dts * stream.time_base), number)
            for number, packet in enumerate(_packets(stream))
            if packet.is_keyframe and packet.dts is not None and not packet.is_discard
        ]
    return _Index(times[0], geometry, keyframes)


def _video_frames(file: File, after: float) -> Iterator[Frame]:
    index = _index(file, Path(file.path).stat().st_mtime_ns)
    # One keyframe further back, since the last one before a time may have no frame that can be shown without it.
    earlier = bisect.bisect(index.keyframes, (index.origin + after - _LEAD_IN, 0)) - 2
    first_packet = index.keyframes[earlier][1] if earlier > 0 else 0
    size = index.geometry.size

    def shown(frame: Any) -> Image.Image:
        import av

        try:
            return index.geometry.apply(display.image_of(frame))
        except (av.FFmpegError, NotImplementedError):
            raise InputError(f"{file.name} has colours that FFmpeg cannot convert; export it as BT.709") from None

    with _opened(file) as stream:
        frames = display.deinterlaced(_decoded(stream, first_packet), stream.codec_context.field_order)
        for (start, end), frame in frames:
            yield Frame(start - index.origin, end - index.origin, size, functools.partial(shown, frame))


def _animation_frames(file: File) -> Iterator[Frame]:
    def shown(frame: Image.Image) -> Image.Image:
        return on_white(to_srgb(frame, frame.info.get("icc_profile")), frame.getchannel("A"))

    try:
        with Image.open(file.path, formats=["WEBP", "PNG", "AVIF"]) as animation:
            milliseconds = 0.0
            # An APNG may start with a still for programs that cannot play it.
            skipped = int(animation.info.get("default_image", False))
            for frame in itertools.islice(ImageSequence.Iterator(animation), skipped, None):
                upright = ImageOps.exif_transpose(frame.convert("RGBA"))
                delay = frame.info.get("duration", 0)
                start = milliseconds
                milliseconds += delay if delay > _SHORTEST_DELAY else _USUAL_DELAY
                yield Frame(start / 1000, milliseconds / 1000, upright.size, functools.partial(shown, upright))
    except (OSError, EOFError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{file.name} is cut off or damaged ({error})") from None
