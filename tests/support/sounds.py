"""Clips with a sound track."""

from fractions import Fraction

import av
import numpy as np


def beeps(pitches, seconds, rate, channels=2):
    """A waveform that is silent but for a quarter second of a tone at each time in `pitches`."""
    waveform = np.zeros((channels, round(seconds * rate)), np.float32)
    for time, hertz in pitches.items():
        start = round(time * rate)
        waveform[:, start : start + rate // 4] = 0.5 * np.sin(2 * np.pi * hertz * np.arange(rate // 4) / rate)
    return waveform


def write_sounding_clip(path, frames, fps, waveform=None, rate=16_000, codec="aac", video_start=0, sound_start=0):
    with av.open(str(path), "w") as container:
        video = container.add_stream("libx264", rate=fps)
        video.width, video.height, video.pix_fmt = *frames[0].size, "yuv420p"
        if waveform is not None:
            layout = "mono" if len(waveform) == 1 else "stereo"
            audio = container.add_stream(codec, rate=rate, layout=layout)
            sound = av.AudioFrame.from_ndarray(waveform, "fltp", layout)
            sound.sample_rate, sound.time_base, sound.pts = rate, Fraction(1, rate), round(sound_start * rate)
            container.mux([*audio.encode(sound), *audio.encode()])
        for index, image in enumerate(frames, round(video_start * fps)):
            frame = av.VideoFrame.from_image(image)
            frame.time_base, frame.pts = Fraction(1, fps), index
            container.mux(video.encode(frame))
        container.mux(video.encode())
    return path
