"""Bad input exits 2 with its cause, before any weight is loaded and with nothing written."""

import json
import shutil

import pytest
import torch

import diffloom
from diffloom.assembly.model import Model
from diffloom.assembly.validation import check_sampling, check_split
from diffloom.options import ModelChoice, Split
from diffloom.spec import Sampling
from diffloom.weights import files
from diffloom.weights.networks import empty_network
from support.commands import invoke, refusal


@pytest.fixture
def refused(tmp_path, monkeypatch):
    def run(*words):
        with monkeypatch.context() as patch:
            patch.setattr(files, "read_tensor", None)
            patch.setattr("diffloom.assembly.builder.load_by_library", None)
            message = refusal(*words, "-o", tmp_path / "out")
        assert not (tmp_path / "out").exists()
        return message

    return run


@pytest.mark.parametrize(
    ("name", "option", "message"),
    [
        ("sd", "--dtype=fp8", "--dtype is 'fp8'; choose from auto, fp32"),
        ("sd", "--device=npu", "'npu' is not available"),
        ("sd", "--size=30x64", "use 32x64"),
        ("sd", "--size=big", "is not a size"),
        ("sd", "--steps=0", "--steps is 0"),
        ("sd", "--guidance=nan", "--guidance is nan"),
        ("sd", "--lora=absent.safetensors:0.5", "absent.safetensors does not exist"),
        ("sd", "--variant=fp16", "no 'fp16' variant"),
        ("sd", "--prompts=absent.txt", "absent.txt cannot be read"),
        ("sd", "--split=pipeline=2", "unknown split axis 'pipeline'"),
        ("sd", "--split=tensor=0", "whole degree"),
        ("sd", "--cuts=mid_block.resnets.0", "use stages=2"),
        ("sd", "--scheduler=lcm --steps=60", "cannot run 60 steps"),
        ("sd", "--scheduler=pndm --steps=1000", "cannot run 1000 steps"),
        ("sd", "--lora=~nobody-at-all/a.safetensors", "does not exist"),
        ("sd", "--timeout=1e15", "--timeout is"),
        ("flux", "--guidance-rescale=0.5", "--guidance-rescale"),
        ("sd", "--guidance-2=3", "does not take --guidance-2"),
        ("flux", "--scheduler=pndm", "has no scheduler 'pndm'"),
        ("flux", "--negative=blurry", "only with --true-cfg"),
    ],
)
def test_generate_options(name, option, message, refused, tiny):
    assert message in refused("generate", tiny(name), "a fox", *option.split())


@pytest.mark.parametrize(
    ("name", "word", "message"),
    [
        ("sd", "lora.rnak=4", "lora.rank"),
        ("sd", "dtype=int8", "dtype is 'int8'; choose from auto"),
        ("sd", "lora.targets=[to_qq]", "try to_q"),
        ("sd", "optimizer.name=absent.Optimizer", "cannot be imported"),
        ("sd", "optimizer.args.bets=1", "bets"),
        ("sd", "validation.count=5", "hold out fewer"),
        ("sana", "lora.text_encoder=true", "no text encoder that can be trained"),
        ("flux", "min_snr_gamma=5", "not for flow-matching models"),
    ],
)
def test_train_settings(name, word, message, refused, tiny, photos):
    assert message in refused("train", tiny(name), photos, word)


def test_missing_and_empty_paths(refused, tiny, tmp_path):
    (empty := tmp_path / "empty").mkdir()
    assert "absent' does not exist" in refused("generate", tmp_path / "absent", "a fox")
    assert "unset HF_HUB_OFFLINE" in refused("generate", "owner/absent", "a fox")
    assert "model_index.json" in refused("generate", empty, "a fox")
    assert "no prompt; give one, or a file of them with --prompts" in refused("generate", tiny("sd"))
    assert "absent' does not exist" in refused("train", tiny("sd"), tmp_path / "absent")
    assert "holds no images" in refused("train", tiny("sd"), empty)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


WEIGHTS = "unet/diffusion_pytorch_model.safetensors"
DAMAGE = {
    "KandinskyPipeline, which has no family": lambda m: edit(m / "model_index.json", _class_name="KandinskyPipeline"),
    "never run": lambda m: edit(m / "model_index.json", unet=["my_unet", "MyUNet"]),
    f"{WEIGHTS} is cut off": lambda m: (m / WEIGHTS).write_bytes((m / WEIGHTS).read_bytes()[:-9]),
    "model.safetensors is cut off": lambda m: (m / "text_encoder/model.safetensors").write_bytes(b""),
    "Git LFS pointer": lambda m: (m / WEIGHTS).write_text("version https://git-lfs.github.com/spec/v1\n"),
    "is a pickle": lambda m: torch.save({}, m / WEIGHTS),
    "only pickled weights": lambda m: (m / WEIGHTS).rename(m / "unet/diffusion_pytorch_model.bin"),
    "come from different models": lambda m: edit(m / "unet/config.json", cross_attention_dim=8),
    "do not fit its config.json": lambda m: edit(m / "unet/config.json", layers_per_block=2),
    "for a task that diffloom does not have": lambda m: edit(m / "unet/config.json", in_channels=8),
    "not readable JSON": lambda m: (m / "scheduler/scheduler_config.json").write_text("{"),
    "tokenizer is missing": lambda m: shutil.rmtree(m / "tokenizer"),
    "tokenizer is damaged": lambda m: (m / "tokenizer/tokenizer.json").write_text("{"),
    "has no vocabulary": lambda m: (m / "tokenizer/tokenizer.json").unlink(),
    "has no text_encoder": lambda m: edit(m / "model_index.json", text_encoder=[None, None]),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damaged_models(message, refused, tiny, photos, tmp_path):
    model = shutil.copytree(tiny("sd"), tmp_path / "model")
    DAMAGE[message](model)
    assert message in refused("generate", model, "a fox")
    assert message in refused("train", model, photos)


@pytest.mark.parametrize(
    ("name", "other", "message"),
    [
        ("sd", "flux", "seems to be a LoRA for FLUX.1"),
        ("flux", "sana", "seems to be a LoRA for Sana"),
        ("sd", "sdxl", "seems to be a LoRA for SDXL"),
    ],
)
def test_an_adapter_for_another_model(name, other, message, refused, tiny, adapter):
    assert message in refused("generate", tiny(name), "a fox", "--lora", adapter(other))


def test_other_files_are_not_adapters_and_other_folders_not_runs(refused, tiny, photos, tmp_path):
    assert "seems to be a checkpoint" in refused("generate", tiny("sd"), "a fox", "--lora", tiny("sd") / WEIGHTS)
    (mine := tmp_path / "pytorch_lora_weights.safetensors").write_text("mine")
    assert "not a diffloom run" in refusal("train", tiny("sd"), photos, "-o", tmp_path)
    assert "is a file" in refusal("generate", tiny("sd"), "a fox", "-o", mine)
    assert mine.read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "split", "reason", "nearest"),
    [
        ("sd", "sequence=2", "cannot be split along the sequence axis", "tensor=2"),
        ("sd", "cfg=4", "two guidance branches", "cfg=2,tensor=2"),
        ("flux", "tensor=6", "at most 5 attention heads", "tensor=5"),
        ("flux", "tensor=2,sequence=3", "cannot exceed", "sequence=2,tensor=2"),
        ("sana", "stages=5", "has 4 layers", "stages=4"),
    ],
)
def test_impossible_splits_name_the_nearest_that_works(name, split, reason, nearest, tiny):
    model = Model.open(ModelChoice(str(tiny(name))))
    denoiser = empty_network(model.source, model.family.denoiser.name)
    with pytest.raises(diffloom.InputError, match=f"{reason}.*nearest that can is {nearest}$"):
        check_split(model, denoiser, Split.parse(split), ())
    check_split(model, denoiser, Split.parse(nearest), ())


def test_a_vae_that_does_not_fit_its_config(refused, tiny, tmp_path):
    model = shutil.copytree(tiny("sd"), tmp_path / "model")
    edit(model / "vae/config.json", block_out_channels=[8, 8, 32])
    assert "come from different models" in refused("generate", model, "a fox")


def test_an_image_too_small_for_the_sequence_axis(tiny):
    model = Model.open(ModelChoice(str(tiny("sana"))))
    check_sampling(model, Split(sequence=4), Sampling(64, 32))
    with pytest.raises(diffloom.InputError, match="nearest that can is sequence=4"):
        check_sampling(model, Split(sequence=5), Sampling(64, 32))


def test_a_run_cannot_share_its_datasets_folder(tiny, photos):
    assert "dataset's own folder" in refusal("train", tiny("sd"), photos, "-o", photos)


def test_the_python_api_refuses_too(tiny):
    with pytest.raises(diffloom.InputError, match="torchrun --nproc-per-node 2"):
        diffloom.load(tiny("flux"), split="tensor=2")
    with pytest.raises(diffloom.InputError, match="try dtype"):
        diffloom.load(tiny("flux"), torch_dtype=torch.float32)


def test_other_failures_exit_1_and_show_a_traceback_on_request(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("diffloom.assembly.builder.NetworkBuilder.fill", lambda *arguments: 1 / 0)
    plain, debugged = (invoke("generate", tiny("sd"), "a fox", "-o", tmp_path, *flag) for flag in ([], ["--debug"]))
    assert (plain.exit_code, "ZeroDivisionError" in plain.stderr, "Traceback" in plain.stderr) == (1, True, False)
    assert "Traceback" in debugged.stderr
