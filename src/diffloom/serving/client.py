"""`generate` through a server. It imports no torch."""

import base64
import hashlib
import io
import json
import os
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
from PIL import Image, ImageOps

from diffloom.data.images import BadImageError, decode_image, decode_layers
from diffloom.errors import DiffloomError, InputError
from diffloom.generation.grid import Grid
from diffloom.generation.output import Output
from diffloom.generation.request import Request
from diffloom.io.logs import log
from diffloom.io.storage import require_writable_folder
from diffloom.media.encoding import record_in
from diffloom.media.records import without_folders
from diffloom.options import InputFiles, LoadOptions, Prompt, parse_size
from diffloom.serving.settings import KEY_VARIABLE, is_loopback

_AT_ONCE = 8
_PER_IMAGE = (
    "prompt",
    "seed",
    "negative",
    "width",
    "height",
    "task",
    "strength",
    "control_scales",
    "control_modes",
    "inputs",
    "asked_size",
    "switched_adapters",
    "hires",
    "padding",
    "variation",
    "preset_settings",
)
_ALSO_PER_IMAGE = "steps", "guidance", "adapters"
_NO_SETTINGS = "version", "minor_version", "identities"


def generate(address: str, options: LoadOptions, request: Request, output: str, grid: Grid | None) -> dict[str, Any]:
    started = time.perf_counter()
    require_writable_folder(Path(output))
    seed = secrets.randbelow(2**32) if request.seed is None else request.seed
    images = (grid.expand(request, seed) if grid else request).images(seed)
    shared: dict[str, Any] = {"true_cfg_scale": request.true_cfg, "shift": options.shift}
    shared |= {"guidance_rescale": request.guidance_rescale, "prompt_syntax": options.prompt_syntax}
    shared |= {"control_scale": list(request.control_scales), "control_mode": list(request.control_modes)}
    address, _, model = address.partition("#")
    shared |= {"model": model or None, "only_masked": request.only_masked or None, "padding": request.padding}
    if hires := request.hires:
        shared |= {"hires_scale": hires.scale, "hires_strength": hires.strength, "hires_steps": hires.steps}
    if request.variation:
        shared |= dict(zip(("variation_seed", "variation_strength"), request.variation, strict=True))
    files = Output(output, request, is_video=False)
    for prompt in map(request.complete, request.prompts) if files.is_limited else ():
        size = parse_size(prompt.size or "1")
        files.check(prompt, size, is_transparent=not request.opaque and _is_cutout(prompt.inputs.image))
    written: list[dict[str, Any]] = []
    settings: dict[str, Any] = {}
    at_once = request.batch_size or _AT_ONCE
    pool = ThreadPoolExecutor(at_once)
    with _connect(address, options.timeout) as client:

        def draw(prompt: Prompt) -> tuple[Image.Image, dict[str, Any]]:
            adapters = [
                {"name": each.path, "scale": each.scale} if each.has_own_scale else {"name": each.path}
                for each in (*options.adapters, *prompt.adapters)
            ]
            own = {"lora": adapters, "scheduler": prompt.scheduler or options.scheduler}
            if request.opaque and prompt.inputs.image and not prompt.inputs.mask:
                own["background"] = "opaque"
            return _draw(client, prompt, shared | own)

        try:
            for start in range(0, len(images), 16 * at_once):
                part = images[start : start + 16 * at_once]
                for prompt, (image, record) in zip(part, pool.map(draw, part), strict=True):
                    if request.crop:
                        image = ImageOps.fit(image, request.crop, Image.Resampling.LANCZOS)
                        record |= {
                            "width": image.width,
                            "height": image.height,
                            "hires": record["hires"] | {"cropped": True},
                        }
                    path = files.write(files.encode(image, _to_store(record), prompt), prompt)
                    own = {name: record[name] for name in (*_PER_IMAGE, *_ALSO_PER_IMAGE) if name in record}
                    written.append({"path": str(path), **own})
                    settings = {
                        name: value for name, value in record.items() if name not in (*_PER_IMAGE, *_NO_SETTINGS)
                    }
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
    return {"images": written, "settings": settings, "seconds": round(time.perf_counter() - started, 2)}


def _to_store(record: dict[str, Any]) -> dict[str, Any] | None:
    """Return the record for the file. Only its inputs are this machine's. A server may send no record at all."""
    if "version" not in record:
        return None
    return record | without_folders({"inputs": record["inputs"]}) if "inputs" in record else record


def _is_cutout(path: str | None) -> bool:
    try:
        return path is not None and decode_layers(_read("image", path))[1] is not None
    except BadImageError as error:
        raise InputError(f"the image {path} {error}") from None


def _connect(address: str, timeout: float) -> httpx.Client:
    key = os.environ.get(KEY_VARIABLE)
    try:
        url = httpx.URL(address.rstrip("/").removesuffix("/v1"))
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return httpx.Client(base_url=url, headers=headers, timeout=timeout, trust_env=not is_loopback(url.host))
    except (httpx.InvalidURL, UnicodeError) as error:
        raise InputError(f"{address} is not a valid address ({error}); write one like http://127.0.0.1:8000") from None


def _draw(client: httpx.Client, prompt: Prompt, shared: dict[str, Any]) -> tuple[Image.Image, dict[str, Any]]:
    inputs = prompt.inputs
    named = [("image", inputs.image), ("mask", inputs.mask)]
    named += [*(("reference", each) for each in inputs.references), *(("control", each) for each in inputs.controls)]
    files = [(role, path, _read(role, path)) for role, path in named if path]
    fields = shared | {"prompt": prompt.text, "seed": prompt.seed, "size": prompt.size, "strength": prompt.strength}
    fields |= {
        "negative_prompt": prompt.negative,
        "num_inference_steps": prompt.steps,
        "guidance_scale": prompt.guidance,
    }
    fields["control"] = [base64.b64encode(content).decode() for role, _, content in files if role == "control"]
    unused = () if inputs.mask else ("only_masked", "padding")
    fields = {name: value for name, value in fields.items() if value is not None and name not in unused}
    if inputs.image or inputs.references:
        fields |= {"lora": json.dumps(fields["lora"]), "task": "edit" if inputs.references else "redraw"}
        uploads = [
            ("mask", _plain_mask(inputs)) if role == "mask" else ("image", content)
            for role, _, content in files
            if role != "control"
        ]
        answer = _post(client, "/v1/images/edits", data=fields, files=uploads)
    else:
        answer = _post(client, "/v1/images/generations", json=fields)
    image = Image.open(io.BytesIO(base64.b64decode(answer["data"][0]["b64_json"])))
    record = record_in(image) or {
        "prompt": prompt.text,
        "seed": prompt.seed,
        "width": image.width,
        "height": image.height,
    }
    for note in answer.get("notes", ()):
        log.info("%s", note)
    if files:
        record["asked_size"] = record["asked_size"] if "padding" in record else prompt.size
        record["inputs"] = [
            {"role": role, "path": path, "sha256": hashlib.sha256(content).hexdigest()} for role, path, content in files
        ]
    return image, record


def _read(role: str, path: str) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except (OSError, RuntimeError) as error:
        raise InputError(f"the {role} {path} cannot be read ({getattr(error, 'strerror', error)})") from None


def _plain_mask(inputs: InputFiles) -> bytes:
    """Return the mask in black and white, since the route reads transparency as OpenAI does, and not as people do."""
    from diffloom.data.masks import seen_mask

    subject = f"the image {inputs.image}"
    try:
        image, subject = decode_image(_read("image", str(inputs.image))), f"the mask {inputs.mask}"
        mask = seen_mask(_read("mask", str(inputs.mask)), image)
    except BadImageError as error:
        raise InputError(f"{subject} {error}") from None
    if mask.reading:
        log.info("%s %s", subject, mask.reading)
    mask.image.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def _post(client: httpx.Client, route: str, **body: Any) -> Any:
    try:
        while (response := client.post(route, **body)).status_code == httpx.codes.TOO_MANY_REQUESTS:
            time.sleep(float(response.headers.get("Retry-After", 1)))
        answer = response.json()
        if response.is_success:
            return answer
        message = answer["error"]["message"]
    except httpx.HTTPError as error:
        raise DiffloomError(f"no answer from {client.base_url} ({error}); is `diffloom serve` running?") from None
    except (ValueError, KeyError, TypeError):
        raise DiffloomError(f"{client.base_url} does not answer as `diffloom serve` does") from None
    if response.status_code == httpx.codes.UNAUTHORIZED:
        message = f"the API key is missing or wrong; set {KEY_VARIABLE} to the server's key"
    raise (InputError if response.is_client_error else DiffloomError)(f"the server refused: {message}")
