"""A family with a second stream of latents, whose autoencoder is loaded, placed and planned like the first."""

import shutil
from dataclasses import dataclass, replace

import diffusers
import pytest
import torch

import diffloom
from diffloom import spec
from diffloom.assembly.model import Model
from diffloom.errors import InputError
from diffloom.families import FAMILIES
from diffloom.families.shared import seeded
from diffloom.io.storage import read_json, write_json
from diffloom.options import ModelChoice


class SoundPipeline(diffusers.SanaPipeline):
    def __init__(self, tokenizer, text_encoder, vae, transformer, scheduler, audio_vae):
        super().__init__(tokenizer, text_encoder, vae, transformer, scheduler)
        self.register_modules(audio_vae=audio_vae)


@dataclass
class Spectrogram:
    channels: int = 3
    length: int = 2

    def shape(self, width, height, frames=None):
        return 1, self.channels, self.length, 2


def with_sound(space):
    sana = FAMILIES["sana"]
    audio_vae = replace(spec.SHIFTED_VAE, name="audio_vae", stream="audio", latent_space=lambda source: space)
    pipelines = replace(sana.pipelines, classes={"": {"text": "SoundPipeline"}}, find_class=lambda name: SoundPipeline)
    return replace(sana, title="Sound", components=(*sana.components, audio_vae), pipelines=pipelines)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A model without sound, and the same with it."""
    silent = tmp_path_factory.mktemp("streams") / "silent"
    seeded.save_tiny_pipeline(FAMILIES["sana"], silent)
    sound = shutil.copytree(silent, silent.with_name("sound"))
    diffusers.AutoencoderKL(latent_channels=3, block_out_channels=(256,)).save_pretrained(sound / "audio_vae")
    changes = {"_class_name": "SoundPipeline", "audio_vae": ["diffusers", "AutoencoderKL"]}
    write_json(sound / "model_index.json", read_json(sound / "model_index.json") | changes)
    return str(silent), str(sound)


@pytest.fixture
def space(monkeypatch):
    space = Spectrogram()
    monkeypatch.setitem(FAMILIES, "sound", with_sound(space))
    return space


def test_each_stream_names_its_autoencoder():
    family = with_sound(Spectrogram())
    autoencoders = {name: stream.autoencoder for name, stream in family.streams.items()}
    assert autoencoders == {"image": "vae", "audio": "audio_vae"}
    assert family.streams["image"].latent_space is family.latent_space
    assert "audio_vae" in family.required
    assert list(FAMILIES["wan"].streams) == ["video"]


@pytest.mark.parametrize(
    "fields", [{"stream": "audio"}, {"latent_space": lambda source: Spectrogram()}], ids=["no space", "no name"]
)
def test_a_further_autoencoder_needs_a_stream_of_its_own(fields):
    sana = FAMILIES["sana"]
    with pytest.raises(ValueError, match="needs a stream and a latent_space"):
        replace(sana, components=(*sana.components, replace(spec.SHIFTED_VAE, name="audio_vae", **fields)))


def test_the_second_autoencoder_is_loaded_and_takes_any_dtype(folders, space):
    pipeline = diffloom.load(folders[1], dtype="bf16", vae_tiling=True)
    stock = diffusers.AutoencoderKL.from_pretrained(folders[1], subfolder="audio_vae").to(torch.bfloat16)
    latents = torch.randn(space.shape(32, 32))
    decoded = pipeline.audio_vae.decode(latents).sample
    assert decoded.dtype == torch.bfloat16
    torch.testing.assert_close(decoded, stock.decode(latents.bfloat16()).sample, atol=0.05, rtol=0.05)
    assert pipeline.vae.use_tiling
    assert not pipeline.audio_vae.use_tiling


def test_the_second_autoencoder_must_suit_its_stream(folders, space):
    space.channels = 5
    with pytest.raises(InputError, match=r"5 latent channels.*audio_vae"):
        Model.open(ModelChoice(folders[1]))


def test_the_planner_counts_its_weights_and_its_decoding(folders, space):
    def peak(folder):
        return max(diffloom.plan(folder, dtype="fp32", tflops=1).peak_bytes)

    weights = 4 * diffusers.AutoencoderKL.from_pretrained(folders[1], subfolder="audio_vae").num_parameters()
    silent = peak(folders[0])
    short = peak(folders[1])
    space.length = 4096
    assert short - silent >= weights
    assert peak(folders[1]) - short >= 4 * 256 * 2 * space.length
