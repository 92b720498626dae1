"""One server, through the clients that people use."""

import base64
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import webuiapi
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file

import diffloom
from diffloom.generation.request import PIPELINE_OPTIONS
from diffloom.interop.a1111.prompt_syntax import lora_tags, weighted_parts, without_weights
from diffloom.loras.choice import AdapterChoice
from diffloom.media.encoding import read_record
from diffloom.serving.settings import MAX_BODY
from support.commands import invoke, refusal, succeed, wait_until
from support.datasets import blotches, encoded
from support.runs import train
from support.servers import adapter_folder, decoded, free_port, record_of, serving
from support.stock import difference, draw, load_stock
from support.tasks import SIZE, as_task, box_mask, write_image

pytestmark = pytest.mark.slow
ENDLESS = {"num_inference_steps": 999, "size": "192x192"}
PHOTO = blotches(SIZE, 0)


@pytest.fixture(scope="module")
def server(tiny, adapter, tmp_path_factory):
    folder = adapter_folder(tmp_path_factory.mktemp("loras"), ink=adapter("sd"), oil=adapter("sd", seed=1))
    limits = "--max-batch=2", "--queue=1", "--max-loras=2", "--max-steps=999", "--max-pixels=65536"
    with serving(tiny("sd"), "--loras", folder, "--size=32", "--steps=3", *limits) as running:
        running.loras = folder
        yield running


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")


@pytest.fixture
def webui(server):
    return webuiapi.WebUIApi(host="127.0.0.1", port=server.port, steps=3)


def test_generations(client, server, tiny, adapter):
    extra = {"seed": 5, "negative_prompt": "blurry", "guidance_scale": 3, "lora": [{"name": "oil", "scale": -0.5}]}
    result = client.images.generate(prompt="a red fox", model="ink", n=2, size="40x24", extra_body=extra)
    stock = load_stock(tiny("sd"), [(adapter("sd"), 1), (adapter("sd", seed=1), -0.5)])
    for seed, each in enumerate(result.data, 5):
        expected = draw(stock, seed=seed, size=(40, 24), guidance_scale=3, negative_prompt="blurry")
        assert difference(decoded(each.b64_json), expected) <= 1
    record = record_of(decoded(result.data[1].b64_json))
    assert (record["seed"], record["model"]) == (6, tiny("sd").name)
    assert record["adapters"] == [{"path": "ink", "scale": 1}, {"path": "oil", "scale": -0.5}]

    linked = client.images.generate(prompt="a", model="dall-e-3", response_format="url", output_format="webp").data[0]
    assert linked.url.startswith(server.url)
    assert decoded(base64.b64encode(server.http.get(linked.url).content)).format == "WEBP"
    sizes = [len(server.post(output_format="jpeg", output_compression=level, seed=1).content) for level in (10, 90)]
    assert sizes[0] < sizes[1]


def test_edits(client, tiny, adapter):
    stock, options = (
        load_stock(tiny("sd"), [(adapter("sd"), 0.5), (adapter("sd", seed=1), -1)]),
        {"seed": 1, "lora": [{"name": "ink", "scale": 0.5}, {"name": "oil", "scale": -1}]},
    )
    inpainted = draw(as_task(stock, "StableDiffusionInpaintPipeline"), size=SIZE, image=PHOTO, mask_image=box_mask())
    expected, mask = Image.composite(inpainted, PHOTO, box_mask()), Image.new("RGBA", SIZE, "white")
    mask.putalpha(ImageOps.invert(box_mask()))
    result = client.images.edit(prompt="a red fox", image=encoded(PHOTO), mask=encoded(mask), extra_body=options)
    assert difference(decoded(result.data[0].b64_json), expected) <= 1

    result = client.images.edit(
        prompt="a red fox", image=[encoded(PHOTO)], size="auto", extra_body=options | {"strength": 0.7}
    )
    redrawn = draw(as_task(stock, "StableDiffusionImg2ImgPipeline"), size=None, image=PHOTO, strength=0.7)
    assert difference(decoded(result.data[0].b64_json), redrawn) <= 1

    large = client.images.edit(prompt="a fox", image=encoded(PHOTO.resize((400, 300))), extra_body={"strength": 0.4})
    assert large.size == "288x216"  # Under the server's 65,536 pixels.
    with pytest.raises(openai.BadRequestError, match="for every LoRA or for none"):
        uneven = {"lora": [{"name": "ink"}, {"name": "oil", "scale": 2}]}
        client.images.edit(prompt="a fox", image=encoded(PHOTO), extra_body=uneven)

    (holed := PHOTO.copy()).putalpha(mask.getchannel("A"))
    *_, last = client.images.edit(prompt="a red fox", image=encoded(holed), stream=True)
    assert (last.type, record_of(decoded(last.b64_json))["task"]) == ("image_edit.completed", "inpaint")


def test_streamed_previews(client, server):
    extra = {"seed": 1, "num_inference_steps": 8}
    *previews, last = client.images.generate(prompt="a fox", stream=True, partial_images=3, extra_body=extra)
    assert [(each.type, each.partial_image_index) for each in previews] == [
        ("image_generation.partial_image", n) for n in range(3)
    ]
    assert decoded(previews[0].b64_json).size == (32, 32)
    assert difference(decoded(last.b64_json), server.image(**extra)) == 0


def test_adapters_appear_change_and_go_without_a_restart(client, server, tiny, adapter, photos):
    def names():
        return {each.id for each in client.models.list()} - {tiny("sd").name, "ink", "oil"}

    hostile = "<img src=x> é"
    adapter_folder(server.loras, **{hostile: adapter("sd")})
    result = train(tiny("sd"), photos, server.loras / "run")
    assert names() == {hostile, "run", "run@4"}
    assert client.models.retrieve("run").id == "run"
    assert difference(server.image(model="run", seed=1), draw(load_stock(tiny("sd"), [(result, 1)]), "a fox")) <= 1
    assert difference(server.image(model=hostile, seed=1), server.image(model="ink", seed=1)) <= 1
    adapter_folder(server.loras, **{hostile: adapter("sd", seed=1)})
    assert difference(server.image(model=hostile, seed=1), server.image(model="oil", seed=1)) <= 1
    assert server.post(lora=[{"name": each} for each in ("ink", "oil", "run")]).status_code == 400
    result.unlink()
    (server.loras / f"{hostile}.safetensors").unlink()
    assert names() == {"run@4"}
    shutil.rmtree(server.loras / "run")


def test_refusals(client, server, tiny, adapter):
    for status, message, fields in (
        (400, "multiples of 8; use 32x32", {"size": "33x33"}),
        (400, "65,536 pixels", {"size": "512x512"}),
        (400, "limit of 999", {"num_inference_steps": 1000}),
        (400, "n: ", {"n": 17}),
        (400, "8000", {"prompt": "a" * 8001}),
        (400, "61 and 1 chunks", {"prompt": "a BREAK " * 60 + "a", "prompt_syntax": "a1111"}),
        (400, "sides of at most 16383", {"size": "16384x8", "output_format": "webp"}),
        (400, "no parameter 'steps'", {"steps": 3}),
        (400, "no scheduler", {"scheduler": "os.system"}),
        (400, "add image", {"strength": 0.5}),
        (400, "paths and URLs are not read", {"control": ["http://127.0.0.1:1/a.png"]}),
        (404, "try 'ink'", {"lora": [{"name": "inks"}]}),
        (404, "no LoRA", {"lora": [{"name": str(adapter("sd"))}]}),
        (404, "no LoRA", {"lora": [{"name": f"../{server.loras.name}/ink"}]}),
        (404, "no model", {"model": "owner/repository"}),
    ):
        response = server.post(**fields)
        assert (response.status_code, message in response.json()["error"]["message"]) == (status, True), response.text
    with pytest.raises(openai.BadRequestError, match="empty, damaged") as error:
        client.images.edit(prompt="a fox", image=b"not an image")
    assert error.value.type == "invalid_request_error"
    with pytest.raises(openai.BadRequestError, match="no pipeline for editing") as error:
        client.images.edit(prompt="a fox", image=encoded(PHOTO), extra_body={"task": "edit"})
    assert str(tiny("sd")) not in str(error.value)
    with pytest.raises(openai.BadRequestError, match="scale them down"):
        client.images.edit(prompt="a fox", image=encoded(Image.new("1", (9000, 9000))))
    route, headers = "/v1/images/generations", {"Content-Type": "application/json"}
    for body in (
        b"{",
        b"[" * 99999,
        b'{"prompt": "\\ud800"}',
        b'{"\\ud800": 1}',
        b'{"prompt": "", "guidance_scale": NaN}',
    ):
        assert server.http.post(route, content=body, headers=headers).status_code == 400
    chunks = (b" " * (1 << 20) for _ in range((MAX_BODY >> 20) + 1))
    assert server.http.post(route, content=chunks, headers=headers).status_code == 413


@pytest.mark.parametrize(("record", "message"), [("{", "is damaged"), ('{"version": 99}', "upgrade diffloom")])
def test_an_error_in_a_loras_header_names_no_path(record, message, server, adapter):
    path = server.loras / "odd.safetensors"
    save_file(load_file(adapter("sd")), path, {"diffloom": record})
    responses = (
        server.post(lora=[{"name": "odd"}]),
        server.http.post("/sdapi/v1/txt2img", json={"prompt": "a fox <lora:odd:1>"}),
    )
    path.unlink()
    for response in responses:
        assert response.status_code == 400
        assert message in response.json()["detail"]
        assert "odd" in response.json()["detail"]
        assert str(server.loras.parent) not in response.text


def test_each_api_spells_an_errors_fields_in_its_own_way(server):
    for route, field in (("/v1/images/generations", "num_inference_steps"), ("/sdapi/v1/txt2img", "steps")):
        error = server.http.post(route, json={"prompt": "a fox", field: 1000}).json()["error"]
        assert (error["param"], error["message"].endswith(f"lower {field}")) == (field, True)
    assert server.post(strength=0.5).json()["error"]["param"] == "strength"
    # A client's own text is not taken for a flag.
    assert "'--steps'" in server.post(scheduler="--steps").json()["detail"]


def test_the_schema_has_the_requests_fields_with_their_help_and_ranges(server):
    schema = server.http.get("/openapi.json").json()
    images = schema["components"]["schemas"]["Generation"]["properties"]
    videos = schema["paths"]["/v1/videos"]["post"]["requestBody"]["content"]["multipart/form-data"]["schema"]
    assert images["guidance_rescale"]["description"] == PIPELINE_OPTIONS["guidance_rescale"].help
    assert images["guidance_scale"]["anyOf"][0] == {"type": "number", "minimum": 0, "maximum": 100}
    assert "negative_prompt" in images["true_cfg_scale"]["description"]
    assert {"num_frames", "fps", "guidance_scale_2"} <= videos["properties"].keys() - images.keys()
    for fields in ({"guidance_scale": 101}, {"control_scale": [1] * 17}, {"negative_prompt": "a" * 8001}):
        assert server.post(**fields).json()["error"]["param"] == next(iter(fields))


def test_other_sites_are_shut_out(server):
    for headers, status in (
        ({"Origin": "https://elsewhere.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "elsewhere.example", "Origin": "http://elsewhere.example"}, 403),
        ({"Origin": server.url}, 200),
        ({"Host": f"localhost:{server.port}"}, 200),
    ):
        assert server.http.get("/v1/models", headers=headers).status_code == status


def test_a_full_queue_a_short_request_and_clients_that_leave(server):
    cancelled = server.metric("diffloom_pictures_total", outcome="cancelled")
    body = {"prompt": "a fox", "stream": True, **ENDLESS}
    with server.drawing(n=2, **ENDLESS), server.http.stream("POST", "/v1/images/generations", json=body):
        refused = server.post(**ENDLESS)
        assert (refused.status_code, int(refused.headers["Retry-After"]) > 0) == (429, True)
        server.image()
        assert (server.metric("diffloom_pictures_drawing"), server.metric("diffloom_pictures_waiting")) == (2, 1)
    with pytest.raises(openai.APITimeoutError):
        impatient = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", timeout=1, max_retries=0)
        impatient.images.generate(prompt="a fox", extra_body=ENDLESS)
    wait_until(lambda: server.metric("diffloom_pictures_total", outcome="cancelled") == cancelled + 4, 60)
    assert server.metric("diffloom_pictures_drawing") == 0


def test_a1111_draws(webui, tiny, adapter):
    result = webui.txt2img(
        prompt="a (red:1.3) fox<lora:ink:0.5>",
        seed=3,
        width=40,
        height=24,
        batch_size=2,
        sampler_name="DPM++ 2M",
        scheduler="Karras",
    )
    options = {"dtype": "fp32", "prompt_syntax": "a1111", "lora": (adapter("sd"), 0.5)}
    expected = diffloom.load(tiny("sd"), scheduler="dpmpp-2m-karras", **options)
    assert difference(result.images[1], draw(expected, "a (red:1.3) fox", 4, (40, 24), guidance_scale=7)) <= 1
    assert result.info["all_seeds"] == [3, 4]

    settings = {"images": [PHOTO], "prompt": "a red fox", "seed": 1, "width": 40, "height": 56, "sampler_name": "DDIM"}
    stock = diffloom.load(tiny("sd"), task="inpaint", scheduler="ddim", dtype="fp32")
    inpainted = draw(stock, size=SIZE, image=PHOTO, mask_image=box_mask(), strength=0.75, guidance_scale=7)
    mask = {"mask_image": ImageOps.invert(box_mask()), "inpainting_mask_invert": 1, "mask_blur": 0}
    result = webui.img2img(inpaint_full_res=False, inpainting_fill=1, **mask, **settings)
    assert difference(result.image, Image.composite(inpainted, PHOTO, box_mask())) <= 1
    assert webui.img2img(**settings | {"height": 24, "resize_mode": 1}).image.size == (40, 24)
    for wrong in ({"tiling": True}, {"sampler_name": "Restart"}, {"prompt": "[a:b:0.5]"}):
        with pytest.raises(RuntimeError, match="400"):
            webui.txt2img(width=32, height=32, **wrong)


def test_a1111_lists_progress_and_interrupt(webui, server, tiny):
    assert webui.util_get_model_names() == [webui.util_get_current_model()] == [tiny("sd").name]
    assert {"Euler a", "DPM++ 2M"} < {each["name"] for each in webui.get_samplers()}
    assert [each["name"] for each in webui.get_loras()] == ["ink", "oil"]
    for name in ("schedulers", "sd-vae", "upscalers", "latent-upscale-modes"):
        assert isinstance(server.http.get(f"/sdapi/v1/{name}").json(), list)
    assert server.http.post("/sdapi/v1/options", json=webui.get_options()).status_code == 200
    assert server.http.post("/sdapi/v1/options", json={"sd_model_checkpoint": "another"}).status_code == 400
    with ThreadPoolExecutor() as pool:
        running = pool.submit(webui.txt2img, steps=999, width=32, height=32)
        wait_until(lambda: webui.get_progress()["current_image"], 120)
        assert 0 < webui.get_progress()["progress"] < 1
        webui.interrupt()
        assert (running.result().images, running.result().info["interrupted"]) == ([], True)
    assert webui.get_progress()["state"]["job_count"] == 0


def test_generate_through_the_server_writes_the_same_files(server, tiny, tmp_path):
    write_image(tmp_path / "photo.png")
    strokes = Image.new("RGBA", SIZE, "white")
    strokes.putalpha(box_mask())
    strokes.save(tmp_path / "mask.png")
    table = "prompt,lora,image,mask\na red fox,{}:0.5,,\nan owl,,photo.png,mask.png\n"
    words = ["--prompts", tmp_path / "p.csv", "--count=3", "--seed=4", "--steps=3", "--size=40x56", "--scheduler=euler"]
    (tmp_path / "p.csv").write_text(table.format(server.loras / "ink.safetensors"))
    local = succeed("generate", tiny("sd"), *words, "--dtype=fp32", "-o", tmp_path / "local")
    (tmp_path / "p.csv").write_text(table.format("ink"))
    program = (
        "import sys, diffloom.cli as c; c.main(sys.argv[1:], standalone_mode=False); sys.exit('torch' in sys.modules)"
    )
    command = [sys.executable, "-c", program, "generate", server.url, *words, "-o", tmp_path / "remote", "--json"]
    remote = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    for ours, theirs in zip(remote["images"], local["images"], strict=True):
        assert (os.path.basename(ours["path"]), ours.keys()) == (os.path.basename(theirs["path"]), theirs.keys())  # noqa: PTH119
        assert difference(ours["path"], theirs["path"]) <= 1
        records = [
            read_record(each["path"]) | {"model": "", "adapters": [], "served_as": ""} for each in (ours, theirs)
        ]
        assert records[0] == records[1]
    output = "a fox", "-o", tmp_path / "none"
    assert "no LoRA 'pencil'" in refusal("generate", server.url, *output, "--lora=pencil")
    assert "--dtype is fixed when the server starts" in refusal("generate", server.url, *output, "--dtype=bf16")
    assert "running?" in invoke("generate", f"http://127.0.0.1:{free_port()}", *output).stderr


@pytest.mark.exhaustive
def test_the_schema_holds_for_generated_requests(tiny, tmp_path):
    with serving(tiny("sd"), "--size=16", "--steps=2", "--max-steps=3", "--max-pixels=1024") as small:
        checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
        command = [
            sys.executable,
            "-m",
            "schemathesis.cli",
            "run",
            f"{small.url}/openapi.json",
            "--seed=1",
            f"--checks={checks}",
        ]
        command += [
            "--max-examples=30",
            "--phases=coverage,fuzzing",
            "--request-timeout=120",
            "--suppress-health-check=all",
        ]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=False)
        assert done.returncode == 0, done.stdout[-6000:] + done.stderr
        assert small.metric("diffloom_pictures_total", outcome="drawn") > 0


def test_weights_can_be_dropped_for_a_model_that_takes_none():
    plain = without_weights(r"a ((red)) \(fox:1.2\) BREAK [snow]<lora:ink:0.5>")
    assert (weighted_parts(plain), lora_tags(plain)) == (
        [("a red (fox:1.2) snow", 1)],
        [AdapterChoice("ink", 0.5, in_prompt=True)],
    )
