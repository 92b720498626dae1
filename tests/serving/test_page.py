"""The page, in headless Chromium, with the model that follows its prompts."""

import base64
import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from diffloom.io.hub import STARTER
from support.commands import wait_until
from support.servers import adapter_folder, decoded, record_of, serving
from support.stock import difference, write_stock_adapter

pytestmark = pytest.mark.slow
HOSTILE = "<img src=x onerror=alert(1)>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-gpu"]
DROP = """text => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([Uint8Array.from(atob(text), each => each.charCodeAt(0))], "a.png"));
    document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
}"""
WATCH = """() => {
    window.alts = [];
    new MutationObserver(() => alts.push(picture.alt)).observe(picture, {attributes: true});
}"""
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    loras = adapter_folder(folder / "loras", **{HOSTILE: write_stock_adapter(STARTER / "model", folder)})
    headers = {"Authorization": "Bearer secret"}
    with serving("starter", "--loras", loras, "--api-key=secret", "--max-steps=999", headers=headers) as running:
        yield running


@pytest.fixture
def page(server):
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("it needs Chromium")
    with sync_playwright() as playwright:
        page, problems = playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page(), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on(
            "request",
            lambda request: request.url.removeprefix("blob:").startswith(server.url) or problems.append(request.url),
        )
        page.set_viewport_size({"width": 360, "height": 740})
        page.goto(server.url)
        page.get_by_label("API key").fill("secret")
        page.keyboard.press("Enter")
        expect(page.locator("#model")).to_have_text("starter")
        yield page
        assert not problems


def downloaded(page, count):
    expect(page.locator("#history button")).to_have_count(count)
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").press("Enter")
    return download.value.path().read_bytes()


def test_drawing_changing_and_restoring_by_keyboard_on_a_phone(page, server):
    prompt, seed = f"a fox on a blue background {HOSTILE} ☃", 2**62 + 1
    page.get_by_label("Prompt", exact=True).fill(prompt)
    page.get_by_label("Seed").fill(str(seed))
    page.get_by_label(HOSTILE).press("ArrowRight")
    page.evaluate(WATCH)
    page.keyboard.press("Control+Enter")
    content = downloaded(page, 1)
    first = Image.open(io.BytesIO(content))
    assert difference(first, server.picture(prompt=prompt, seed=seed, lora=[{"name": HOSTILE, "scale": 0.05}])) <= 1
    assert "A preview" in page.evaluate("() => alts")
    expect(page.get_by_role("status").last).to_contain_text(prompt)
    assert page.locator("img[src=x]").count() == 0

    page.get_by_role("button", name="Change this picture").press("Enter")
    expect(page.locator("#mask")).to_be_focused()
    page.keyboard.press("Shift+ArrowLeft")
    page.locator("#mask").click(position={"x": 30, "y": 30})
    page.get_by_label("Seed").fill("2")
    page.keyboard.press("Enter")
    second = Image.open(io.BytesIO(downloaded(page, 2)))
    changed = np.asarray(first) != np.asarray(second)
    assert (changed[32, 31].any(), changed[6, 6].any(), changed[44:].any()) == (True, True, False)
    assert page.evaluate("() => document.documentElement.scrollWidth") <= 360

    page.reload()
    expect(page.locator("#history button")).to_have_count(2)
    page.evaluate(DROP, base64.b64encode(content).decode())
    expect(page.get_by_label("Seed")).to_have_value(str(seed))
    page.get_by_role("button", name="Draw").press("Enter")
    assert record_of(Image.open(io.BytesIO(downloaded(page, 3)))) == record_of(first)


def test_cancelling_and_a_refusal(page, server):
    page.get_by_label("Prompt", exact=True).fill("a fox")
    page.get_by_label("Size").fill("33x33")
    page.keyboard.press("Enter")
    expect(page.locator("#status")).to_contain_text("multiples of 32")
    page.get_by_label("Size").fill("256")
    page.get_by_label("Steps").fill("999")
    page.keyboard.press("Enter")
    expect(page.locator("#status")).to_have_text("Drawing…")
    page.keyboard.press("Escape")
    expect(page.locator("#status")).to_have_text("Cancelled.")
    wait_until(lambda: server.metric("diffloom_pictures_total", outcome="cancelled") == 1, 60)


def test_previews_come_to_resemble_the_picture(server):
    fields = {"prompt": "a fox on a blue background", "seed": 1}
    with server.drawing(partial_images=3, **fields) as lines:
        *_, preview, final = (decoded(json.loads(line[6:])["b64_json"]) for line in lines if line.startswith("data:"))
    other = server.picture(prompt="a fox on a green background", seed=1)
    preview, final, other = (
        np.asarray(each.reduce(8), int) for each in (preview, final, other)
    )  # To the latents' size.
    assert np.abs(preview - final).mean() < 0.5 * np.abs(preview - other).mean()
