"""/v1/videos through OpenAI's SDK, and the page."""

import base64
import io
import shutil

import av
import numpy as np
import openai
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from diffloom.media.encoding import encode_video, read_record
from diffloom.media.videos import Video
from support.commands import wait_until
from support.servers import serving
from support.video import clip_of, first_frame, stock_wan, write_lora

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
SMALL = {"num_inference_steps": 4, "guidance_scale": 4.5, "seed": 1}


@pytest.fixture(scope="module")
def server(wan, tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    (folder / "keys").write_text("ann:first-secret-key\nbo:second-secret-key\n")
    (folder / "loras").mkdir()
    add_to = write_lora(folder / "loras" / "ink_low_noise.safetensors", stock_wan(wan("experts")).transformer)
    words = f"5b={wan('5b')}", "starter", "--loras", folder / "loras", "--keys", folder / "keys", "--max-steps=999"
    with serving(f"experts={wan('experts')}", *words, headers={"Authorization": "Bearer first-secret-key"}) as running:
        running.add_adapter_to = add_to
        yield running


def client_of(server, key="first-secret-key"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0).videos


def assert_shows(videos, job, expected, others):
    """H.264 blurs the noise that these models draw, so the stock clips are compressed too."""

    def decoded(content):
        with av.open(io.BytesIO(content)) as container:
            return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]).astype(float)

    ours, rate = decoded(videos.download_content(job.id).read()), round(len(expected) / float(job.seconds))
    clips = (Video([*map(Image.fromarray, each.round().astype(np.uint8))], rate) for each in (expected, others))
    near, far = (np.abs(ours - decoded(encode_video(each, {}))).mean() for each in clips)
    assert near < far / 2


def test_a_clip_from_text_with_an_adapter(server, wan, tmp_path):
    videos, stock = client_of(server), stock_wan(wan("experts"))
    more = SMALL | {"lora": [{"name": "ink_low_noise", "scale": 2}], "fps": 8}
    job = videos.create_and_poll(
        prompt="a fox", model="sora-2", seconds="1", size="48x48", extra_body=more, poll_interval_ms=20
    )
    assert (job.status, job.progress, job.model, job.size, job.seconds) == (
        "completed",
        100,
        "experts",
        "48x48",
        "1.12",
    )
    plain = clip_of(stock)
    server.add_adapter_to(stock.transformer_2, 2)
    assert_shows(videos, job, clip_of(stock), plain)
    videos.download_content(job.id).write_to_file(tmp_path / "clip.mp4")
    assert (read_record(tmp_path / "clip.mp4")["frames"], read_record(tmp_path / "clip.mp4")["seed"]) == (9, 1)

    assert job.id in [each.id for each in videos.list(limit=1)]
    assert not client_of(server, "second-secret-key").list().data
    with pytest.raises(openai.NotFoundError):
        client_of(server, "second-secret-key").download_content(job.id)
    assert videos.delete(job.id).deleted
    with pytest.raises(openai.NotFoundError):
        videos.retrieve(job.id)


def test_a_clip_from_a_first_frame(server, wan):
    videos, stock, image = client_of(server), stock_wan(wan("5b"), animates=True), first_frame((64, 64))
    image.save(file := io.BytesIO(), "PNG")
    job = videos.create_and_poll(
        prompt="a fox",
        model="5b",
        size="64x64",
        input_reference=file.getvalue(),
        extra_body=SMALL | {"num_frames": 9},
        poll_interval_ms=20,
    )
    assert_shows(
        videos,
        job,
        *(clip_of(stock, size=(64, 64), image=each) for each in (image, image.point(lambda value: 255 - value))),
    )


def test_a_size_that_the_stride_does_not_divide_is_cut_from_a_larger_one(server, wan):
    """80x48 is to the tiny 5B, whose stride is 32, what 1280x720 is to the published one."""
    videos = client_of(server)
    stock = stock_wan(wan("5b"), animates=True)
    image = first_frame((80, 48))
    image.save(file := io.BytesIO(), "PNG")
    reference = {"image_url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}
    job = videos.create_and_poll(
        prompt="a fox",
        model="5b",
        size="80x48",
        extra_body=SMALL | {"num_frames": 9, "input_reference": reference},
        poll_interval_ms=20,
    )
    padded = Image.fromarray(np.pad(np.asarray(image), ((8, 8), (8, 8), (0, 0)), mode="edge"))
    whole = clip_of(stock, size=(96, 64), image=padded)
    assert job.size == "80x48"
    assert_shows(videos, job, whole[:, 8:56, 8:88], whole[:, :48, :80])
    thumbnail, sheet = (
        Image.open(io.BytesIO(videos.download_content(job.id, variant=variant).read()))
        for variant in ("thumbnail", "spritesheet")
    )
    assert (thumbnail.format, thumbnail.size, sheet.format) == ("WEBP", (80, 48), "JPEG")
    for wrong in ({"input_reference": {"file_id": "file-1"}}, {"size": "81x48"}):
        with pytest.raises(openai.BadRequestError):
            videos.create(prompt="a fox", model="5b", extra_body=wrong)


def test_a_job_shows_progress_and_can_be_cancelled(server):
    videos, before = client_of(server), server.metric("diffloom_pictures_total", outcome="cancelled")
    job = videos.create(prompt="a fox", size="128x128", extra_body={"num_inference_steps": 999, "num_frames": 9})
    wait_until(lambda: videos.retrieve(job.id).progress > 0)
    assert videos.retrieve(job.id).status == "in_progress"
    with pytest.raises(openai.ConflictError):
        videos.download_content(job.id)
    videos.delete(job.id)
    wait_until(lambda: server.metric("diffloom_pictures_total", outcome="cancelled") == before + 1)


@pytest.mark.parametrize(
    ("route", "fields", "message"),
    [
        ("videos", {"num_frames": 10}, "num_frames is 10"),
        ("videos", {"num_frames": 9, "seconds": 1}, "either"),
        ("videos", {"model": "starter"}, "/v1/images/generations"),
        ("videos", {"model": "5b", "guidance_scale_2": 2}, "leave out guidance_scale_2"),
        ("videos", {"n": 2}, "n"),
        ("images/generations", {}, "/v1/videos"),
    ],
)
def test_refusals(route, fields, message, server):
    answer = server.http.post(f"/v1/{route}", json={"prompt": "a fox"} | fields)
    assert (answer.status_code, message in answer.json()["error"]["message"]) == (400, True), answer.text


def test_the_page_plays_a_clip_and_keeps_it(server):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("it needs Chromium")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"]).new_page()
        page.goto(server.url)
        page.fill("#key", "first-secret-key")
        page.get_by_text("Connect").click()
        for name, value in {"prompt": "a fox", "size": "48x32", "num_frames": "17", "num_inference_steps": "2"}.items():
            page.fill(f"[name={name}]", value)
        page.click("#generate")
        expect(page.locator("#video")).to_be_visible(timeout=60_000)
        wait_until(lambda: page.evaluate("video.currentTime") > 0, 60)
        assert page.evaluate("[video.videoWidth, video.videoHeight, video.duration]") == pytest.approx(
            [48, 32, 17 / 16], abs=0.01
        )
        page.reload()
        page.click("#history button")
        page.click("#reuse")
        expect(page.locator("[name=num_frames]")).to_have_value("17")
