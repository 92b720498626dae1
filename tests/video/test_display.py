"""Videos are read as a player shows them. Each expected image is the one from which the file was made."""

import itertools
import os
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from diffloom.data.dataset import scan_dataset
from diffloom.data.layouts import Reading
from diffloom.media.videos import Video, as_mp4
from diffloom.training.inputs.examples import Examples
from diffloom.training.settings import Settings
from support.clips import write_clip

GREEN = 40, 160, 60
BT709_TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])


def read(path, frames=5, **options):
    samples, findings = scan_dataset(str(path.parent), Reading("a video", frames=(frames,), fps=8, **options))
    assert not findings.problems
    return next(each for each in samples if each.name == path.name)


def write(path, arrays, codec="libx264", stored="yuv420p", given="rgb24", matrix="ITU601", options=None, prepare=None):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=8, options=options)
        stream.height, stream.width = arrays[0].shape[:2]
        stream.pix_fmt = stored
        if prepare:
            prepare(stream)
        for array in arrays:
            frame = av.VideoFrame.from_ndarray(array, format=given)
            container.mux(stream.encode(frame.reformat(format=stored, dst_colorspace=matrix)))
        container.mux(stream.encode())
    return path


def numbered(count):
    """Frames with a bar whose place tells their number."""
    arrays = np.zeros((count, 64, 64, 3), np.uint8)
    for number, array in enumerate(arrays):
        row, column = divmod(number, 16)
        array[4 * row : 4 * row + 4, 4 * column : 4 * column + 4] = 255
    return list(arrays)


def numbers_of(sample):
    return [int(np.asarray(frame.convert("L").reduce(4)).argmax()) for frame in sample.images()]


def linear(colour):
    values = np.array(colour) / 255
    return np.where(values < 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)


def hlg(light):
    """ITU-R BT.2100, for a display of 1000 nits and a reference white of 203."""
    shown = light * 203 / 1000
    scene = shown * (shown @ (0.2627, 0.6780, 0.0593)) ** (-0.2 / 1.2)
    logarithmic = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene < 1 / 12, np.sqrt(3 * scene), logarithmic)


def pq(light):
    power = (light * 203 / 10000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def srgb(light):
    return np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


@pytest.mark.parametrize(("curve", "transfer"), [(hlg, 18), (pq, 16), (srgb, 1)])
def test_hdr_and_wide_colours(curve, transfer, tmp_path):
    def tag(stream):
        codec = stream.codec_context
        codec.color_trc, codec.color_primaries, codec.colorspace = transfer, 9, 1

    lights = [linear(GREEN), linear((200, 150, 120)), linear((60, 60, 60)), *(np.full(3, each) for each in (1, 2, 4))]
    signals = np.clip([curve(BT709_TO_BT2020 @ each) for each in lights], 0, 1)
    array = np.round(65535 * signals).astype(np.uint16).repeat(16, 0)[None].repeat(16, 0)
    path = write(tmp_path / "a.mkv", [array] * 5, "ffv1", "yuv420p10le", "rgb48le", "ITU709", prepare=tag)
    shown = np.asarray(read(path).image(), int)[8, 8::16]
    assert np.abs(linear(shown[:3]) - lights[:3]).max() < 0.02
    if curve is not srgb:
        assert 230 < shown[3, 1] < shown[4, 1] < shown[5, 1], "white stays white, and highlights keep their order"


def test_untagged_hd_has_the_colours_of_hd(tmp_path):
    array = np.full((32, 1280, 3), GREEN, np.uint8)

    with av.open(str(path := tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("libx264", rate=8, width=1280, height=32)
        for _ in range(5):
            frame = av.VideoFrame.from_ndarray(array).reformat(format="yuv420p", dst_colorspace="ITU709")
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame.to_ndarray(), format="yuv420p")))
        container.mux(stream.encode())
    assert read(path).image().getpixel((9, 9)) == pytest.approx(GREEN, abs=3)


def test_non_square_pixels(tmp_path):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    sample = read(write(tmp_path / "a.mp4", numbered(5), prepare=widen))
    assert sample.size == sample.image().size == (96, 64)
    assert read(tmp_path / "a.mp4", display=False).size == (64, 64)


@pytest.mark.parametrize(
    ("a", "b", "c", "d"), [(-1, 0, 0, 1), (1, 0, 0, -1), (0, 1, 1, 0), (0, -1, -1, 0), (0, 1, -1, 0)]
)
def test_the_display_matrix(a, b, c, d, tmp_path):
    """ISO 14496-12 maps the point (p, q) to (ap + cq, bp + dq)."""
    array = np.zeros((32, 64, 3), np.uint8)
    array[4:8, 16:20] = 255
    content = bytearray(write(path := tmp_path / "a.mp4", [array] * 5).read_bytes())
    struct.pack_into(">5i", content, content.index(b"tkhd") + 44, a << 16, b << 16, 0, c << 16, d << 16)
    path.write_bytes(content)
    image = read(path).image()
    assert image.size == ((64, 32) if a else (32, 64))
    assert min(image.getpixel(((18 * a + 6 * c) % image.width, (18 * b + 6 * d) % image.height))) > 200


def test_a_clean_aperture(tmp_path):
    def widen(stream):  # The muxer then writes a `pasp` box, before which the aperture goes.
        stream.codec_context.sample_aspect_ratio = Fraction(1)

    array = np.zeros((64, 64, 3), np.uint8)
    array[16:48, 8:56] = GREEN
    content = bytearray(write(path := tmp_path / "a.mov", [array] * 5, prepare=widen).read_bytes())
    box = struct.pack(">i4s8i", 40, b"clap", 48, 1, 32, 1, 0, 1, 0, 1)
    place = content.rindex(b"pasp") - 4
    for name in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        size_at = content.rindex(name, 0, place) - 4
        struct.pack_into(">i", content, size_at, struct.unpack_from(">i", content, size_at)[0] + len(box))
    path.write_bytes(content[:place] + box + content[place:])
    image = read(path).image()
    assert image.size == (48, 32)
    assert [*image.getpixel((3, 3)), *image.getpixel((44, 28))] == pytest.approx(2 * GREEN, abs=8)


def test_interlaced_frames_are_not_combed(tmp_path):
    arrays = np.zeros((6, 64, 64, 3), np.uint8)
    for number, array in enumerate(arrays):
        array[0::2, 8 * number : 8 * number + 4] = array[1::2, 8 * number + 4 : 8 * number + 8] = 255
    path = write(tmp_path / "a.mp4", list(arrays), options={"x264-params": "tff=1", "crf": "1"})

    def combing(sample):
        return np.abs(np.diff(np.array([*sample.images()], float)[1:, 8:-8], axis=1)).mean()

    assert combing(read(path)) < 0.1 * combing(read(path, display=False))


@pytest.mark.parametrize(
    ("name", "codec", "stored"),
    [("a.mov", "prores_ks", "yuva444p10le"), ("a.webm", "libvpx-vp9", "yuva420p"), ("a.mov", "qtrle", "argb")],
)
def test_transparency_is_put_on_white(name, codec, stored, tmp_path):
    array = np.full((64, 64, 4), (0, 255, 0, 0), np.uint8)
    array[:, :32] = 200, 30, 30, 255
    image = read(write(tmp_path / name, [array] * 5, codec, stored, "rgba")).image()
    assert image.getpixel((56, 32)) == pytest.approx((255, 255, 255), abs=3)
    assert image.getpixel((8, 32)) == pytest.approx((200, 30, 30), abs=6)


@pytest.mark.parametrize("name", ["a.webp", "a.png", "a.gif"])
def test_an_animated_image_is_a_video(name, tmp_path):
    first, *others = map(Image.fromarray, numbered(8))
    first.save(tmp_path / name, save_all=True, append_images=others, duration=250, lossless=True)
    assert numbers_of(read(tmp_path / name, 9)) == [0, 0, 1, 1, 2, 2, 3, 3, 4]


CONTAINERS = {
    **dict.fromkeys(["avi", "mp4", "mkv", "flv", "m2ts", "ts"], "libx264"),
    "wmv": "wmv2",
    "3gp": "mpeg4",
    "webm": "libvpx-vp9",
}


@pytest.mark.parametrize("suffix", CONTAINERS)
def test_a_long_video_gives_all_its_frames_in_order(suffix, tmp_path):
    options = {"g": "12"}
    if CONTAINERS[suffix] == "libx264":
        options["x264-params"] = "bframes=3:b-adapt=0:scenecut=0:open-gop=1"
    sample = read(write(tmp_path / f"a.{suffix}", numbered(100), CONTAINERS[suffix], options=options))
    assert [*itertools.chain(*map(numbers_of, sample.windows()))] == [*range(100)]


def test_recordings_that_were_joined_play_on(tmp_path):
    parts = [write(tmp_path / "a.ts", arrays).read_bytes() for arrays in (numbered(20), numbered(40)[20:])]
    (tmp_path / "a.ts").write_bytes(b"".join(parts))
    assert [*itertools.chain(*map(numbers_of, read(tmp_path / "a.ts").windows()))] == [*range(40)]


def test_a_limited_number_of_windows_is_spread_over_the_video(tmp_path):
    path = write(tmp_path / "a.mp4", numbered(48))
    assert [numbers_of(each)[0] for each in read(path, windows=3).windows()] == [0, 20, 40]
    assert [numbers_of(each)[0] for each in read(path, windows=1).windows()] == [0]


def test_an_epoch_has_every_window_and_a_video_is_held_out_whole(tmp_path):
    samples = [read(write_clip(tmp_path / f"{name}.mp4", [*map(Image.fromarray, numbered(16))])) for name in "ab"]
    examples = Examples(samples, [], Settings.model_validate({"resolution": 64, "validation": {"count": 1}}), 16)
    epoch = [examples.of_step(1 + step)[0].sample for step in range(examples.steps_per_epoch)]
    assert sorted(numbers_of(each)[0] for each in epoch) == [0, 5, 10]
    assert examples.for_validation()[0].sample.name not in {each.name for each in epoch}


def test_the_same_frames_give_the_same_mp4_on_any_number_of_cores():
    noise = np.random.default_rng(0).integers(0, 255, (9, 18, 22, 3), np.uint8)
    clip = Video([Image.fromarray(each).resize((176, 144)) for each in noise], 8)
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        alone = as_mp4(clip, "key", "record")
    finally:
        os.sched_setaffinity(0, cores)
    assert {as_mp4(clip, "key", "record") for _ in range(5)} == {alone}
