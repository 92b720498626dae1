"""One server with several models and named keys, as a team runs it."""

import base64
import functools
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import openai
import pytest
import webuiapi
from PIL import Image

from diffloom.planning.capacity import Capacity
from diffloom.serving import job
from support.commands import refusal, succeed, wait_until
from support.datasets import blotches, encoded
from support.finishing import hires_by_hand, only_masked_by_hand, spot, variation_by_hand
from support.runs import train
from support.servers import adapter_folder, decoded, record_of, serving, terminate
from support.stock import difference, draw, load_stock

pytestmark = pytest.mark.slow
KEYS = "# The studio\r\nana: key-of-ana\r\nbo:key-of-bo\r\n"


def as_a_small_card(log=None):
    """The device holds one model, and the host one more. On a CPU, a model would otherwise go straight to disk."""
    measured = Capacity.of
    Capacity.of = lambda drawing: replace(measured(drawing), budget=6, footprint=4)
    job._cpu_budget = lambda world, settings: 9
    if log:
        sys.stderr = log.open("w")


def key(name):
    return {"Authorization": f"Bearer key-of-{name}"}


@pytest.fixture(scope="module")
def server(tiny, adapter, photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("team")
    loras = adapter_folder(folder / "loras", ink=adapter("sd"), oil=adapter("flux"))
    train(tiny("sd"), photos, loras / "run", steps=2, checkpoint={"every": 1}, validation={"count": 1})
    shutil.copytree(tiny("sdxl"), folder / "fragile")
    models = {"fast": {"model": str(tiny("flux")), "steps": 2}, "fragile": "fragile", "gone": "./nowhere"}
    (folder / "models.yaml").write_text(json.dumps({"models": models | {"third": str(tiny("sana"))}}))
    (folder / "keys.txt").write_text(KEYS)
    words = ["--config", folder / "models.yaml", "--keys", folder / "keys.txt", "--metrics-key=key-of-scraper"]
    words += ["--loras", loras, "--size=32", "--steps=4", "--max-steps=999", "--log-format=json"]
    prepare = functools.partial(as_a_small_card, folder / "log")
    with serving(f"main={tiny('sd')}", *words, prepare=prepare, headers=key("ana")) as running:
        running.folder = folder
        yield running


def log_of(server):
    return [json.loads(line) for line in (server.folder / "log").read_text().splitlines()]


def places(server):
    return {each["id"]: each["place"] for each in server.http.get("/v1/models").json()["data"] if "place" in each}


def test_models_take_turns_and_draw_their_own_images(server, tiny, adapter):
    expected = {
        "main": draw(load_stock(tiny("sd")), "a fox", steps=4),
        "fast/oil": draw(load_stock(tiny("flux"), [(adapter("flux"), 1)]), "a fox", steps=2),
        "third": draw(load_stock(tiny("sana")), "a fox", steps=4),
    }
    for name in ("main", "fast/oil", "main", "fast/oil", "third", "main"):
        assert difference(server.image(model=name, seed=1), expected[name]) <= 1
    assert places(server) == {"main": "device", "fast": "disk", "fragile": "disk", "third": "host"}
    assert any("back from CPU memory" in each["message"] for each in log_of(server))
    with ThreadPoolExecutor(9) as pool:
        images = pool.map(lambda name: server.image(model=name, seed=1), [*expected] * 3)
        assert all(difference(*pair) <= 1 for pair in zip(images, [*expected.values()] * 3, strict=True))


def test_each_model_lists_its_own_adapters(server, tiny):
    listed = openai.OpenAI(base_url=f"{server.url}/v1", api_key="key-of-bo").models.list()
    assert {each.id: each.parent for each in listed if hasattr(each, "parent")} == {
        **dict.fromkeys(("ink", "run", "run@best", "run@1", "run@2"), "main"),
        "fast/oil": "fast",
    }
    stock = load_stock(tiny("sd"), [(server.folder / "loras/run/adapters/step-000001.safetensors", 1)])
    assert difference(server.image(model="run@1", seed=1), draw(stock, "a fox", steps=4)) <= 1
    for fields, status in (({"model": "fast", "lora": [{"name": "ink"}]}, 400), ({"lora": [{"name": "run@9"}]}, 404)):
        answer = server.post(**fields)
        assert (answer.status_code, str(server.folder) in answer.text) == (status, False)


def test_a_model_that_cannot_load_fails_only_its_own_requests(server):
    weights = next((server.folder / "fragile/unet").glob("*.safetensors"))
    weights.rename(aside := server.folder / "aside")
    assert [server.post(model=name).status_code for name in ("gone", "fragile", "main")] == [503, 503, 200]
    aside.rename(weights)
    assert server.post(model="fragile").status_code == 200


def test_a1111s_choice_of_model_belongs_to_a_key(server):
    ana, bo = (webuiapi.WebUIApi(port=server.port, username="x", password=f"key-of-{each}") for each in ("ana", "bo"))
    bo.set_options({"sd_model_checkpoint": "fast"})
    assert [each.get_options()["sd_model_checkpoint"] for each in (ana, bo)] == ["main", "fast"]
    assert [each["name"] for each in bo.get_loras()] == ["oil"]
    body = {"prompt": "a fox", "override_settings": {"sd_model_checkpoint": "third"}}
    assert json.loads(server.http.post("/sdapi/v1/txt2img", json=body).json()["info"])["sd_model_name"] == "third"


def test_progress_and_interrupts_belong_to_a_key(server):
    def progress(name):
        return server.http.get("/sdapi/v1/progress", headers=key(name)).json()["state"]["job_count"]

    with ThreadPoolExecutor() as pool:
        drawing = pool.submit(server.http.post, "/sdapi/v1/txt2img", json={"steps": 999, "batch_size": 4})
        wait_until(lambda: progress("ana"))
        server.http.post("/sdapi/v1/interrupt", headers=key("bo"))
        assert (progress("bo"), progress("ana")) == (0, 1)
        server.http.post("/sdapi/v1/interrupt")
        assert json.loads(drawing.result().json()["info"])["interrupted"]


def test_keys_are_revoked_and_added_without_a_restart(server):
    def status(name, path="/v1/models"):
        return server.http.get(path, headers=key(name)).status_code

    assert [status("bo"), status("cy"), status("scraper"), status("scraper", "/metrics")] == [200, 401, 403, 200]
    (file := server.folder / "keys.txt").write_text("ana:key-of-ana\nkey-of-bo\ncy:key-of-cy\n")
    assert [status("ana"), status("bo"), status("cy")] == [200, 401, 200]
    file.unlink()
    assert status("ana") == 401
    file.write_text(KEYS)
    assert status("bo") == 200
    assert "key-of" not in (server.folder / "log").read_text() + server.http.get("/metrics").text


def test_each_request_has_a_line_an_id_and_a_count(server):
    before = server.metric("diffloom_pictures_total", key="ana", model="fast", outcome="drawn")
    assert server.post(prompt="a private fox " * 99, model="fast").status_code == 400
    good = server.post(prompt="a private fox", model="fast", n=2, response_format="url")
    server.http.get(url := good.json()["data"][0]["url"])
    bad = server.http.post(
        "/v1/images/generations", json={"prompt": "x", "model": "\nforged"}, headers={"X-Request-Id": 'a"b c'}
    )
    server.http.get("/%0aforged", headers={"X-Request-Id": "from-the-proxy"})
    wait_until(lambda: log_of(server)[-1].get("id") == "from-the-proxy")
    lines = {each.get("id"): each for each in log_of(server)}
    line = lines[good.headers["x-request-id"]]
    assert [line[name] for name in ("key", "model", "status", "pictures")] == ["ana", "fast", 200, 2]
    assert 0 <= line["waited"] < line["waited"] + line["drew"] <= line["seconds"] + 0.002
    assert lines[bad.json()["error"]["request_id"]]["status"] == 404
    assert server.metric("diffloom_pictures_total", key="ana", model="fast", outcome="drawn") == before + 2
    text = (server.folder / "log").read_text()
    assert not any(word in text for word in ("private", "forged", url.rpartition("/")[2]))


def as_text(image):
    return base64.b64encode(encoded(image)).decode()


def a1111(server, route, **fields):
    body = {"prompt": "a red fox", "seed": 1, "override_settings": {"sd_model_checkpoint": "main"}} | fields
    answer = server.http.post(f"/sdapi/v1/{route}", json=body)
    assert answer.status_code == 200, answer.text
    return [*map(decoded, answer.json()["images"])], json.loads(answer.json()["info"])


def test_the_high_resolution_fix(server, tiny, tmp_path, monkeypatch):
    expected = hires_by_hand(tiny("sd"), 1, (64, 64), 0.5)
    assert difference(server.image(prompt="a red fox", seed=1, hires_scale=2), expected) <= 2
    monkeypatch.setenv("DIFFLOOM_API_KEY", "key-of-bo")
    [remote] = succeed("generate", server.url, "a red fox", "--seed=1", "--hires=2", "-o", tmp_path)["images"]
    assert difference(Image.open(remote["path"]), expected) <= 2
    hires = {"enable_hr": True, "denoising_strength": 0.5, "hr_second_pass_steps": 2, "hr_upscaler": "Latent"}
    [image], info = a1111(server, "txt2img", **hires)
    assert difference(image, expected) <= 2
    assert "enlarged with Lanczos" in info["notes"][0]
    [image], _ = a1111(server, "txt2img", hr_resize_x=64, hr_resize_y=48, **hires)
    assert difference(image, expected.crop((0, 8, 64, 56))) <= 2
    assert server.http.post("/sdapi/v1/txt2img", json=hires | {"hr_prompt": "an owl"}).status_code == 400
    assert "pixels" in server.post(size="512", hires_scale=8).json()["detail"]


def test_inpainting_only_the_masked_part(server, tiny):
    photo, mask = blotches((200, 120), 0), spot((200, 120), (150, 20, 170, 30))
    expected = only_masked_by_hand(tiny("sd"), photo, mask, (145, 10, 175, 40), 0.75)
    fields = {"init_images": [as_text(photo)], "mask": as_text(mask), "mask_blur": 0, "width": 32, "height": 32}
    [image], _ = a1111(server, "img2img", inpaint_full_res=True, inpaint_full_res_padding=5, **fields)
    assert difference(image, expected) <= 2
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="key-of-ana")
    more = {"only_masked": True, "padding": 5, "seed": 1, "strength": 0.75}
    edited = client.images.edit(prompt="a red fox", image=encoded(photo), mask=encoded(mask), extra_body=more)
    assert difference(image := decoded(edited.data[0].b64_json), expected) <= 2
    assert record_of(image)["padding"] == 5


def test_variation_seeds_count_up_in_place_of_the_seed(server, tiny):
    images, info = a1111(server, "txt2img", subseed=7, subseed_strength=0.3, batch_size=2)
    assert (info["all_seeds"], info["all_subseeds"]) == ([1, 1], [7, 8])
    assert all(difference(each, variation_by_hand(tiny("sd"), 1, 7 + n, 0.3)) <= 1 for n, each in enumerate(images))


def test_plain_enlarging(server):
    client, photo = webuiapi.WebUIApi(port=server.port, username="x", password="key-of-ana"), blotches((30, 20), 0)
    large = client.extra_single_image(photo, upscaler_1="Lanczos", upscaling_resize=2.5).image
    assert difference(large, photo.resize((75, 50), Image.Resampling.LANCZOS)) == 0
    sized = {"resize_mode": 1, "upscaling_resize_w": 40, "upscaling_resize_h": 40, "upscaler_1": "Nearest"}
    assert client.extra_single_image(photo, **sized).image.size == (40, 40)
    for fields in (
        {"upscaler_1": "ESRGAN_4x"},
        {"gfpgan_visibility": 1},
        sized | {"upscaling_resize_w": 16000, "upscaling_crop": False},
    ):
        assert (
            server.http.post("/sdapi/v1/extra-single-image", json={"image": as_text(photo)} | fields).status_code == 400
        )


def test_bad_settings_are_refused(tmp_path):
    for content, cause in (
        ("starter: {model: starter}", "only `models:`"),
        ("models: {a: {model: starter, stepz: 3}}", "try steps"),
        ("models: {a: {model: starter, steps: many}}", "steps is 'many'"),
        ("models: {a: {model: starter, max-memory: 1GiB}}", "--max-memory"),
        ("models: {a/b: starter}", "cannot name a model"),
        ("models: {a: ./gone, b: ./lost}", "does not exist"),
    ):
        (tmp_path / "models.yaml").write_text(content)
        assert cause in refusal("serve", "--config", tmp_path / "models.yaml", "--port=0")
    assert "NAME=MODEL" in refusal("serve", "starter", "starter")
    (tmp_path / "keys").write_text("ana:one\nonly-a-s3cret\nbo:one\n")
    message = refusal("serve", "starter", "--keys", tmp_path / "keys")
    assert ("line 2" in message, "line 3" in message, "s3cret" in message) == (True, True, False)
    assert "any site" in refusal("serve", "starter", "--allow-origin=*")
    assert "scheme" in refusal("serve", "starter", "--allow-origin=example.com")
    assert "such as /diffloom" in refusal("serve", "starter", "--root-path=studio")


@pytest.mark.exhaustive
def test_models_take_turns_on_split_replicas(tiny):
    words = f"b={tiny('flux')}", f"c={tiny('sana')}", "--split=data=2,tensor=2", "--size=32", "--steps=3"
    expected = {
        name: draw(load_stock(tiny(each)), "a fox") for name, each in zip("abc", ("sd", "flux", "sana"), strict=True)
    }
    with serving(f"a={tiny('sd')}", *words, ranks=4, prepare=as_a_small_card) as server, ThreadPoolExecutor(3) as pool:
        for name, image in zip(
            "abcabca", pool.map(lambda name: server.image(model=name, seed=1), "abcabca"), strict=True
        ):
            assert difference(image, expected[name]) <= 1
        terminate(server)
        assert server.ranks.results(60) == [None] * 4
