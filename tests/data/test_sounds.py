"""A window's sound, against tones whose times and pitches are known."""

import av
import numpy as np
import pytest

from diffloom.data.dataset import read_dataset
from diffloom.data.layouts import Reading
from diffloom.data.sounds import read_sound
from diffloom.data.videos import Playback
from diffloom.errors import InputError
from support.datasets import blotches
from support.sounds import beeps, write_sounding_clip

FPS, RATE = 8, 16_000


def windows_of(folder, **options):
    (sample,) = read_dataset(str(folder), Reading(shared_caption="a fox", frames=(1, 9), fps=FPS, **options))
    return sample.windows()


def onset(waveform):
    return np.argmax(np.abs(waveform[0]) > 0.25) / RATE


def pitch(waveform):
    return np.abs(np.fft.rfft(waveform[0])).argmax() * RATE / waveform.shape[1]


@pytest.mark.parametrize(
    ("name", "codec", "rate", "channels", "video_start", "sound_start"),
    [
        ("a.mp4", "aac", 44_100, 2, 0, 0),
        ("a.mkv", "libopus", 48_000, 1, 0, 0.25),
        ("a.mkv", "flac", 22_050, 2, 0.5, 0),
        ("a.ts", "mp2", 48_000, 2, 2, 2),
    ],
)
def test_each_window_gets_the_sound_of_its_own_frames(name, codec, rate, channels, video_start, sound_start, tmp_path):
    # One beep in the first window, none in the second, and one in the last.
    heard = {0.5: 440, 3 * 9 / FPS + 0.75: 880}
    waveform = beeps({time + video_start - sound_start: hertz for time, hertz in heard.items()}, 5, rate, channels)
    frames = [blotches((32, 32), index) for index in range(36)]
    write_sounding_clip(tmp_path / name, frames, FPS, waveform, rate, codec, video_start, sound_start)
    first, second, _, last = (window.sound(RATE) for window in windows_of(tmp_path))
    assert second is None
    assert first.shape == last.shape == (2, 9 * RATE // FPS)
    # MP2 does not store its encoder's delay of 10 ms.
    assert [onset(first), onset(last)] == pytest.approx([0.5, 0.75], abs=0.012 if codec == "mp2" else 0.003)
    assert [pitch(first), pitch(last)] == pytest.approx([440, 880], abs=3)
    assert np.median(np.abs(first[:, 8400:11000]), 1) == pytest.approx([0.5 * 0.707] * 2, abs=0.03)


def test_frames_that_play_faster_get_faster_sound_at_its_own_pitch(tmp_path):
    frames = [blotches((32, 32), index) for index in range(36)]
    write_sounding_clip(tmp_path / "a.mp4", frames, FPS, beeps({2: 440}, 5, 48_000), 48_000)
    file = windows_of(tmp_path)[0].stored
    twice = read_sound(file, Playback(FPS, times=tuple(1 + index * 2 / FPS for index in range(9))), 0, 9, RATE)
    assert onset(twice) == pytest.approx(0.5, abs=0.04)
    assert pitch(twice) == pytest.approx(440, abs=5)
    assert read_sound(file, Playback(FPS, times=tuple(index * 4 / FPS for index in range(9))), 0, 9, RATE) is None


def test_a_video_without_a_track_is_silent(tmp_path):
    write_sounding_clip(tmp_path / "a.mp4", [blotches((32, 32), index) for index in range(9)], FPS)
    assert windows_of(tmp_path)[0].sound(RATE) is None


def test_damaged_sound_is_refused_with_a_remedy(tmp_path):
    frames = [blotches((32, 32), index) for index in range(9)]
    path = write_sounding_clip(tmp_path / "a.mp4", frames, FPS, beeps({0: 440}, 2, RATE))
    content = bytearray(path.read_bytes())
    with av.open(str(path)) as container:
        for packet in (each for each in container.demux(audio=0) if each.size):
            content[packet.pos : packet.pos + packet.size] = b"\x55" * packet.size
    path.write_bytes(content)
    with pytest.raises(InputError, match=r"sound of a\.mp4 .*data\.audio=false"):
        windows_of(tmp_path)[0].sound(RATE)
