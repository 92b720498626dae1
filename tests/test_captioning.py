"""`diffloom caption`: which files it writes, with a stand-in, and what it writes, with real models."""

import numpy as np
import pytest
import skimage.data
import torch
import transformers
from PIL import Image

import diffloom
from diffloom.captioning import captioner
from diffloom.cli.caption import caption as command
from diffloom.commands.caption import DEFAULT_MODEL
from diffloom.data.files import File
from diffloom.data.videos import spaced_frames
from support.clips import write_clip
from support.commands import invoke, refusal, succeed
from support.datasets import blotches
from support.hub import download


@pytest.fixture
def asked(monkeypatch):
    """The batches that a stand-in for the model has been given. It names each image's width."""
    batches = []

    class StandIn:
        def __init__(self, *_):
            pass

        def describe(self, batch, most_tokens, side):
            batches.append(batch)
            if any(images[0].width == 13 for images, _ in batch):
                raise KeyboardInterrupt
            return [f"{len(images)} of {images[0].width}" for images, _ in batch]

    monkeypatch.setattr(captioner, "Captioner", StandIn)
    return batches


def write(folder, **files):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        blotches((content, 16), 0).save(path) if isinstance(content, int) else path.write_text(content)
    return folder


def captions(folder):
    return {each["image"]: each["caption"] for each in succeed("data", folder)["samples"]}


def test_only_missing_captions_are_written(asked, tmp_path):
    files = {
        "a.png": 20,
        "b.png": 21,
        "b.txt": "mine",
        "c.jpg": 22,
        "c.caption": "also mine",
        "d.png": 23,
        "d.txt": " ",
    }
    files |= {"twin.png": 24, "twin.jpg": 25, "10_fox/e.png": 26, "a_mask.png": 20, "broken.png": "no image"}
    folder = write(tmp_path / "photos", **files)
    assert "diffloom caption" in invoke("data", folder).stdout
    result = succeed("caption", folder, "--trigger", "sks", "--prompt", "Say it.", "--batch-size", 2)
    assert (len(result["captions"]), result["kept"]) == (5, 2)
    assert ["broken.png" in each for each in result["problems"]] == [True]
    assert captions(folder) == {
        "a.png": "sks, 1 of 20",
        "b.png": "mine",
        "c.jpg": "also mine",
        "d.png": "sks, 1 of 23",
        "twin.png": "sks, 1 of 24",
        "twin.jpg": "sks, 1 of 25",
        "10_fox/e.png": "sks, 1 of 26",
    }
    assert {prompt for batch in asked for _, prompt in batch} == {"Say it."}
    assert max(map(len, asked)) == 2
    assert not diffloom.caption(folder).captions


def test_a_caption_in_a_table_is_never_contradicted(asked, tmp_path):
    folder = write(tmp_path / "photos", **{"a.png": 20, "b.png": 21, "metadata.csv": "file_name,text\na.png,listed\n"})
    assert list(diffloom.caption(folder, overwrite=True).captions) == [folder / "b.txt"]
    assert captions(folder) == {"a.png": "listed", "b.png": "1 of 21"}


def test_overwriting_goes_on_where_it_stopped(asked, tmp_path):
    files = {"a.png": 20, "b.png": 13, "c.png": 22, "a.txt": "old", "b.txt": "old", "c.caption": "old"}
    folder = write(tmp_path / "photos", **files)
    with pytest.raises(KeyboardInterrupt):
        diffloom.caption(folder, overwrite=True, batch_size=1)
    write(folder, **{"b.png": 21})
    assert {path.name for path in diffloom.caption(folder, overwrite=True).captions} == {"b.txt", "c.caption"}
    assert captions(folder) == {"a.png": "1 of 20", "b.png": "1 of 21", "c.png": "1 of 22"}
    assert len(diffloom.caption(folder, overwrite=True).captions) == 3


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_caption_that_is_written_meanwhile_stays(overwrite, asked, tmp_path, monkeypatch):
    folder = write(tmp_path / "photos", **{"a.png": 20, "b.png": 21, "b.txt": " ", "c.png": 22, "d.png": 23})
    describe = captioner.Captioner.describe

    def describe_while_someone_types(*arguments):
        write(folder, **{"a.txt": "mine", "b.txt": "mine", "c.caption": "mine"})
        return describe(*arguments)

    monkeypatch.setattr(captioner.Captioner, "describe", describe_while_someone_types)
    result = diffloom.caption(folder, overwrite=overwrite)
    assert (list(result.captions), result.kept) == ([folder / "d.txt"], 3)
    assert captions(folder) == {"a.png": "mine", "b.png": "mine", "c.png": "mine", "d.png": "1 of 23"}


def test_clips_are_described_by_their_frames(asked, tmp_path):
    greys = [Image.new("RGB", (48, 32), (level,) * 3) for level in range(0, 250, 25)]
    write_clip(tmp_path / "upright.mov", greys, rotation=90)
    write_clip(tmp_path / "web.webm", greys[:2], codec="libvpx-vp9")
    (tmp_path / "cut.mp4").write_bytes((tmp_path / "upright.mov").read_bytes()[:200])
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile web.webm\n")
    result = diffloom.caption(tmp_path)
    assert {path.name: text for path, text in result.captions.items()} == {
        "upright.txt": "4 of 32",
        "web.txt": "2 of 48",
    }
    assert [each.split()[0] for each in result.problems] == ["cut.mp4", "list.mp4"]
    frames = spaced_frames(File("", str(tmp_path / "upright.mov")), 4)
    assert [np.mean(each) for each in frames] == pytest.approx([0, 75, 150, 225], abs=4)


def test_bad_input_is_refused(tiny, tmp_path):
    folder = write(tmp_path / "photos", **{"a.png": 20})
    assert "not a folder" in refusal("caption", folder / "a.png")
    assert "no images or videos" in refusal("caption", tmp_path / "cache")
    assert "--batch-size is 0" in refusal("caption", folder, "--batch-size", 0)
    assert "not a vision-language model" in refusal("caption", folder, "--model", tiny("sd") / "text_encoder")
    assert not list(folder.glob("*.txt"))
    assert DEFAULT_MODEL in next(each.help for each in command.params if each.name == "model")


def test_the_default_models_architecture_runs_without_torchvision(tiny, tmp_path):
    """Its weights cannot be downloaded in CI. A batch must not change a caption, whatever the images' sizes."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny("qwen") / "tokenizer")
    marks = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    tokenizer.add_special_tokens({"additional_special_tokens": marks})
    names = "image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    text = {"vocab_size": len(tokenizer), "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "rope_parameters": rope}
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    config = transformers.Qwen3VLConfig(
        text_config=text | {"initializer_range": 0.5},
        vision_config=vision | {"deepstack_visual_indexes": [0]},
        **dict(zip(names, tokenizer.convert_tokens_to_ids(marks), strict=True)),
    )
    torch.manual_seed(0)
    transformers.Qwen3VLForConditionalGeneration(config).save_pretrained(model := tmp_path / "model")
    transformers.Qwen2VLImageProcessor(patch_size=16).save_pretrained(model)
    image = "<|vision_start|><|image_pad|><|vision_end|>"
    tokenizer.chat_template = "{% for part in messages[0].content %}{{ part.text or '" + image + "' }}{% endfor %}"
    tokenizer.save_pretrained(model)
    folder, options = write(tmp_path / "photos", **{"a.png": 40, "b.png": 300}), {"model": model, "dtype": "fp32"}
    together = diffloom.caption(folder, max_tokens=6, **options).captions
    assert len(set(together.values())) == 2
    assert diffloom.caption(folder, max_tokens=6, batch_size=1, overwrite=True, **options).captions == together


@pytest.mark.exhaustive
def test_a_published_model_says_what_it_says_in_transformers(tmp_path):
    model = download("HuggingFaceTB/SmolVLM-256M-Instruct", (), "520 MB")
    photo = Image.fromarray(skimage.data.coffee()).crop((0, 120, 600, 260))  # A strip makes only five tiles.
    photo.save(tmp_path / "cup.png")
    result = diffloom.caption(tmp_path, model=model, prompt="What is this?", dtype="fp32", max_tokens=12)
    (ours,) = result.captions.values()

    processor = transformers.AutoProcessor.from_pretrained(model)
    stock = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is this?"}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=text, images=[photo], return_tensors="pt")
    tokens = stock.generate(**inputs, max_new_tokens=12, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    assert processor.decode(tokens, skip_special_tokens=True).strip().startswith(ours)
    assert "coffee" in ours.lower() or "cup" in ours.lower()
