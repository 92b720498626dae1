"""The page, in headless Chromium and Firefox, with the model that follows its prompts."""

import base64
import contextlib
import io
import json
import shutil
import subprocess

import numpy as np
import pytest
from marionette_driver.marionette import Marionette
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from diffloom.io.hub import STARTER
from diffloom.media.encoding import encode_png
from support.commands import wait_until
from support.datasets import blotches
from support.servers import adapter_folder, decoded, free_port, record_of, serving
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
    new MutationObserver(() => alts.push(image.alt)).observe(image, {attributes: true});
}"""
SHOWN = """async () => {
    const { state } = await import("./page/state.js");
    return [...new Uint8Array(await state.shown.blob.arrayBuffer())];
}"""
PIXELS = """const image = document.getElementById("image"), canvas = document.createElement("canvas");
image.decode().then(() => {
    [canvas.width, canvas.height] = [image.naturalWidth, image.naturalHeight];
    canvas.getContext("2d").drawImage(image, 0, 0);
    arguments[0](canvas.toDataURL());
});"""
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    loras = adapter_folder(folder / "loras", **{HOSTILE: write_stock_adapter(STARTER / "model", folder)})
    headers = {"Authorization": "Bearer secret"}
    words = f"flux={tiny('flux')}", f"krea={tiny('krea')}", "--loras", loras, "--api-key=secret", "--max-steps=999"
    with serving("starter", *words, headers=headers) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("it needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@contextlib.contextmanager
def opened(browser, url, size=(390, 720)):
    with browser.new_context(viewport={"width": size[0], "height": size[1]}) as context:
        page, problems = context.new_page(), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on(
            "request",
            lambda each: each.url.removeprefix("blob:").startswith((url, "data:")) or problems.append(each.url),
        )
        page.goto(url)
        yield page
        assert not problems


@pytest.fixture
def page(browser, server):
    with opened(browser, server.url) as page:
        page.get_by_label("API key").fill("secret")
        page.keyboard.press("Enter")
        expect(page.locator("#model")).to_have_text("starter")
        yield page


def generated(page, prompt="a fox"):
    """Generate in two steps, and return the image."""
    count = page.locator("#history button").count()
    if prompt:
        page.get_by_label("Prompt", exact=True).fill(prompt)
        page.get_by_label("Steps", exact=True).fill("2")
    page.get_by_role("button", name="Generate").click()
    expect(page.locator("#history button")).to_have_count(count + 1)
    expect(page.get_by_role("button", name="Cancel")).to_be_disabled()
    return Image.open(io.BytesIO(bytes(page.evaluate(SHOWN))))


def upload(page, image, folder):
    image.save(path := folder / "upload.png")
    page.locator("#file").set_input_files(path)
    expect(page.locator("#mask")).to_be_visible()


def stroke(page, *points):
    page.locator("#mask").evaluate("mask => mask.scrollIntoView({block: 'end'})")
    box = page.locator("#mask").bounding_box()
    for index, (x, y) in enumerate(points):
        page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"], steps=3)
        if not index:
            page.mouse.down()
    page.mouse.up()


def changed(image, original):
    return (np.asarray(image.convert("RGB")) != np.asarray(original.convert("RGB"))).any(2)


def drop(page, image, **changes):
    content = encode_png(image, record_of(image) | changes)
    page.evaluate(DROP, base64.b64encode(content).decode())
    expect(page.locator("#status")).to_have_text("Settings restored.")


def is_in_view(page, selector):
    """Whether it is on the screen, with nothing over its centre."""
    return page.locator(selector).evaluate(
        """each => {
            const {left, top, width, height, bottom} = each.getBoundingClientRect();
            const uppermost = document.elementFromPoint(left + width / 2, top + height / 2);
            return top >= 0 && bottom <= innerHeight && each.contains(uppermost);
        }"""
    )


def downloaded(page, count):
    expect(page.locator("#history button")).to_have_count(count)
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").press("Enter")
    return download.value.path().read_bytes()


def test_generating_changing_and_restoring_by_keyboard_on_a_phone(page, server):
    prompt, seed = f"a fox on a blue background {HOSTILE} ☃", 2**62 + 1
    page.get_by_label("Prompt", exact=True).fill(prompt)
    page.get_by_label("Seed").fill(str(seed))
    page.get_by_label(HOSTILE).press("ArrowRight")
    page.evaluate(WATCH)
    page.keyboard.press("Control+Enter")
    content = downloaded(page, 1)
    first = Image.open(io.BytesIO(content))
    assert difference(first, server.image(prompt=prompt, seed=seed, lora=[{"name": HOSTILE, "scale": 0.05}])) <= 1
    assert "A preview" in page.evaluate("() => alts")
    expect(page.get_by_role("status").last).to_contain_text(prompt)
    assert page.locator("img[src=x]").count() == 0

    page.get_by_role("button", name="Change this image").press("Enter")
    expect(page.locator("#mask")).to_be_focused()
    page.keyboard.press("Shift+ArrowLeft")
    page.locator("#mask").click(position={"x": 30, "y": 30})
    page.get_by_label("Seed").fill("2")
    page.keyboard.press("Enter")
    second = Image.open(io.BytesIO(downloaded(page, 2)))
    changed = np.asarray(first) != np.asarray(second)
    assert (changed[32, 31].any(), changed[6, 6].any(), changed[44:].any()) == (True, True, False)
    assert page.evaluate("() => document.documentElement.scrollWidth") <= 390

    page.reload()
    expect(page.locator("#history button")).to_have_count(2)
    page.evaluate(DROP, base64.b64encode(content).decode())
    expect(page.get_by_label("Seed")).to_have_value(str(seed))
    page.get_by_role("button", name="Generate").press("Enter")
    assert record_of(Image.open(io.BytesIO(downloaded(page, 3)))) == record_of(first)


def test_cancelling_and_a_refusal(page, server):
    page.get_by_label("Prompt", exact=True).fill("a fox")
    page.get_by_label("Size").fill("33x33")
    page.keyboard.press("Enter")
    expect(page.locator("#status")).to_contain_text("multiples of 32")
    page.get_by_label("Size").fill("256")
    page.get_by_label("Steps", exact=True).fill("999")
    page.keyboard.press("Enter")
    expect(page.locator("#status")).to_have_text("Generating…")
    page.keyboard.press("Escape")
    expect(page.locator("#status")).to_have_text("Cancelled.")
    wait_until(lambda: server.metric("diffloom_pictures_total", outcome="cancelled") == 1, 60)


def test_previews_come_to_resemble_the_image(server):
    fields = {"prompt": "a fox on a blue background", "seed": 1}
    with server.drawing(partial_images=3, **fields) as lines:
        *_, preview, final = (decoded(json.loads(line[6:])["b64_json"]) for line in lines if line.startswith("data:"))
    other = server.image(prompt="a fox on a green background", seed=1)
    preview, final, other = (
        np.asarray(each.reduce(8), int) for each in (preview, final, other)
    )  # To the latents' size.
    assert np.abs(preview - final).mean() < 0.5 * np.abs(preview - other).mean()


def test_a_stroke_that_turns_back_leaves_a_round_trail_which_can_be_undone_and_erased(page, tmp_path):
    upload(page, white := Image.new("RGB", (128, 128), "white"), tmp_path)
    stroke(page, (0.2, 0.25), (0.6, 0.26), (0.2, 0.27))
    colours = np.asarray(Image.open(io.BytesIO(page.locator(".layers").screenshot())).convert("RGB"))
    assert colours[len(colours) // 4, len(colours) * 2 // 5].min() < 160
    stroke(page, (0.5, 0.8))
    page.get_by_role("button", name="Undo stroke").click()
    rows, columns = np.nonzero(changed(generated(page), white))
    bounds = np.array([rows.min(), rows.max(), columns.min(), columns.max()]) / 128
    assert bounds == pytest.approx([0.25 - 0.06, 0.27 + 0.06, 0.2 - 0.06, 0.6 + 0.06], abs=0.02)
    page.get_by_role("button", name="Eraser").click()
    stroke(page, (0.4, 0.1), (0.4, 0.5))
    page.get_by_label("Only masked").check()
    result = generated(page)
    assert (changed(result, white)[33, [28, 51, 72]].tolist(), record_of(result)["padding"]) == (
        [True, False, True],
        32,
    )


def test_a_dropped_image_replaces_the_upload_and_its_size_squashes_no_other(page, tmp_path):
    page.get_by_text("More settings").click()
    page.get_by_label("Hires scale").fill("1.5")
    first = generated(page)
    upload(page, blotches((64, 64), 0), tmp_path)
    stroke(page, (0.5, 0.5))
    drop(page, first)
    expect(page.locator("#editor")).to_be_hidden()
    assert (first.size, difference(generated(page, None), first)) == ((96, 96), 0)
    upload(page, blotches((96, 32), 0), tmp_path)
    assert generated(page).size == (96, 32)


def test_an_image_of_another_model_or_lora_gets_a_warning(page):
    image = generated(page)
    drop(page, image, model="/models/dream.safetensors", adapters=[{"path": "/loras/ink.safetensors", "scale": 1}])
    expect(page.locator("#notes li")).to_contain_text(["the model dream", "no LoRA ink"])
    drop(page, image, prompt="<lora:oil:1>", adapters=[{"path": "oil", "scale": 1, "in_prompt": True}])
    expect(page.locator("#notes li")).to_contain_text(["no LoRA oil"])


def test_a_double_click_deletes_one_image_which_comes_back(page):
    for prompt in ("a fox", "an owl", "a cat"):
        generated(page, prompt)
    page.get_by_role("button", name="Delete", exact=True).dblclick(delay=30)
    expect(page.locator("#history button")).to_have_count(2)
    page.get_by_role("button", name="Undo delete").click()
    expect(page.locator("#status")).to_contain_text("a cat")
    page.evaluate("async () => (await import('./page/history.js')).remembered()")
    page.reload()
    expect(page.locator("#history button")).to_have_count(3)
    assert page.locator("#history img").evaluate_all("all => all.map(each => each.alt)") == ["a cat", "an owl", "a fox"]


def test_on_a_phone_the_preview_and_errors_stay_in_view(page):
    page.get_by_label("Prompt", exact=True).fill("a fox")
    page.get_by_label("Steps", exact=True).fill("1000")
    page.locator("#restore").scroll_into_view_if_needed()
    page.keyboard.press("Control+Enter")
    expect(page.locator("#status")).to_contain_text("over the limit")
    assert is_in_view(page, "#status")
    page.get_by_label("Steps", exact=True).fill("60")
    page.get_by_role("button", name="Generate").click()
    expect(page.locator("#image")).to_be_visible()
    assert all(is_in_view(page, each) for each in ("#image", "#progress", "#status"))


def test_the_message_of_a_stopped_server_clears_when_it_is_back(browser):
    with contextlib.ExitStack() as stack:
        with serving("starter") as first:
            page = stack.enter_context(opened(browser, first.url))
            expect(page.locator("#model")).to_have_text("starter")
        page.get_by_label("Prompt", exact=True).fill("a fox")
        page.get_by_role("button", name="Generate").click()
        expect(page.locator("#status")).to_contain_text("The server cannot be reached.")
        with serving("starter", port=first.port):
            expect(page.locator("#status")).to_be_empty()
            generated(page)


def test_a_bad_value_in_a_folded_field_is_shown(page):
    page.get_by_label("Prompt", exact=True).fill("a fox")
    page.get_by_text("More settings").click()
    page.get_by_label("Hires scale").fill("99")
    page.get_by_text("More settings").click()
    page.get_by_role("button", name="Generate").click()
    expect(page.get_by_label("Hires scale")).to_be_focused()
    assert is_in_view(page, "[name=hires_scale]")


def test_the_same_file_loads_twice_and_a_transparent_one_changes_whole(page, tmp_path):
    (holed := blotches((64, 64), 0).convert("RGBA")).paste((0, 0, 0, 0), (20, 20, 30, 30))
    holed.save(path := tmp_path / "holed.png")
    for painted in (True, False):
        with page.expect_file_chooser() as choosing:
            page.locator("#file").click()
        choosing.value.set_files(path)
        expect(page.get_by_role("button", name="Undo stroke")).to_be_disabled()
        expect(page.locator("#file")).to_have_value("")
        if painted:
            expect(page.locator("#mask")).to_be_visible()
            stroke(page, (0.5, 0.5))
    page.get_by_label("Strength", exact=True).fill("1")
    assert changed(generated(page), holed).mean() > 0.95


def test_the_page_understands_or_explains_in_its_own_words(page):
    session = page.context.new_cdp_session(page)
    session.send("Storage.overrideQuotaForOrigin", {"origin": page.url.rstrip("/"), "quotaSize": 1})
    page.get_by_label("Size").fill("128 x 64 ")
    assert generated(page, "a foxx").size == (128, 64)
    expect(page.locator("#notes li")).to_contain_text(["the unknown word 'foxx' (try 'fox')"])
    page.get_by_label("Size").fill("128")
    generated(page)
    expect(page.locator("#notes li")).to_contain_text(["generate at that size with Hires scale", "storage is full"])
    page.get_by_label("Guidance", exact=True).fill("101")
    page.get_by_role("button", name="Generate").click()
    expect(page.locator("#status")).to_have_text("Guidance: give a number from 0 to 100.")
    page.evaluate("() => sessionStorage.setItem('key', 'revoked')")
    page.get_by_role("button", name="Generate").click()
    expect(page.locator("#status")).to_contain_text("This API key is not valid.")
    expect(page.get_by_label("API key")).to_be_focused()


def test_a_model_offers_only_what_it_takes(page):
    def offered():
        names = page.locator("#settings [name]").evaluate_all(
            "all => all.filter(each => !each.disabled).map(each => each.name)"
        )
        return {*names} & {"true_cfg_scale", "guidance_rescale", "hires_scale", "shift"}, page.locator(
            "#input"
        ).is_visible()

    assert offered() == ({"hires_scale", "shift"}, True)
    page.locator("[name=model]").select_option("flux")
    assert offered() == ({"hires_scale", "shift", "true_cfg_scale"}, True)
    page.get_by_text("More settings").click()
    page.get_by_label("True CFG").fill("2")
    page.locator("[name=model]").select_option("krea")
    assert offered() == ({"shift"}, False)
    expect(page.get_by_label(HOSTILE)).to_have_count(0)
    page.get_by_label("Size").fill("32")
    assert record_of(generated(page))["model"].startswith("krea")


@pytest.fixture
def firefox(server, tmp_path):
    """Playwright drives only its own build of Firefox, so this goes through Mozilla's Marionette."""
    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("it needs Firefox")
    (profile := tmp_path / "profile").mkdir()
    # Nothing but the page may be reached: all other traffic goes to a proxy on a closed port.
    settings = {"marionette.port": (port := free_port()), "network.proxy.type": 1, "network.trr.mode": 5}
    for kind in ("http", "ssl"):
        settings |= {f"network.proxy.{kind}": "127.0.0.1", f"network.proxy.{kind}_port": free_port()}
    settings |= {"network.proxy.allow_bypass": False, "network.proxy.failover_direct": False}
    settings |= {"network.captive-portal-service.enabled": False, "network.connectivity-service.enabled": False}
    (profile / "user.js").write_text("".join(f'user_pref("{k}", {json.dumps(v)});\n' for k, v in settings.items()))
    words = program, "--headless", "--marionette", "--no-remote", "--profile", profile
    process = subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        driver = Marionette(port=port)
        driver.start_session(timeout=120)
        driver.set_window_rect(width=1200, height=1400)
        driver.navigate(server.url)
        yield driver
    finally:
        process.kill()
        process.wait()


@pytest.mark.exhaustive
def test_the_main_paths_in_firefox(firefox, server, tmp_path):
    def find(selector):
        wait_until(lambda: firefox.find_element("css selector", selector).is_displayed(), 60)
        return firefox.find_element("css selector", selector)

    def wait_for_history(count):
        wait_until(lambda: len(firefox.find_elements("css selector", "#history button")) == count, 60)

    def draw(count):
        find("#generate").click()
        wait_for_history(count)
        wait_until(lambda: not find("#cancel").is_enabled(), 60)
        return decoded(firefox.execute_async_script(PIXELS).partition(",")[2]).convert("RGB")

    find("#key").send_keys("secret\ue007")
    wait_until(lambda: find("#model").text == "starter", 60)
    for name, text in (("prompt", "a fox"), ("num_inference_steps", "2"), ("seed", str(2**62 + 1))):
        find(f"[name={name}]").send_keys(text)
    first, expected = draw(1), server.image(seed=2**62 + 1, num_inference_steps=2)
    assert difference(first, expected) <= 1
    (saved := tmp_path / "first.png").write_bytes(encode_png(expected, record_of(expected)))

    find("#change").click()
    side, mouse = find("#mask").rect["width"], firefox.actions.sequence("pointer", "mouse", {"pointerType": "mouse"})
    for index, (x, y) in enumerate([(-0.3, -0.25), (0.1, -0.24), (-0.3, -0.23)]):
        mouse.pointer_move(int(x * side), int(y * side), origin=find("#mask"))
        if not index:
            mouse.pointer_down()
    mouse.pointer_up().perform()
    rows, columns = np.nonzero(changed(draw(2), first))
    bounds = np.array([rows.min(), rows.max(), columns.min(), columns.max()]) / 64
    assert bounds == pytest.approx([0.19, 0.33, 0.14, 0.66], abs=0.04)

    find("#restore").send_keys(str(saved))
    wait_until(lambda: find("#status").text == "Settings restored.", 60)
    assert difference(draw(3), first) == 0
    find("#forget").click()
    wait_for_history(2)
    find("#recover").click()
    wait_for_history(3)


def test_a_server_without_metadata_shows_results_and_restores_a_jpeg(browser, server):
    jpeg = server.post(prompt="an owl ☃", seed=5, num_inference_steps=2, output_format="jpeg").json()["data"][0]
    with serving("starter", "--no-metadata") as bare, opened(browser, bare.url) as page:
        expect(page.locator("#model")).to_have_text("starter")
        assert generated(page).info == {}
        page.evaluate(DROP, jpeg["b64_json"])
        expect(page.get_by_label("Prompt", exact=True)).to_have_value("an owl ☃")
