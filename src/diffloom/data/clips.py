"""Reading video files. They are decoded as streams, so a long one costs no more memory than a short one."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from PIL import Image

from diffloom.data.files import File
from diffloom.errors import InputError

SUFFIXES = (".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi")
# FFmpeg goes by a file's content, and would otherwise follow a playlist to other files or addresses.
_CONTAINERS = {"format_whitelist": "mov,mp4,m4a,3gp,3g2,mj2,matroska,webm,avi,gif"}


def usual_frames(native: int | None) -> tuple[int, int]:
    """Return the default lengths to train on. Longer clips need more memory than most cards have."""
    return 1, min(33, native or 33)


@contextmanager
def _opened(file: File) -> Iterator[Any]:
    import av

    try:
        with av.open(f"file:{file.path}", options=_CONTAINERS, metadata_errors="ignore") as container:
            if not container.streams.video:
                raise InputError(f"{file.name} has no picture, only sound or text")
            yield container
    except av.FFmpegError as error:
        raise InputError(f"{file.name} is damaged, or is no video ({error.strerror})") from None


def _upright(frame: Any) -> Image.Image:
    return frame.to_image().rotate(frame.rotation, expand=True)


def is_clip(file: object) -> bool:
    """A GIF is one if it moves."""
    if not isinstance(file, File) or not file.name.lower().endswith((*SUFFIXES, ".gif")):
        return False
    return not file.name.lower().endswith(".gif") or (file.size is None and len(spaced_frames(file, 2)) > 1)


def _at_rate(file: File, fps: int) -> Iterator[Any]:
    """Yield the frame that is showing at each tick, so that a variable rate keeps its speed."""
    if file.size is not None:
        raise InputError(f"{file.name} is inside a tar, where a clip cannot be read; unpack that")
    with _opened(file) as container:
        stream, shown, tick, start, end = container.streams.video[0], None, 0, 0.0, 0.0
        usual = 1 / float(stream.average_rate or fps)
        for frame in itertools.chain(container.decode(stream), [None]):
            time = end if frame is None or frame.time is None else frame.time
            start = time if shown is None else start
            # Times are rounded in many files, so a frame counts a little before its own.
            while shown is not None and (tick + 0.25) / fps < time - start:
                yield shown
                tick += 1
            if frame is not None:
                shown, end = frame, time + (float(frame.duration * stream.time_base) if frame.duration else usual)


def first_frames(file: File, fps: int, count: int) -> Iterator[Image.Image]:
    """Yield up to `count` upright frames from the start, at this rate."""
    return map(_upright, itertools.islice(_at_rate(file, fps), count))


def measure(file: File, fps: int, lengths: Sequence[int]) -> tuple[tuple[int, int], int]:
    """Return a clip's upright size, and the longest of the lengths that it fills. Only stills count as one frame."""
    wanted, size, count = sorted(set(lengths) - {1}) or [1], (0, 0), 0
    for count, frame in enumerate(itertools.islice(_at_rate(file, fps), wanted[-1]), 1):
        size = _upright(frame).size if count == 1 else size
    if count < wanted[0]:
        raise InputError(
            f"{file.name} has {count} frame(s) at {fps} a second, but data.frames asks for {wanted[0]} or more"
        )
    return size, max(length for length in wanted if length <= count)


def spaced_frames(file: File, count: int) -> list[Image.Image]:
    """Return up to `count` frames from the start to the end, upright."""
    with _opened(file) as container:  # Headers may lack the length, as those of a browser's recordings do.
        total = sum(packet.size > 0 for packet in container.demux(video=0))
    wanted = {index * (total - 1) // max(1, count - 1) for index in range(count)}
    with _opened(file) as container:
        chosen = (frame for index, frame in enumerate(container.decode(video=0)) if index in wanted)
        frames = list(map(_upright, chosen))
    if not frames:
        raise InputError(f"{file.name} has no frame that can be decoded")
    return frames
