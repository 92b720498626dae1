"""Running `diffloom generate` through a server's OpenAI API. This module imports no torch."""

import base64
import functools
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
from diffloom.generation.request import GenerationRequest, as_http_field
from diffloom.io.logs import log
from diffloom.io.storage import require_writable_folder
from diffloom.media.encoding import record_in
from diffloom.media.records import without_folders
from diffloom.options import LoadOptions, Prompt, parse_size
from diffloom.serving.requests.fields import HTTP_OPTIONS, PER_REQUEST_OPTIONS
from diffloom.serving.settings import KEY_VARIABLE, is_loopback

_CONCURRENT_REQUESTS = 8
_PER_IMAGE_KEYS = (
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
"""The keys of an image's record that the command's result lists for each image, and not under `settings`."""
_KEYS_IN_BOTH = "steps", "guidance", "adapters"
_UNLISTED_KEYS = "version", "identities"


def generate(
    address: str, options: LoadOptions, request: GenerationRequest, output: str, grid: Grid | None
) -> dict[str, Any]:
    """Ask the server at `URL[#MODEL]` for each image, write the files, and return the same result as a local run."""
    started = time.perf_counter()
    require_writable_folder(Path(output))
    seed = secrets.randbelow(2**32) if request.seed is None else request.seed
    prompts = (grid.expand(request, seed) if grid else request).images(seed)
    files = Output(output, request, is_video=False)
    for prompt in map(request.complete, request.prompts) if files.is_limited else ():
        is_transparent = not request.opaque and _has_transparency(prompt.inputs.image)
        files.check(prompt, parse_size(prompt.size or "1"), is_transparent=is_transparent)
    url, _, model = address.partition("#")
    written = []
    settings = {}
    concurrency = request.batch_size or _CONCURRENT_REQUESTS
    pool = ThreadPoolExecutor(concurrency)
    with _connect(url, options.timeout) as client:
        fetch = functools.partial(_fetch_image, client, model, request, options)
        try:
            # Submitting in chunks bounds the number of finished images that wait in memory.
            for start in range(0, len(prompts), 16 * concurrency):
                chunk = prompts[start : start + 16 * concurrency]
                for prompt, (image, record) in zip(chunk, pool.map(fetch, chunk), strict=True):
                    path = files.write(files.encode(image, _record_to_store(record), prompt), prompt)
                    own = {key: record[key] for key in (*_PER_IMAGE_KEYS, *_KEYS_IN_BOTH) if key in record}
                    written.append({"path": str(path), **own})
                    settings = {key: record[key] for key in record if key not in (*_PER_IMAGE_KEYS, *_UNLISTED_KEYS)}
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
    return {"images": written, "settings": settings, "seconds": round(time.perf_counter() - started, 2)}


def _connect(address: str, timeout: float) -> httpx.Client:
    key = os.environ.get(KEY_VARIABLE)
    try:
        url = httpx.URL(address.rstrip("/").removesuffix("/v1"))
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return httpx.Client(base_url=url, headers=headers, timeout=timeout, trust_env=not is_loopback(url.host))
    except (httpx.InvalidURL, UnicodeError) as error:
        raise InputError(f"{address} is not a valid address ({error}); write one like http://127.0.0.1:8000") from None


def _http_fields(model: str, request: GenerationRequest, options: LoadOptions, prompt: Prompt) -> dict[str, Any]:
    """Return the HTTP fields for one image, without its input files."""
    fields: dict[str, Any] = {}
    for name, option in HTTP_OPTIONS.items():
        if name in PER_REQUEST_OPTIONS:
            value = getattr(prompt, name, None) or getattr(options, name)
        else:  # The prompt is complete, so it has the request's value for each setting that a prompt can have.
            value = getattr(prompt if hasattr(prompt, name) else request, name)
        fields[as_http_field(str(option.keyword))] = None if value is False else value
    fields |= {"prompt": prompt.text, "n": 1, "size": prompt.size, "model": model or None}
    fields["lora"] = [
        {"name": lora.path, "scale": lora.scale} if lora.has_own_scale else {"name": lora.path}
        for lora in (*options.adapters, *prompt.adapters)
    ]
    if hires := request.hires:
        fields |= {"hires_scale": hires.scale, "hires_strength": hires.strength, "hires_steps": hires.steps}
    if request.variation:
        fields["variation_seed"], fields["variation_strength"] = request.variation
    if not prompt.inputs.mask:
        fields |= {"only_masked": None, "padding": None}
        if request.opaque:
            fields["background"] = "opaque"
    return {name: value for name, value in fields.items() if value is not None}


def _fetch_image(
    client: httpx.Client, model: str, request: GenerationRequest, options: LoadOptions, prompt: Prompt
) -> tuple[Image.Image, dict[str, Any]]:
    """Have the server generate one image, and return it with its generation metadata.

    The metadata names the input files by their paths on this machine.
    """
    inputs = prompt.inputs
    paths = {"image": [inputs.image], "mask": [inputs.mask], "reference": inputs.references, "control": inputs.controls}
    files = [(role, path, _read(role, path)) for role in paths for path in paths[role] if path]
    fields = _http_fields(model, request, options, prompt)
    fields["control"] = [base64.b64encode(content).decode() for role, _, content in files if role == "control"]
    if uploads := [("image", content) for role, _, content in files if role in ("image", "reference")]:
        if inputs.image and inputs.mask:
            uploads.append(("mask", _black_and_white_mask(inputs.image, inputs.mask)))
        fields |= {"lora": json.dumps(fields["lora"]), "task": "edit" if inputs.references else "redraw"}
        response = _post(client, "/v1/images/edits", data=fields, files=uploads)
    else:
        response = _post(client, "/v1/images/generations", json=fields)
    for note in response.get("notes", ()):
        log.info("%s", note)

    image: Image.Image = Image.open(io.BytesIO(base64.b64decode(response["data"][0]["b64_json"])))
    record = record_in(image) or {"prompt": prompt.text, "seed": prompt.seed}
    if files:
        record["asked_size"] = record["asked_size"] if "padding" in record else prompt.size
        record["inputs"] = [
            {"role": role, "path": path, "sha256": hashlib.sha256(content).hexdigest()} for role, path, content in files
        ]
    if request.crop:
        image = ImageOps.fit(image, request.crop, Image.Resampling.LANCZOS)
        record["hires"] = record.get("hires", {}) | {"cropped": True}
    return image, record | {"width": image.width, "height": image.height}


def _record_to_store(record: dict[str, Any]) -> dict[str, Any] | None:
    """Return the metadata to embed in a saved image, without local folder names, or None if the server sent none."""
    if "version" not in record:
        return None
    return record | without_folders({"inputs": record["inputs"]}) if "inputs" in record else record


def _read(role: str, path: str) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except (OSError, RuntimeError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"the {role} {path} cannot be read ({reason}); give an image file") from None


def _has_transparency(path: str | None) -> bool:
    try:
        return path is not None and decode_layers(_read("image", path))[1] is not None
    except BadImageError as error:
        raise InputError(f"the image {path} {error}") from None


def _black_and_white_mask(image_path: str, mask_path: str) -> bytes:
    """Return a mask as an opaque PNG, since the server would read its transparency by OpenAI's rules, and not ours."""
    from diffloom.data.masks import seen_mask

    subject = f"the image {image_path}"
    try:
        image = decode_image(_read("image", image_path))
        subject = f"the mask {mask_path}"
        mask = seen_mask(_read("mask", mask_path), image)
    except BadImageError as error:
        raise InputError(f"{subject} {error}") from None
    if mask.reading:
        log.info("%s %s", subject, mask.reading)
    buffer = io.BytesIO()
    mask.image.save(buffer, "PNG")
    return buffer.getvalue()


def _post(client: httpx.Client, route: str, **body: Any) -> Any:
    """Send a request, retrying while the server's queue is full, and return the response's JSON."""
    try:
        while (response := client.post(route, **body)).status_code == httpx.codes.TOO_MANY_REQUESTS:
            time.sleep(float(response.headers.get("Retry-After", 1)))
        if response.is_success:
            return response.json()
        message = response.json()["error"]["message"]
    except httpx.HTTPError as error:
        raise DiffloomError(f"no answer from {client.base_url} ({error}); is `diffloom serve` running?") from None
    except (ValueError, KeyError, TypeError):
        raise DiffloomError(f"{client.base_url} is not a diffloom server; check the address") from None
    if response.status_code == httpx.codes.UNAUTHORIZED:
        message = f"the API key is missing or wrong; set {KEY_VARIABLE} to the server's key"
    raise (InputError if response.is_client_error else DiffloomError)(f"the server refused: {message}")
