"""The hints for users who type another trainer's option where a setting belongs."""

import pytest

from diffloom.interop.trainers.datasets.options import SIMILAR_SETTINGS
from diffloom.interop.trainers.hints import hint_for
from diffloom.interop.trainers.options import OPTIONS
from diffloom.training.config import read_settings

SETTINGS = read_settings(None, {}).flat()


def test_every_option_names_a_setting_that_exists():
    named = {option.setting for option in OPTIONS.values()} | set(SIMILAR_SETTINGS.values())
    assert named - SETTINGS.keys() == {"model", "dataset", "output", "vae"}


@pytest.mark.parametrize(
    ("key", "hint"),
    [
        ("network_dim", "use lora.rank,"),
        ("linear", "use lora.rank,"),
        ("train.steps", "use steps,"),
        ("num_repeats", "use data.repeats,"),
        ("flip_aug", "use data.flip,"),
        ("guidance_scale", "use embedded_guidance or sample.guidance,"),
        ("pretrained_model_name_or_path", "use MODEL,"),
        ("blocks_to_swap", "set offload"),
        ("bucket_no_upscale", "use data.enlarge=false,"),
        ("network_train_unet_only", "use lora.text_encoder=false,"),
        ("gradient_accumulation", "with a smaller micro_batch_size"),
        ("block_dims", "use lora.ranks,"),
        ("caption_extension", "leave it out"),
        ("resume", "the same command again"),
    ],
)
def test_their_option_is_answered_with_what_to_use(key, hint):
    assert hint in str(hint_for(key, SETTINGS))


@pytest.mark.parametrize("key", ["lora.steps", "fps", "epoch", "lora.rnak"])
def test_a_slip_in_one_of_our_settings_gets_no_such_hint(key):
    assert hint_for(key, SETTINGS) is None
