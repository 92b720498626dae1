"""What a generated file holds: its format, its transparency, and a record without the user's folders."""

import base64
import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, PngImagePlugin
from safetensors.torch import save_file

import diffloom
from diffloom.generation.cutouts import inpainted_opacity, with_opacity
from diffloom.media import output_folder
from diffloom.media.encoding import read_record
from diffloom.media.output_folder import OutputFolder
from support.commands import refusal, succeed
from support.servers import adapter_folder, decoded, serving
from support.stock import difference, draw, load_stock
from support.tasks import as_task, write_image

SMALL = "--seed=1", "--size=32", "--steps=3", "--dtype=fp32"


def only_path(result):
    (image,) = result["images"]
    return Path(image["path"])


@pytest.mark.parametrize(("file_format", "suffix"), [("png", ".png"), ("jpeg", ".jpg"), ("webp", ".webp")])
def test_a_file_names_no_folder_and_like_finds_its_files(file_format, suffix, tiny, adapter, tmp_path, monkeypatch):
    private = tmp_path / "private-client"
    shutil.copytree(tiny("sd"), private / "model")
    adapter_folder(private / "loras", ink=adapter("sd"))
    write_image(private / "photo.png")
    save_file({"emb_params": torch.ones(1, 16)}, private / "word.safetensors")
    monkeypatch.chdir(tmp_path)
    files = f"--lora={private}/loras/ink.safetensors", "--image=private-client/photo.png", f"--vae={private}/model/vae"
    files += (f"--embedding={private}/word.safetensors",)
    path = only_path(
        succeed(
            "generate", private / "model", "word, fóx", *SMALL, *files, "--format", file_format, "-o", tmp_path / "a"
        )
    )
    assert (path.suffix, Image.open(path).format) == (suffix, file_format.upper())
    for encoding in ("utf-8", "utf-16-be"):
        assert "private-client".encode(encoding) not in path.read_bytes()
    if file_format != "png":
        comment = Image.open(path).getexif().get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.UserComment]
        assert comment.removeprefix(b"UNICODE\0").decode("utf-16-be").startswith("word, fóx <lora:ink:1>\nSteps: 3")

    monkeypatch.chdir(tmp_path / "a")
    again = only_path(succeed("generate", "--like", path, "-o", tmp_path / f"b/again{suffix}"))
    assert again == tmp_path / f"b/again{suffix}"
    assert succeed("compare", path.parent, again.parent)["largest_difference"] == 0
    write_image(private / "photo.png", seed=5)
    assert "has changed" in refusal("generate", "--like", path, "-o", tmp_path / "b")
    monkeypatch.setenv("DIFFLOOM_CACHE", str(tmp_path / "another-machine"))
    assert "--image" in refusal("generate", "--like", path, "-o", tmp_path / "b")


def test_no_metadata_leaves_only_pixels(tiny, wan, tmp_path):
    photo, mask = tmp_path / "photo.jpg", tmp_path / "mask.png"
    Image.new("RGB", (32, 32), "red").save(photo, comment="a red fox")
    Image.new("L", (32, 32), 255).save(mask)
    table = tmp_path / "prompts.csv"
    table.write_text("prompt,output\na red fox,a.png\na red fox,b.jpeg\na red fox,c.webp\n")
    result = diffloom.generate(
        tiny("sd"), prompt_file=table, output=tmp_path, steps=2, image=photo, mask=mask, no_metadata=True
    )
    paths = [each.path for each in result.pictures]
    assert [(each.name, Image.open(each).format) for each in paths] == [
        ("a.png", "PNG"),
        ("b.jpeg", "JPEG"),
        ("c.webp", "WEBP"),
    ]
    assert Image.open(paths[0]).info == {}
    paths.append(
        only_path(succeed("generate", wan(), "a red fox", *SMALL, "--frames=5", "--no-metadata", "-o", tmp_path))
    )
    for path in paths:
        assert not any(word in path.read_bytes() for word in (b"fox", b"diffloom", b"Exif", b"EXIF"))
    assert "no record" in refusal("generate", "--like", paths[1], "-o", tmp_path)


def test_formats_that_cannot_work_are_refused(tiny, wan, tmp_path):
    cutout = write_cutout(tmp_path / "cutout.png")
    for cause, model, *words in (
        ("cannot be mp4", tiny("sd"), "a fox", "--format=mp4", "-o", tmp_path),
        ("cannot be jpeg", wan(), "a fox", "--format=jpg", "-o", tmp_path),
        ("leave out --format", tiny("sd"), "a fox", "--format=webp", "-o", tmp_path / "fox.jpg"),
        ("transparency", tiny("sd"), "a fox", "--image", cutout, "-o", tmp_path / "fox.jpg"),
        ("too long for a JPEG", tiny("sd"), "a fox " * 5000, "-o", tmp_path / "fox.jpg"),
    ):
        assert cause in refusal("generate", model, *words)


def test_a_grid_of_webp_stills_shows_each_once(tiny, tmp_path):
    command = "generate", tiny("sd"), "a fox", *SMALL, "--vary=guidance=1,5"
    png, webp = (succeed(*command, "--format", each, "-o", tmp_path / each)["grid"] for each in ("png", "webp"))
    first, second = (np.asarray(Image.open(each).convert("L"), float) for each in (png, webp))
    assert np.abs(first - second).mean() < 4


def write_cutout(path):
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 4), np.uint8)
    pixels[..., 3] = 0
    pixels[8:24, 8:24, 3] = 255
    Image.fromarray(pixels).save(path)
    return path


def on_white(path):
    return Image.alpha_composite(Image.new("RGBA", (32, 32), "white"), Image.open(path)).convert("RGB")


def test_image_to_image_keeps_a_cutout(tiny, tmp_path):
    cutout = write_cutout(tmp_path / "cutout.png")
    expected = draw(
        as_task(load_stock(tiny("sd")), "StableDiffusionImg2ImgPipeline"), size=None, image=on_white(cutout)
    )
    command = "generate", tiny("sd"), "a red fox", *SMALL, "--image", cutout, "-o", tmp_path / "out"
    result = Image.open(only_path(succeed(*command)))
    assert difference(result.getchannel("A"), Image.open(cutout).getchannel("A")) == 0
    assert difference(result.convert("RGB"), expected) <= 2
    flat = only_path(succeed(*command, "--opaque"))
    assert Image.open(flat).mode == "RGB"
    assert difference(only_path(succeed("generate", "--like", flat, "-o", tmp_path / "out")), expected) <= 2


def test_a_translucent_rim_does_not_glow():
    rim = Image.new("RGBA", (1, 1), (200, 40, 0, 128))
    seen = Image.alpha_composite(Image.new("RGBA", (1, 1), "white"), rim)
    assert difference(with_opacity(seen, rim.getchannel("A")), rim) <= 2


def test_inpainting_leaves_no_white_patch_but_shows_what_is_new():
    # From the left: background outside the mask, background, a new object, the subject, and a hole filled in white.
    generated = Image.fromarray(np.uint8([[255, 250, 30, 255, 255]]))
    opacity, mask = (Image.fromarray(np.uint8([row])) for row in ([0, 0, 0, 255, 0], [0, 255, 255, 255, 255]))
    assert np.asarray(inpainted_opacity(generated, opacity, mask))[0].tolist() == [0, 0, 255, 255, 255]


def test_a_record_of_the_first_release_gives_its_image(tiny, adapter, tmp_path):
    """That release cut the prompt off, read a tag as words, flattened a cut-out and knew no preset."""
    lora = shutil.copy(adapter("sd"), tmp_path / "lcm-lora-sdv1-5.safetensors")
    cutout, prompt = write_cutout(tmp_path / "cutout.png"), "<lora:ink> " + "a red fox " * 20
    stock = as_task(load_stock(tiny("sd"), [(adapter("sd"), 1)]), "StableDiffusionImg2ImgPipeline")
    expected = draw(stock, prompt, size=None, image=on_white(cutout))
    record = {"version": 1, "model": str(tiny("sd")), "prompt": prompt, "seed": 1, "steps": 3, "guidance": 7.5}
    record |= {"scheduler": "DDIMScheduler", "spacing": None, "prompt_syntax": "plain", "dtype": "fp32"}
    record |= {"adapters": [{"path": str(lora), "scale": 1.0}], "task": "redraw", "strength": 0.8, "asked_size": None}
    record["inputs"] = [
        {"role": "image", "path": str(cutout), "sha256": hashlib.sha256(cutout.read_bytes()).hexdigest()}
    ]
    text = PngImagePlugin.PngInfo()
    text.add_text("diffloom", json.dumps(record))
    expected.save(path := tmp_path / "old.png", pnginfo=text)
    for _ in range(2):  # The new image's record must say all of that too.
        path = only_path(succeed("generate", "--like", path, "-o", tmp_path / "out"))
        assert difference(path, expected) <= 2


def test_a_folder_of_frames_is_whole_whenever_it_has_its_name(tmp_path, monkeypatch):
    """A kill may come between any two calls to the file system, so look at the folder after each."""
    seen = []

    def watched(call):
        def run(*args, **kwargs):
            call(*args, **kwargs)
            seen.extend(len(list(each.iterdir())) for each in tmp_path.glob("out/[!.]*"))

        return run

    for name in ("mkdir", "rename", "replace", "fsync"):
        monkeypatch.setattr(os, name, watched(getattr(os, name)))
    first, second = OutputFolder(tmp_path / "out"), OutputFolder(tmp_path / "out")
    names = [folder.add([b"a", b"b", b"c"], "").name for folder in (first, second, first)]
    assert (names, set(seen)) == (["00000", "00001", "00002"], {3})
    assert len(list((tmp_path / "out").iterdir())) == 3


def test_rows_that_share_a_name_try_each_number_once(tmp_path, monkeypatch):
    tried, publish = [], output_folder._publish
    monkeypatch.setattr(output_folder, "_publish", lambda *paths: tried.append(paths) or publish(*paths))
    (tmp_path / "fox-2.png").touch()
    folder = OutputFolder(tmp_path)
    names = [folder.add(b"", ".png", "fox").name for _ in range(20)]
    assert (names[:2], len(tried)) == (["fox.png", "fox-3.png"], 21)


@pytest.mark.slow
def test_the_server_s_files(tiny, adapter, tmp_path):
    loras = adapter_folder(tmp_path / "private-client", ink=adapter("sd"))
    cutout = write_cutout(tmp_path / "cutout.png")
    with serving(tiny("sd"), "--loras", loras, "--steps=3", "--size=32") as server:
        content = base64.b64decode(
            server.post(lora=[{"name": "ink"}], output_format="jpeg").json()["data"][0]["b64_json"]
        )
        assert b"private-client" not in content
        (served := tmp_path / "served.jpg").write_bytes(content)
        again = only_path(succeed("generate", "--like", served, "-o", tmp_path / "again.png"))
        assert read_record(again)["identities"] == read_record(served)["identities"]
        hires = {"enable_hr": True, "hr_resize_x": 64, "hr_resize_y": 48, "denoising_strength": 0.5}
        cropped = server.http.post("/sdapi/v1/txt2img", json=hires).json()["images"][0]
        (served := tmp_path / "cropped.png").write_bytes(base64.b64decode(cropped))
        for model in ((), (server.url,)):
            assert difference(only_path(succeed("generate", *model, "--like", served, "-o", tmp_path)), served) <= 2
        remote = only_path(succeed("generate", server.url, "a fox", "--image", cutout, "--format=webp", "-o", tmp_path))
        assert difference(Image.open(remote).getchannel("A"), Image.open(cutout).getchannel("A")) == 0
        assert read_record(remote)["inputs"][0]["path"] == "cutout.png"
    with serving(tiny("sd"), "--no-metadata", "--steps=2", "--size=32") as server:
        assert server.image().info == {}
        assert decoded(server.http.post("/sdapi/v1/txt2img", json={}).json()["images"][0]).info == {}
        assert Image.open(only_path(succeed("generate", server.url, "a fox", "-o", tmp_path))).info == {}
