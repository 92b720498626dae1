"""Reading the sound that belongs to a training window of a video, in sync with its frames."""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from diffloom.data import decoding
from diffloom.data.files import File
from diffloom.data.videos import Playback, has_video_suffix
from diffloom.errors import InputError

CHANNELS = 2
# A window whose loudest sample is below this, which is -80 dB, has no sound. Many programs write an empty track.
_AUDIBLE = 1e-4
# Containers round their timestamps, so a smaller step than this, in seconds, is no gap in the sound.
_SMALLEST_GAP = 0.02
# Beyond these speeds, stretched sound no longer resembles what was recorded.
_SLOWEST = 0.5
_FASTEST = 2.0


def silence(frames: int, fps: float, rate: int) -> np.ndarray:
    """Return a waveform of zeros that lasts as long as this many frames."""
    return np.zeros((CHANNELS, round(frames / fps * rate)), np.float32)


def read_sound(file: File, playback: Playback, start: int, count: int, rate: int) -> np.ndarray | None:
    """Return the sound of `count` frames from the one at index `start`, or None if they have none.

    It is [2, samples] in fp32 at `rate` samples a second, and lasts as long as the frames. Where another trainer's
    rule plays the frames faster or slower, the sound is stretched to match, at its own pitch.
    """
    if count == 1 or not has_video_suffix(file.name):
        return None
    result = silence(count, playback.fps, rate)
    first = start / playback.fps
    speed = 1.0
    if times := playback.times:
        first = times[0]
        seconds = times[-1] - times[0]
        if abs(seconds * playback.fps - (count - 1)) > 0.5:  # It would drift by more than half a frame.
            speed = seconds * playback.fps / (count - 1)
    if not _SLOWEST <= speed <= _FASTEST:
        return None
    recorded = _recorded(file, first, count / playback.fps * speed, rate)
    _paste(result, recorded if speed == 1 else _stretched(recorded, speed, rate), 0)
    return result.clip(-1, 1) if np.abs(result).max() >= _AUDIBLE else None


def _recorded(file: File, first: float, seconds: float, rate: int) -> np.ndarray:
    """Return what a player plays for some seconds from the time `first`. Gaps in the track are silent."""
    import av

    result = np.zeros((CHANNELS, round(seconds * rate)), np.float32)
    try:
        for start, frames in _runs(decoding.sound_frames_of(file, first, first + seconds)):
            _paste(result, _resampled(frames, rate), round((start - first) * rate))
    except (av.FFmpegError, ValueError) as error:
        raise InputError(
            f"the sound of {file.name} cannot be decoded near {first:.1f} s ({error}); "
            "export the video again, or set data.audio=false"
        ) from None
    return result


def _runs(frames: Iterator[tuple[float | None, Any]]) -> list[tuple[float, list[Any]]]:
    """Group audio frames into runs that have one format and no gap, each with the time at which it starts."""
    runs: list[tuple[float, list[Any]]] = []
    end = 0.0
    previous_kind = None
    for start, frame in frames:
        kind = frame.format.name, frame.layout.name, frame.sample_rate
        if kind != previous_kind or (start is not None and abs(start - end) > _SMALLEST_GAP):
            end = end if start is None else start
            runs.append((end, []))
        runs[-1][1].append(frame)
        end += frame.samples / frame.sample_rate
        previous_kind = kind
    return runs


def _resampled(frames: list[Any], rate: int) -> np.ndarray:
    """Return a run of audio frames at this rate, in stereo. Mono stays one channel, as FFmpeg would make it quieter."""
    import av

    resampler = av.AudioResampler("fltp", "mono" if frames[0].layout.nb_channels == 1 else "stereo", rate)
    for frame in frames:
        frame.pts = None
    return _joined([piece for frame in (*frames, None) for piece in resampler.resample(frame)])


def _stretched(waveform: np.ndarray, speed: float, rate: int) -> np.ndarray:
    """Return a waveform played at this speed, without a change of pitch."""
    import av

    graph = av.filter.Graph()
    source = graph.add_abuffer(sample_rate=rate, format="fltp", layout="stereo", time_base=Fraction(1, rate))
    planar = graph.add("aformat", "fltp")
    graph.link_nodes(source, graph.add("atempo", str(speed)), planar, graph.add("abuffersink")).configure()
    frame = av.AudioFrame.from_ndarray(waveform, "fltp", "stereo")
    frame.sample_rate = rate
    frame.pts = 0
    graph.push(frame)
    graph.push(None)
    pieces = []
    try:
        while True:
            pieces.append(graph.pull())
    except av.EOFError:
        return _joined(pieces)


def _joined(frames: list[Any]) -> np.ndarray:
    return np.concatenate([frame.to_ndarray() for frame in frames], 1) if frames else np.zeros((1, 0), np.float32)


def _paste(target: np.ndarray, piece: np.ndarray, offset: int) -> None:
    """Copy the part of a waveform that falls within `target`, if it starts at the sample `offset` of that."""
    start = max(0, offset)
    stop = min(target.shape[1], offset + piece.shape[1])
    if start < stop:
        target[:, start:stop] = piece[:, start - offset : stop - offset]
