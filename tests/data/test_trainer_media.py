"""Other trainers' buckets, scaling and cuts of videos. The expected figures are what those programs gave."""

import json

import numpy as np
import pytest
from PIL import Image

from diffloom.data.buckets import BucketGrid
from diffloom.data.dataset import read_dataset
from diffloom.data.layouts import Reading
from diffloom.data.resampling import resized
from diffloom.errors import InputError
from diffloom.interop.trainers.datasets.entries import find_entries
from diffloom.training.config import read_settings
from diffloom.training.inputs.examples import read_samples
from support.clips import write_clip
from support.commands import refusal, succeed
from support.datasets import blotches

SIZES = [(1920, 1080), (4032, 3024), (832, 1216), (1000, 1000), (640, 480), (4000, 800)]
KOHYA = "[[datasets]]\nresolution = 1024\nenable_bucket = true\nmax_bucket_reso = 2048\n{}\n"
KOHYA += "[[datasets.subsets]]\nimage_dir = 'img'"
MUSUBI = "[[datasets]]\nresolution = [1024, 1024]\nenable_bucket = true\n{}\nimage_directory = 'img'"
AI_TOOLKIT = "config: {process: [{datasets: [{folder_path: img, resolution: 1024, bucket_divisibility: 32}]}]}"
NO_UPSCALE = "bucket_no_upscale = true"


@pytest.fixture(scope="module")
def common_sizes(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("sizes") / "img").mkdir()
    for index, size in enumerate(SIZES):
        Image.new("1", size).save(folder / f"{index}.png")
    return folder.parent


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (KOHYA.format(""), "1344x768 1152x896 832x1216 1024x1024 1152x896 2048x384"),
        (KOHYA.format(NO_UPSCALE), "1344x768 1088x832 832x1216 960x960 640x448 2240x448"),
        (MUSUBI.format(""), "1360x768 1184x880 848x1232 1024x1024 1184x880 2048x512"),
        (MUSUBI.format(NO_UPSCALE), "1360x768 1184x880 832x1216 992x992 640x480 2048x512"),
        (AI_TOOLKIT, "1344x768 1152x896 832x1216 992x1024 640x480 2304x448"),
    ],
    ids=["kohya", "kohya-small", "musubi", "musubi-small", "ai-toolkit"],
)
def test_images_fall_into_the_trainers_buckets(content, expected, common_sizes):
    file = common_sizes / ("a.yaml" if content == AI_TOOLKIT else "a.toml")
    file.write_text(content)
    grid = BucketGrid(64, 8, enlarges=NO_UPSCALE not in content and content != AI_TOOLKIT)
    crops = [each.crop(1024, grid) for each in read_dataset(str(file), Reading(), find_entries)]
    assert " ".join("{}x{}".format(*each.size) for each in crops) == expected


def test_without_buckets_a_resolution_may_have_two_sides(common_sizes):
    (file := common_sizes / "wide.toml").write_text("[[datasets]]\nresolution = [960, 544]\nimage_directory = 'img'")
    assert succeed("data", file)["buckets"] == {"960x544": len(SIZES)}


def test_scaling_down_by_area_is_the_mean_of_what_each_pixel_covers():
    values = np.random.RandomState(0).randint(256, size=(7, 11, 3), dtype=np.uint8)
    finer = values.repeat(3, 0).repeat(4, 1).reshape(3, 7, 4, 11, 3)
    assert np.abs(np.asarray(resized(Image.fromarray(values), (4, 3), "area")) - finer.mean((1, 3))).max() <= 0.501


@pytest.fixture
def clips(tmp_path):
    """A video of 61 frames at 30 a second, each as bright as four times its number."""
    (tmp_path / "clips").mkdir()
    write_clip(tmp_path / "clips/a.mp4", [Image.new("RGB", (64, 64), (4 * n,) * 3) for n in range(61)], rate=30)
    (tmp_path / "clips/a.txt").write_text("a fade")
    return tmp_path


def windows_in(file, **overrides):
    """Return each window's length, and the numbers of its first and last frames."""
    settings = read_settings(None, {"data.fps": 16} | overrides, str(file))
    [sample], _ = read_samples(str(file), settings)
    numbers = [[round(np.mean(frame) / 4) for frame in window.images()] for window in sample.windows()]
    return [(len(each), each[0], each[-1]) for each in numbers]


def musubi(folder, options, source="video_directory = 'clips'"):
    (file := folder / "a.toml").write_text(f"[general]\nresolution = [32, 32]\n[[datasets]]\n{source}\n{options}")
    return file


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("target_frames = [1, 10, 25, 81]", [(1, 0, 0), (9, 0, 8), (25, 0, 24)]),
        ("target_frames = [25]\nframe_extraction = 'chunk'", [(25, 0, 24), (25, 25, 49)]),
        (
            "target_frames = [17]\nframe_extraction = 'slide'\nframe_stride = 20",
            [(17, 0, 16), (17, 20, 36), (17, 40, 56)],
        ),
        (
            "target_frames = [9]\nframe_extraction = 'uniform'\nframe_sample = 4",
            [(9, 0, 8), (9, 17, 25), (9, 34, 42), (9, 52, 60)],
        ),
        ("frame_extraction = 'full'\nmax_frames = 40", [(37, 0, 36)]),
        ("target_frames = [13]\nframe_extraction = 'chunk'\nsource_fps = 30.0", [(13, 0, 23), (13, 25, 47)]),
    ],
)
def test_videos_are_cut_as_in_musubi_tuner(options, expected, clips):
    assert windows_in(musubi(clips, options)) == expected


def test_listed_videos_overrides_and_ai_toolkits_shrinking(clips):
    (clips / "list.jsonl").write_text(json.dumps({"video_path": "D:\\me\\clips\\a.mp4", "caption": "a fade"}))
    file = musubi(clips, "target_frames = [9]\nframe_extraction = 'chunk'", "video_jsonl_file = 'list.jsonl'")
    assert windows_in(file, **{"data.windows": 2, "data.frames": [5]}) == [(5, 0, 4), (5, 55, 59)]
    with pytest.raises(InputError, match="fewer frames than target_frames"):
        windows_in(musubi(clips, "target_frames = [81]"))
    (job := clips / "a.yaml").write_text("config: {process: [{datasets: [{folder_path: clips, num_frames: 5}]}]}")
    assert windows_in(job) == [(5, 0, 60)]


def test_a_dataset_file_with_videos_trains(clips, wan, tiny):
    file = musubi(clips, "target_frames = [5, 9]")
    assert not succeed("data", file)["problems"]
    assert succeed("train", wan(), file, "-o", clips / "run", "epochs=1", "dtype=fp32", "device=cpu")["steps"] == 2
    assert "video" in refusal("train", tiny("sd"), file, "-o", clips / "still")


def test_a_lone_numbered_reference_goes_with_its_image(tmp_path):
    for number, name in enumerate(("after/a", "after/b", "after/b_0", "before/a_0", "before/b", "before/b_0")):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        blotches((32, 32), number).save(tmp_path / f"{name}.png")
    samples = read_dataset(str(tmp_path / "after"), Reading(references="before"))
    assert [each.reference.name for each in samples] == ["a_0.png", "b.png", "b_0.png"]


def test_kohyas_metadata_among_the_images_gives_their_captions(tmp_path):
    blotches((32, 32), 0).save(tmp_path / "a.png")
    (tmp_path / "meta_lat.json").write_text(json.dumps({"D:\\set\\a.png": {"caption": "a fox", "tags": "red"}}))
    assert [each.caption for each in read_dataset(str(tmp_path), Reading(), find_entries)] == ["a fox, red"]
