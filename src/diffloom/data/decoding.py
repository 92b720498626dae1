"""Decoding a video or an animated image frame by frame, so that a long one needs no more memory than a short one."""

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
"""The extensions of the animated formats that Pillow decodes. GIF goes to FFmpeg."""
# FFmpeg detects a format by content. Without this list it would follow a playlist to other files or addresses.
_CONTAINERS = {"format_whitelist": "mov,mp4,m4a,3gp,3g2,mj2,matroska,webm,avi,gif,flv,asf,mpeg,mpegts,ogg,mxf,dv"}
# These containers store only the order of decoding, and FFmpeg's guesses at the times of B-frames are out of order.
_WITHOUT_DISPLAY_TIMES = ("avi", "asf")
# In these containers, the timestamps may start anew where two recordings were joined.
_WITH_JUMPS = ("mpeg", "mpegts", "ogg")
_MAX_GAP_SECONDS = 10
# FFmpeg's own decoders for WebM leave out its transparency.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
# Decoding starts this many seconds early, since frames may depend on those before their keyframe.
_LEAD_IN_SECONDS = 1
# Browsers show an animation's frame for 100 ms if it asks for 10 ms or less.
_SHORTEST_DELAY = 10
_DEFAULT_DELAY = 100
_DEFAULT_FPS = 25


@dataclass(frozen=True)
class Frame:
    """A decoded frame of a video, with the time span in which it is shown."""

    start: float
    """The time at which the frame appears, in seconds from the first frame."""
    end: float
    """The time at which the frame ends, unless the next frame's start says otherwise."""
    size: tuple[int, int]
    image: Callable[[], Image.Image]
    """A function that converts the frame to an image, so that skipped frames cost no conversion."""


@dataclass(frozen=True)
class _Index:
    """What must be known of a video to seek in it and to display its frames."""

    origin: float
    """The timestamp of the first frame, in seconds."""
    geometry: display.Geometry
    keyframes: list[tuple[float, int]]
    """The timestamp and the packet number of each keyframe."""


def frames_of(file: File, after: float = 0) -> Iterator[Frame]:
    """Yield a video's frames as a player shows them, skipping ahead to at most `after` seconds."""
    if file.size is not None:
        raise InputError(f"{file.name} is inside a tar, where a video cannot be read; unpack the tar")
    return _animation_frames(file) if file.name.lower().endswith(ANIMATIONS) else _video_frames(file, after)


def stored_frames_of(file: File) -> Iterator[Frame]:
    """Yield a video's frames as they are stored, only rotated upright, for `data.display=false`."""
    with _opened(file) as stream:
        origin = None
        end = 0.0
        for frame in stream.container.decode(stream):
            start = end if frame.time is None else frame.time
            origin = start if origin is None else origin
            end = start + _duration(frame, stream)
            size = (frame.height, frame.width) if frame.rotation % 180 else (frame.width, frame.height)
            yield Frame(start - origin, end - origin, size, functools.partial(_upright, frame))


def sound_frames_of(file: File, first: float, last: float) -> Iterator[tuple[float | None, Any]]:
    """Yield the frames of a video's sound around the times from `first` to `last`, each with its start if it has one.

    Times are in seconds from the video's first frame. A video without sound yields nothing.
    """
    import av

    origin = _index(file, Path(file.path).stat().st_mtime_ns).origin
    with av.open(f"file:{file.path}", options=_CONTAINERS, metadata_errors="ignore") as container:
        stream: Any = container.streams.best("audio")
        if stream is None:
            return
        if stream.codec_context is None:
            raise ValueError("FFmpeg does not have its codec")

        def seconds(stamp: int | None) -> float | None:
            return None if stamp is None else float(stamp * stream.time_base) - origin

        is_near = False
        for packet in _packets(stream):
            start = seconds(packet.pts)
            if start is not None:
                if start > last + _LEAD_IN_SECONDS:
                    return
                is_near = is_near or start + float((packet.duration or 0) * stream.time_base) > first - _LEAD_IN_SECONDS
            if is_near:
                yield from ((seconds(frame.pts), frame) for frame in packet.decode())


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
                raise InputError(f"{file.name} has no image, only sound or text; remove it from the dataset")
            if stream.codec_context is None:
                raise InputError(f"{file.name} has a codec that FFmpeg cannot decode; convert it to H.264")
            yield stream
    except av.FFmpegError as error:
        raise InputError(
            f"{file.name} is damaged, or is not a video ({error.strerror}); replace or remove it"
        ) from None


def _duration(frame: Any, stream: Any) -> float:
    if frame.duration:
        return float(frame.duration * stream.time_base)
    return 1 / float(stream.average_rate or stream.guessed_rate or _DEFAULT_FPS)


def _packets(stream: Any) -> Iterator[Any]:
    """Yield a stream's packets, with their timestamps shifted to remove any jumps."""
    may_jump = stream.container.format.name in _WITH_JUMPS
    offset = 0
    expected = None
    for packet in stream.container.demux(stream):
        if may_jump and packet.dts is not None:
            if expected is not None:
                gap = packet.dts + offset - expected
                if not -2 * (packet.duration or 0) <= gap <= _MAX_GAP_SECONDS / stream.time_base:
                    offset -= gap
            packet.dts += offset
            packet.pts = None if packet.pts is None else packet.pts + offset
            expected = packet.dts + (packet.duration or 0)
        yield packet


def _decoded(stream: Any, first_packet: int = 0) -> Iterator[tuple[tuple[float, float], Any]]:
    """Decode a stream from a given packet on, and yield each frame as `((start, end), frame)`."""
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
    """Index a video by decoding its first frame and listing its keyframes. `modified` is only a cache key.

    The headers cannot be relied on for this: those of a browser's recordings, for example, lack both.
    """
    with _opened(file) as stream:
        times, first = next(_decoded(stream), (None, None))
        if times is None:
            raise InputError(f"{file.name} has no frame that can be decoded; replace or remove it")
        if display.needs_dolby_vision(first):
            raise InputError(f"{file.name} has Dolby Vision colours without an HDR10 or HLG layer; export it as SDR")
        geometry = display.Geometry.of(stream, first)
    if min(geometry.unrotated_size) < 1 or math.prod(geometry.unrotated_size) > MAX_PIXELS:
        raise InputError(
            "{} asks to be shown at {}x{} pixels; export it again".format(file.name, *geometry.unrotated_size)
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
    # Start one keyframe earlier still, since frames just after a keyframe may depend on those before it.
    earlier = bisect.bisect(index.keyframes, (index.origin + after - _LEAD_IN_SECONDS, 0)) - 2
    first_packet = index.keyframes[earlier][1] if earlier > 0 else 0
    size = index.geometry.size

    def to_image(frame: Any) -> Image.Image:
        import av

        try:
            return index.geometry.apply(display.image_of(frame))
        except (av.FFmpegError, NotImplementedError):
            raise InputError(f"{file.name} has colours that FFmpeg cannot convert; export it as BT.709") from None

    with _opened(file) as stream:
        frames = display.deinterlaced(_decoded(stream, first_packet), stream.codec_context.field_order)
        for (start, end), frame in frames:
            yield Frame(start - index.origin, end - index.origin, size, functools.partial(to_image, frame))


def _animation_frames(file: File) -> Iterator[Frame]:
    def to_image(frame: Image.Image) -> Image.Image:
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
                milliseconds += delay if delay > _SHORTEST_DELAY else _DEFAULT_DELAY
                yield Frame(start / 1000, milliseconds / 1000, upright.size, functools.partial(to_image, upright))
    except (OSError, EOFError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{file.name} is cut off or damaged ({error}); replace or remove it") from None
