"""Starting training runs and reading what they leave."""

import functools
import json

from safetensors.torch import load_file

import diffloom
from diffloom.io.manifests import write_manifest
from diffloom.io.versions import StoredFormat
from diffloom.training.config import with_value
from support.ranks import Ranks

ADAPTER = "pytorch_lora_weights.safetensors"
SMALL = {"steps": 4, "resolution": 32, "batch_size": 2, "lr": 1e-2, "dtype": "fp32", "device": "cpu"}
# Every source of randomness and state is on. Five images in batches of three leave an uneven last one.
EVERYTHING = SMALL | {
    "steps": 6,
    "batch_size": 3,
    "data": {"flip": True, "crop": "random", "crop_positions": 2, "caption_dropout": 0.3},
    "schedule": {"warmup": 2},
    "ema": {"decay": 0.9},
    "checkpoint": {"every": 2},
    "max_grad_norm": 0.05,
}


def train(model, data, run, /, **settings):
    return diffloom.train(model, data, run, **SMALL | settings)


def start_training(ranks, model, data, run, /, **settings):
    return Ranks(ranks, functools.partial(diffloom.train, model, data, run, **SMALL | settings))


def train_on(ranks, model, data, run, /, **settings):
    return start_training(ranks, model, data, run, **settings).results()[0]


def metrics(run):
    path = run / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def losses(run):
    return [row["loss"] for row in metrics(run)]


def weights(run):
    """The finished adapter's tensors, or the denoiser's."""
    paths = [*run.glob(ADAPTER), *run.glob("model/unet/*.safetensors"), *run.glob("model/transformer/*.safetensors")]
    assert paths
    return {key: tensor for path in paths for key, tensor in load_file(path).items()}


def rewrite_as_version_1(run, changes=None, without=()):
    """Make the newest checkpoint look as if an earlier release had written it, with other settings or fewer."""
    path = max(run.glob("checkpoints/*/state.json"))
    state = json.loads(path.read_text())
    flat = {key: value for key, value in (state["settings"] | (changes or {})).items() if key not in without}
    nested = functools.reduce(lambda outer, item: with_value(outer, *item), flat.items(), {})
    kept = {key: state[key] for key in ("step", "model", "data", "loss_scale", "optimizer", "files")}
    write_manifest(path, StoredFormat(), kept | {"settings": nested})


def assert_identical(run, unbroken):
    assert [row["step"] for row in metrics(run)] == [row["step"] for row in metrics(unbroken)]
    assert losses(run) == losses(unbroken)
    ours, theirs = weights(run), weights(unbroken)
    assert ours.keys() == theirs.keys()
    assert all(ours[key].equal(theirs[key]) for key in ours)
