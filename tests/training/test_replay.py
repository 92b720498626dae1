"""Training with replayed graphs on the simulated accelerator, against eager training and an unbroken run."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from support import replaying
from support.datasets import blotches, write_photos
from support.marks import exhaustive, matrix, sampled
from support.npu import on_npus
from support.runs import SMALL, assert_identical, losses, metrics, weights
from support.sounds import beeps, write_sounding_clip
from support.video import write_clips

pytestmark = pytest.mark.slow
# The simulated device gets the fused optimizer only on request.
ON_DEVICE = SMALL | {"device": "npu", "steps": 5, "batch_size": 1, "optimizer": {"args": {"fused": True}}}
EAGER = {"engine": "eager"}
REFUSAL = RuntimeError("not permitted in a capture")


@pytest.fixture(scope="module")
def two_shapes(tmp_path_factory):
    """Two buckets, with captions of two lengths."""
    return write_photos(tmp_path_factory.mktemp("photos"), [(48, 48), (100, 30)])


@pytest.fixture(scope="module")
def one_shape(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"), [(48, 48), (64, 64)])


def assert_same_training(run, reference, tolerance=1e-4):
    for name in ("loss", "grad_norm", "validation_loss"):
        ours, theirs = ([row.get(name) or 0 for row in metrics(each)] for each in (run, reference))
        assert ours == pytest.approx(theirs, rel=tolerance)
    torch.testing.assert_close(weights(run), weights(reference), atol=10 * tolerance, rtol=10 * tolerance)


def compare_with_eager(model, data, folder, settings, tolerance=1e-4, ranks=1):
    runs = [("replayed", ON_DEVICE | settings), ("eager", ON_DEVICE | settings | EAGER)]
    replayed, eager = on_npus(ranks, replaying.train_each, model, data, folder, runs)[0]
    assert_same_training(folder / "replayed", folder / "eager", tolerance)
    assert eager["replays"] == 0
    return replayed, eager


@sampled("qwen", others=exhaustive)
def test_a_family_trains_as_it_does_eagerly(family, tiny, two_shapes, tmp_path):
    replayed, _ = compare_with_eager(tiny(family), two_shapes, tmp_path, {"schedule": {"warmup": 4}})
    assert replayed["replays"] >= 2 * 3 + 4  # Both passes once each shape is known, and the optimizer.


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["experts", *matrix(("clip",), ("5b",))])
def test_wan_trains_as_it_does_eagerly(kind, wan, tmp_path):
    clips = write_clips(tmp_path / "clips", with_still=False)
    replayed, _ = compare_with_eager(wan(kind), clips, tmp_path, {"data": {"frames": [5]}, "steps": 4})
    assert replayed["replays"] >= 2 * 3 + 3


@pytest.mark.matrix
def test_a_video_and_its_sound_train_as_they_do_eagerly(tiny, tmp_path):
    (clips := tmp_path / "clips").mkdir()
    frames = [blotches((32, 32), index) for index in range(9)]
    write_sounding_clip(clips / "a.mp4", frames, 24, beeps({0: 440}, 0.5, 16_000))
    write_sounding_clip(clips / "b.mp4", frames, 24)
    settings = {"data": {"frames": [9], "prompt": "a fox"}, "steps": 4}
    model = shutil.copytree(tiny("ltx2"), tmp_path / "model")
    for config in (model / name / "config.json" for name in ("connectors", "transformer")):
        config.write_text(json.dumps(json.loads(config.read_text()) | {"rope_double_precision": False}))
    replayed, _ = compare_with_eager(model, clips, tmp_path, settings)
    assert replayed["replays"] >= 2 * 3 + 3


DROPOUT = {"lora": {"dropout": 0.3, "rank_dropout": 0.2, "module_dropout": 0.2}}
ACCUMULATING = {"batch_size": 2, "micro_batch_size": 1, "steps": 3}
SAMPLES = {"sample": {"prompts": ["a fox"], "steps": 2, "every": 3}, "ema": {"decay": 0.5}}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("flux", ACCUMULATING | DROPOUT | {"gradient_checkpointing": True, "offload": True}),
        *exhaustive(
            ("sd", {"lora": {"text_encoder": True, "max_norm": 0.01}}),
            ("sana", SAMPLES | {"steps": 8}),
            ("sana", {"dtype": "fp16", "method": "lokr", "optimizer": {"name": "sgd"}}),
            ("zimage", {"quantize": "int8", "batch_size": 2, "gradient_checkpointing": True, "offload": True}),
        ),
        *matrix(
            ("flux", {"method": "dora", "dtype": "bf16"}), ("krea", {"batch_size": 2}), ("chroma", {"batch_size": 2})
        ),
    ],
    ids=str,
)
def test_features_train_as_they_do_eagerly(name, settings, tiny, one_shape, tmp_path):
    tolerance = 1e-2 if "dtype" in settings else 1e-4
    replayed, eager = compare_with_eager(tiny(name), one_shape, tmp_path, settings, tolerance)
    assert replayed["replays"] >= 6
    assert replayed["streamed"] == eager["streamed"]


@pytest.mark.exhaustive
def test_validation_between_replayed_steps(tiny, tmp_path):
    photos = write_photos(tmp_path / "photos", [(48, 48)] * 3)
    settings = ON_DEVICE | {"steps": 12, "validation": {"count": 1, "every": 6}, "ema": {"decay": 0.5}}
    settings["data"] = {"prompt": "a fox"}
    (replayed,) = on_npus(1, replaying.train_each, tiny("sana"), photos, tmp_path, [("replayed", settings)])[0]
    on_npus(1, replaying.train_without_graphs, tiny("sana"), photos, tmp_path, [("eager", settings)], REFUSAL)
    assert replayed["recordings"] == 2 * 2 + 1  # The passes give up their memory to validation, and come back.
    assert_same_training(tmp_path / "replayed", tmp_path / "eager", tolerance=0)


@pytest.mark.exhaustive
def test_two_ranks_train_as_they_do_eagerly(tiny, two_shapes, tmp_path):
    replayed, _ = compare_with_eager(tiny("sana"), two_shapes, tmp_path, {"batch_size": 2, "steps": 4}, ranks=2)
    assert replayed["replays"] >= 2 * 2 + 3


def test_a_replayed_run_resumes_exactly(tiny, two_shapes, tmp_path):
    """The steps after the break are eager, where the unbroken run replays them."""
    settings = ON_DEVICE | DROPOUT | {"ema": {"decay": 0.5}, "schedule": {"warmup": 4}, "steps": 6}
    settings["lora"] = settings["lora"] | {"targets": ["to_v"]}
    runs = [("unbroken", settings), ("resumed", settings | {"steps": 3}), ("resumed", settings)]
    unbroken, _, resumed = on_npus(1, replaying.train_each, tiny("sana"), two_shapes, tmp_path, runs)[0]
    assert unbroken["replays"] > resumed["replays"] > 0
    assert_identical(tmp_path / "resumed", tmp_path / "unbroken")


@pytest.mark.exhaustive
def test_a_checkpoint_does_not_show_the_engine(tiny, one_shape, tmp_path):
    compare_with_eager(tiny("sana"), one_shape, tmp_path, {"steps": 3})
    replayed, eager = (
        {path.parent.name: load_file(path) for path in (tmp_path / run).glob("checkpoints/*/*/*.safetensors")}
        for run in ("replayed", "eager")
    )
    assert eager.keys() == {"optimizer", "weights"}
    torch.testing.assert_close(replayed, eager, atol=1e-3, rtol=1e-3)


@pytest.mark.exhaustive
def test_new_shapes_never_run_beside_the_graphs_memory(tiny, tmp_path):
    photos = write_photos(tmp_path / "photos", [(48, 48)] * 4 + [(100, 30)])
    settings = {"steps": 15, "seed": 2, "lr": 1e-4, "resolution": 128, "data": {"prompt": "a fox"}}
    encoding = [("encoding", ON_DEVICE | settings | {"steps": 1})]  # It fills the cache, and has a peak of its own.
    on_npus(1, replaying.train_each, tiny("sana"), photos, tmp_path, encoding)
    replayed, eager = compare_with_eager(tiny("sana"), photos, tmp_path, settings)
    assert replayed["recordings"] > 2 * 2 + 1, "no new shape came after a recording"
    assert replayed["peak"] < 1.1 * eager["peak"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("error", [REFUSAL, torch.OutOfMemoryError("no room")])
def test_a_step_that_cannot_be_recorded_runs_eagerly(error, tiny, one_shape, tmp_path):
    runs = [("failing", ON_DEVICE), ("eager", ON_DEVICE | EAGER)]
    failing, _ = on_npus(1, replaying.train_without_graphs, tiny("sana"), one_shape, tmp_path, runs, error)[0]
    assert failing["replays"] == 4  # Only the optimizer's.
    assert losses(tmp_path / "failing") == pytest.approx(losses(tmp_path / "eager"), rel=1e-4)
