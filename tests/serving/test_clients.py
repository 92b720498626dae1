"""Requests as A1111's and OpenAI's clients send them, for each family."""

import base64
import io
import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageDraw, PngImagePlugin

from support.datasets import blotches, encoded
from support.marks import WITH_TWO_BRANCHES, sampled
from support.servers import adapter_folder, decoded, record_of, serving
from support.stock import difference, draw, load_stock

pytestmark = pytest.mark.slow
SIZE = 32, 32
PHOTO = blotches(SIZE, 0)
BLOB = Image.new("L", SIZE)
ImageDraw.Draw(BLOB).ellipse((6, 6, 26, 26), fill=255)


def text_of(image):
    return base64.b64encode(encoded(image)).decode()


def a1111(server, route="txt2img", **fields):
    body = {"prompt": "a red fox", "seed": 1, "steps": 3, "width": 32, "height": 32} | fields
    response = server.http.post(f"/sdapi/v1/{route}", json=body)
    assert response.status_code == 200, (fields, response.text)
    return decoded(response.json()["images"][0]), json.loads(response.json()["info"])


def check_the_product_of_lists(server):
    samplers = [each["name"] for each in server.http.get("/sdapi/v1/samplers").json()]
    schedules = [each["label"] for each in server.http.get("/sdapi/v1/schedulers").json()]
    model = server.http.get("/v1/models").json()["data"][0]
    small = {"steps": 4 if "PLMS" in samplers else 2, "denoising_strength": 0.9, "prompt": "a"}
    images = {"redraw": {"init_images": [text_of(PHOTO)]}}
    images["inpaint"] = images["redraw"] | {"mask": text_of(BLOB)}

    def scheduler_of(pair):
        return record_of(a1111(server, sampler_name=pair[0], scheduler=pair[1], cfg_scale=1, **small)[0])["scheduler"]

    def redraw(case):
        (sampler, schedule), task = case
        a1111(server, "img2img", sampler_name=sampler, scheduler=schedule, cfg_scale=1, **small | images[task])

    with ThreadPoolExecutor(8) as pool:
        pairs = list(itertools.product(samplers, schedules))
        distinct = dict(zip(pool.map(scheduler_of, pairs), pairs, strict=True))
        assert sorted(distinct) == sorted(model["schedulers"])
        list(pool.map(redraw, itertools.product(distinct.values(), images.keys() & model["tasks"])))


@sampled("flux", "zimage", among=WITH_TWO_BRANCHES)
def test_guidance_means_what_it_does_for_a1111_and_all_that_is_listed_works(family, tiny):
    stock, negative = load_stock(tiny(family)), {"negative_prompt": "blurry"}
    if family == "flux":
        off, on = {"guidance_scale": 2.5}, {"guidance_scale": 2.5, "true_cfg_scale": 4, **negative}
    else:
        less = family in ("zimage", "krea")
        off, on = {"guidance_scale": 1 - less}, {"guidance_scale": 4 - less, **negative}
    with serving(tiny(family), "--size=32") as server:
        for scale, expected in ((1, off), (4, on)):
            image, info = a1111(server, cfg_scale=scale, distilled_cfg_scale=2.5, **negative)
            assert difference(image, draw(stock, **expected)) <= 1
            assert (info["cfg_scale"], "negative prompt" in str(info["notes"])) == (scale, scale == 1)
            assert info["infotexts"] == [image.info["parameters"]]
            assert f"CFG scale: {scale}.0, " + "Distilled CFG Scale: 2.5" * (family == "flux") in info["infotexts"][0]
        if family != "sdxl":  # It has the same long lists as SD.
            check_the_product_of_lists(server)


@pytest.fixture(scope="module")
def server(tiny, adapter, tmp_path_factory):
    folder = adapter_folder(tmp_path_factory.mktemp("loras"), ink=adapter("sd"), other=adapter("flux"))
    (folder / "damaged.safetensors").write_bytes(b"not tensors")
    with serving(tiny("sd"), "--loras", folder, "--size=32", "--steps=3") as running:
        running.loras = folder
        yield running


def test_a_pngs_text_asks_for_the_same_image_again(server):
    for sampler, schedule in (("DPM++ 2M", "Automatic"), ("DPM++ 2M", "Uniform"), ("Euler a", "Karras")):
        image, _ = a1111(
            server, prompt="a fox <lora:ink:0:0.5>", negative_prompt="a, b", sampler_name=sampler, scheduler=schedule
        )
        image.save(buffer := io.BytesIO(), "JPEG", exif=comment(image.info["parameters"]))
        body = {"image": "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()}
        read = server.http.post("/sdapi/v1/png-info", json=body).json()["parameters"]
        names = {"prompt": "Prompt", "negative_prompt": "Negative prompt", "sampler_name": "Sampler", "width": "Size-1"}
        names |= {"scheduler": "Schedule type", "cfg_scale": "CFG scale", "seed": "Seed"}
        assert difference(a1111(server, **{ours: read[theirs] for ours, theirs in names.items()})[0], image) <= 1
        assert read["Schedule type"] == schedule.replace("Automatic", "Karras")
    assert server.http.get("/sdapi/v1/embeddings").json() == {"loaded": {}, "skipped": {}}


def test_png_info_refuses_texts_that_unpack_to_megabytes(server):
    texts = PngImagePlugin.PngInfo()
    for name in "ab":
        texts.add_text(name, "x" * 10**6, zip=True)
    PHOTO.save(buffer := io.BytesIO(), "PNG", pnginfo=texts)
    response = server.http.post("/sdapi/v1/png-info", json={"image": base64.b64encode(buffer.getvalue()).decode()})
    assert (response.status_code, "characters" in response.text) == (400, True)


def comment(text):
    exif = Image.Exif()
    exif.get_ifd(0x8769)[0x9286] = b"UNICODE\0" + text.encode("utf-16-be")
    return exif


def edit(server, *images, **fields):
    files = [("image[]", encoded(each)) for each in images]
    response = server.http.post("/v1/images/edits", data={"prompt": "a fox", "seed": 1} | fields, files=files)
    assert response.status_code == 200, response.text
    return decoded(response.json()["data"][0]["b64_json"]), response.json()["notes"]


def test_strokes_sprites_and_a_chats_second_edit(server):
    (strokes := Image.new("RGBA", SIZE, "red")).putalpha(BLOB)
    image, _ = a1111(server, "img2img", init_images=[text_of(PHOTO)], mask=text_of(strokes), mask_blur=0)
    is_blob, before = np.asarray(BLOB) > 0, np.asarray(PHOTO)
    changed = (np.asarray(image) != before).any(-1)
    assert (changed[is_blob].mean() > 0.9, changed[~is_blob].any()) == (True, False)

    (sprite := PHOTO.copy()).putalpha(BLOB)
    result = np.asarray(edit(server, sprite)[0])
    assert (result[..., 3] == np.asarray(BLOB)).all()
    assert (result[is_blob][:, :3] != before[is_blob]).any(-1).mean() > 0.9
    filled = np.asarray(edit(server, sprite, background="opaque")[0])
    assert (filled.shape[-1], (filled[is_blob] == before[is_blob]).all()) == (3, True)

    image, notes = edit(server, PHOTO, blotches(SIZE, 1))
    assert (difference(image, edit(server, PHOTO)[0]), "only the first" in notes[0]) == (0, True)


def test_adapters_by_mark_and_only_usable_ones_are_listed(server, tiny, adapter):
    expected = server.image(seed=1, lora=[{"name": "ink", "scale": 0.5}])
    assert difference(server.image(prompt="a fox <lora:ink:0.5>", seed=1), expected) == 0
    assert difference(server.image(prompt="a fox <lora:ink:0.5>", seed=1, prompt_syntax="plain"), expected) == 0
    assert [each["id"] for each in server.http.get("/v1/models").json()["data"]][1:] == ["ink"]
    for name, message in (("other", "does not fit"), ("damaged", "damaged")):
        response = server.post(model=name)
        assert (response.status_code, message in response.text, str(server.loras) in response.text) == (
            400,
            True,
            False,
        )


def test_a_body_of_many_values_is_refused_unparsed(server):
    body = {"prompt": "a fox"} | dict.fromkeys(map(str, range(50_000)), 0)
    for route in ("/v1/images/generations", "/sdapi/v1/txt2img"):
        response = server.http.post(route, json=body)
        assert (response.status_code, "values" in response.text) == (400, True)


@pytest.mark.parametrize("name", ["sd", pytest.param("qwen", marks=pytest.mark.matrix)])
def test_a_server_split_by_branch_draws_without_guidance(name, tiny):
    with serving(tiny(name), "--split=cfg=2", "--size=32", ranks=2) as split:
        assert difference(a1111(split, cfg_scale=1)[0], draw(load_stock(tiny(name)), guidance_scale=1)) <= 1
