"""The defaults and the forms of the fields in A1111's API and in OpenAI's SDK. The model's stride is 32."""

import base64
import json

import numpy as np
import openai
import pytest
from PIL import Image, ImageDraw

from diffloom.serving.a1111.masks import filled
from support.datasets import blotches, encoded
from support.servers import decoded, record_of, serving
from support.stock import difference, draw, load_stock

pytestmark = pytest.mark.slow
PHOTO = blotches((128, 96), 0)
MASK = Image.new("L", PHOTO.size)
ImageDraw.Draw(MASK).rectangle((80, 20, 100, 40), fill=255)


def text_of(image):
    return base64.b64encode(encoded(image)).decode()


@pytest.fixture(scope="module")
def server(tiny):
    with serving(f"sana={tiny('sana')}", f"sd={tiny('sd')}", "--size=32", "--steps=3") as running:
        yield running


def post(server, route="txt2img", **fields):
    return server.http.post(f"/sdapi/v1/{route}", json={"prompt": "a red fox", "seed": 1} | fields)


def image_of(server, route="txt2img", **fields):
    response = post(server, route, **fields)
    assert response.status_code == 200, response.text
    return decoded(response.json()["images"][0])


def inpaint(server, photo=PHOTO, **fields):
    usual = {"init_images": [text_of(photo)], "mask": text_of(MASK), "width": 32, "height": 32}
    return image_of(server, "img2img", **usual | fields)


def changed(image):
    return (np.asarray(image) != np.asarray(PHOTO)).any(-1)


def test_inpainting_has_a1111s_defaults(server):
    image = inpaint(server)
    spelt_out = {"inpaint_full_res": 1, "inpaint_full_res_padding": 0, "inpainting_fill": 0, "mask_blur": 4}
    assert difference(image, inpaint(server, denoising_strength=0.75, **spelt_out)) == 0
    assert image.size == PHOTO.size
    assert not changed(image)[:, :60].any()
    assert inpaint(server, inpaint_full_res=False).size == (32, 32)
    along_x = changed(inpaint(server, mask_blur_x=6, mask_blur_y=0))
    assert along_x[30, 76]
    assert not along_x[:20].any()


def test_fill_hides_what_was_under_the_mask(server):
    with_spot = PHOTO.copy()
    ImageDraw.Draw(with_spot).rectangle((86, 26, 94, 34), fill="red")
    whole = {"inpaint_full_res": False, "width": 128, "height": 96, "denoising_strength": 0.4}
    assert difference(inpaint(server, **whole), inpaint(server, with_spot, **whole)) == 0
    from_original = (inpaint(server, each, inpainting_fill=1, **whole) for each in (PHOTO, with_spot))
    assert difference(*from_original) > 0
    green = Image.new("RGB", PHOTO.size, (20, 180, 60))
    assert difference(filled(Image.composite(PHOTO, green, MASK), MASK), green) <= 10


def test_other_forms_of_a1111s_fields_give_the_same_image(server):
    expected = image_of(server)
    for fields in (
        dict.fromkeys(("batch_size", "n_iter", "steps", "width", "subseed", "hr_scale", "styles", "enable_hr")),
        {"width": 39.5, "height": "32"},
        {"styles": [""], "refiner_checkpoint": "None", "script_name": ""},
        {"alwayson_scripts": {"ADetailer": {"args": [False]}, "controlnet": {"args": [{"enabled": False}]}}},
        {"subseed_strength": 0.5, "seed_enable_extras": False},
        {"override_settings": {"CLIP_stop_at_last_layers": 2}},
    ):
        assert difference(image_of(server, **fields), expected) == 0, fields
    assert post(server, send_images=False).json()["images"] == []


def test_the_high_resolution_fix_has_a1111s_defaults(server):
    image = image_of(server, enable_hr=True, width=96, firstphase_width=32, firstphase_height=32)
    assert (image.size, record_of(image)["hires"]["strength"]) == ((64, 64), 0.75)
    assert post(server, enable_hr=True, hr_upscaler="R-ESRGAN 4x+").status_code == 400


@pytest.mark.parametrize(
    ("field", "fields"),
    [
        (None, {"prompt": "a fox AND an owl"}),
        ("alwayson_scripts", {"alwayson_scripts": {"controlnet": {"args": [{"module": "canny"}]}}}),
        ("inpainting_fill", {"inpainting_fill": 2}),
        ("sd_vae", {"override_settings": {"sd_vae": "other.safetensors"}}),
        (
            "CLIP_stop_at_last_layers",
            {"override_settings": {"sd_model_checkpoint": "sd", "CLIP_stop_at_last_layers": 2}},
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused(field, fields, server):
    response = post(server, "img2img", init_images=[text_of(PHOTO)], mask=text_of(MASK), **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)


@pytest.fixture
def images(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0).images


def test_both_apis_deliver_a_size_that_the_stride_does_not_divide(server, images, tiny):
    expected = draw(load_stock(tiny("sana")), size=(64, 32)).crop((8, 0, 56, 32))
    result = images.generate(prompt="a red fox", size="48x32", extra_body={"seed": 1})
    assert result.size == "48x32"
    assert difference(decoded(result.data[0].b64_json), expected) <= 1
    response = post(server, width=48, height=32).json()
    assert difference(decoded(response["images"][0]), expected) <= 1
    assert json.loads(response["info"])["width"] == 48
    photo = blotches((48, 32), 0)
    mask = Image.new("L", photo.size)
    ImageDraw.Draw(mask).rectangle((30, 8, 44, 24), fill=255)
    edited = images.edit(prompt="a fox", image=encoded(photo), mask=encoded(mask), size="48x32")
    assert difference(decoded(edited.data[0].b64_json).crop((0, 0, 28, 32)), photo.crop((0, 0, 28, 32))) == 0


def test_an_edit_takes_files_or_data_urls(images):
    usual = {"prompt": "a fox", "size": "32x32", "extra_body": {"seed": 1}}
    reference = {"image_url": f"data:image/png;base64,{text_of(PHOTO)}"}
    expected = images.edit(image=encoded(PHOTO), **usual).data[0].b64_json
    unused = {"n": None, "quality": None, "safety_identifier": "someone", "complexity": "low", "store": False}
    assert images.edit(image=encoded(PHOTO), **usual, **unused).data[0].b64_json == expected
    assert images.edit(images=[reference], frame_count=None, **usual, **unused).data[0].b64_json == expected
    masked = images.edit(image=encoded(PHOTO), mask=encoded(MASK), **usual).data[0].b64_json
    assert images.edit(images=[reference], mask=encoded(MASK), **usual).data[0].b64_json == masked != expected
    for wrong, cause in (
        ({"images": [{"file_id": "file-1"}]}, "stores no files"),
        ({"images": [{"image_url": "https://example.invalid/fox.png"}]}, "URLs are not read"),
        ({"image": encoded(PHOTO), "markup": encoded(MASK)}, "send a mask"),
        ({"previous_request_id": "1"}, "stored edits"),
        ({"image": encoded(PHOTO), "background": "transparent"}, "cannot generate transparency"),
    ):
        with pytest.raises(openai.BadRequestError, match=cause):
            images.edit(**usual, **wrong)


def test_answers_have_what_the_sdk_expects(images):
    result = images.generate(prompt="a fox", model="dall-e-3")
    assert (result.model, result.background, bool(result.data[0].url)) == ("sana", "opaque", True)
    [event] = images.generate(prompt="a fox", stream=True)
    openai.types.ImageGenCompletedEvent.model_validate(event.model_dump())
