"""Translating the body of an OpenAI image or video request into a `ClientRequest`."""

from contextlib import suppress

from diffloom.data.images import BadImageError, count_pixels, decode_layers
from diffloom.data.masks import openai_mask, outline_mask, transparent_part
from diffloom.errors import InputError
from diffloom.generation.inputs import cropped
from diffloom.generation.request import Hires
from diffloom.loras.choice import AdapterChoice
from diffloom.options import parse_size
from diffloom.serving.http.errors import ApiError
from diffloom.serving.openai.bodies import Body, Edit, Generation, VideoRequest
from diffloom.serving.requests.service import Service
from diffloom.serving.requests.uploads import Uploads, from_base64
from diffloom.serving.requests.validation import ClientRequest, RequestValidator
from diffloom.serving.settings import MAX_INPUT_PIXELS, MAX_INPUTS

_OPENAI_MODELS = "dall-e", "gpt-image", "chatgpt-image"
"""The prefixes of OpenAI's model names, which mean the default model. Some clients can send no other name."""
_OPENAI_SIZE_MULTIPLE = 16
_REQUIRED_WITH = {
    "hires_strength": "hires_scale",
    "hires_steps": "hires_scale",
    "variation_seed": "variation_strength",
    "variation_strength": "variation_seed",
}


def model_not_found(name: str) -> ApiError:
    return ApiError(404, f"there is no model {name[:100]!r}; /v1/models lists them", "model", "model_not_found")


def translate_image_request(body: Generation, service: Service) -> ClientRequest:
    """Convert the body of /v1/images/generations or /v1/images/edits to a `ClientRequest`."""
    request, validator = _base_request(body, body.model, service)
    for name, required in _REQUIRED_WITH.items():
        if getattr(body, name) is not None and getattr(body, required) is None:
            raise ApiError(400, f"{name} needs {required}; add that, or leave out {name}", name)
    if body.hires_scale:
        request.settings["hires"] = Hires(body.hires_scale, body.hires_strength or Hires.strength, body.hires_steps)
    if body.variation_seed is not None:
        request.settings["variation"] = body.variation_seed, body.variation_strength
    # Some stock pipelines call their only guidance true_cfg_scale, so that field sets it too.
    if "true_cfg" in request.settings and validator.model.family.pipelines.call_names["guidance"] != "guidance_scale":
        request.settings["guidance"] = request.settings.pop("true_cfg")
    request.uploads.controls = [from_base64(image, "control") for image in body.control]
    request.output_format = body.output_format
    request.reports_steps = body.stream
    request.previews = body.partial_images if body.stream else 0
    if body.background == "opaque" or body.output_format == "jpeg":
        request.uploads.keeps_alpha = "nowhere"
    if isinstance(body, Edit):
        _add_images(request, body, validator)
    if size := _size_of(body):
        if request.settings.get("only_masked") or any(side % _OPENAI_SIZE_MULTIPLE for side in size):
            request.settings["size"] = body.size
        else:
            validator.set_size(request, size)
    if body.background == "transparent":
        _ask_for_transparency(request, validator)
    return request


def _ask_for_transparency(request: ClientRequest, validator: RequestValidator) -> None:
    """Ask the model for a transparent background, or refuse the request if its result could not have one."""
    family = validator.model.family
    if not family.autoencoder.has_alpha and not _keeps_transparency(request.uploads):
        message = "the model cannot generate transparency; it can only keep that of an uploaded image, as png or webp"
        raise ApiError(400, message, "background")
    if request.output_format == "jpeg":
        raise ApiError(400, "a JPEG cannot be transparent; set output_format to png or webp", "background")
    before, _, after = family.pipelines.transparent_prompt.partition("{}")
    if not request.prompt.startswith(before):
        request.prompt = before + request.prompt.rstrip(". ") + after


def translate_video_request(body: VideoRequest, service: Service) -> ClientRequest:
    """Convert the body of /v1/videos to a `ClientRequest`.

    If it names no model, or one of OpenAI's Sora models, the server's first video model is used.
    """
    model = body.model
    if not model or (model.startswith("sora") and model not in service.model_names):
        model = next((name for name, served in service.validators.items() if served.model.latent_space.is_video), None)
    request, validator = _base_request(body, model, service)
    if body.seconds and body.num_frames:
        raise ApiError(400, "give either seconds or num_frames, but not both", "seconds")
    if body.seconds:
        fps = body.fps or validator.defaults.fps or 1
        request.settings["frames"] = validator.model.latent_space.nearest_frames(body.seconds * fps)
    request.settings["prompt_syntax"] = "plain"
    request.uploads = Uploads(image=body.input_reference, last_image=body.last_image)
    request.field_names = {"image": "input_reference"}
    request.is_video = True
    request.reports_steps = True
    if body.hires_scale:
        request.settings["hires"] = Hires(body.hires_scale, has_own_strength=False)
    if size := _size_of(body):
        if size[0] % 2 or size[1] % 2:
            raise ApiError(400, "an MP4's width and height must be even; give another size", "size")
        validator.set_size(request, size, cropped)
        if request.crop and body.hires_scale:
            request.crop = round(size[0] * body.hires_scale), round(size[1] * body.hires_scale)
    return request


def _base_request(body: Body, model: str | None, service: Service) -> tuple[ClientRequest, RequestValidator]:
    """Build a `ClientRequest` from the fields that image and video bodies share: the prompt, LoRAs and settings.

    The `RequestValidator` of the chosen model is returned with it.
    """
    model_name, lora_name = _split_model_name(model, service)
    validator = service.validator(model_name)
    loras = [AdapterChoice(lora.name, lora.scale, has_own_scale="scale" in lora.model_fields_set) for lora in body.lora]
    if lora_name and all(lora.path != lora_name for lora in loras):
        loras.insert(0, AdapterChoice(lora_name, has_own_scale=False))
    return ClientRequest(body.prompt, body.settings(), loras, model=validator.name), validator


def _split_model_name(name: str | None, service: Service) -> tuple[str | None, str | None]:
    """Return the model and the LoRA in a `model` field, which is MODEL, MODEL/LORA, or a LoRA of the default model."""
    if not name or name in service.model_names:
        return name, None
    for model in service.model_names:
        if name.startswith(f"{model}/") and service.validator(model).has_adapter(name.removeprefix(f"{model}/")):
            return model, name.removeprefix(f"{model}/")
    if (default := service.validators.get(service.model_names[0])) and default.has_adapter(name):
        return None, name
    if name.startswith(_OPENAI_MODELS):
        return None, None
    raise model_not_found(name)


def _size_of(body: Body) -> tuple[int, int] | None:
    """Return the size that a request asks for, or None if it leaves that to the server."""
    try:
        return None if not body.size or body.size == "auto" else parse_size(body.size)
    except InputError as error:
        raise ApiError(400, str(error), "size") from None


def _add_images(request: ClientRequest, body: Edit, validator: RequestValidator) -> None:
    """Add an edit's images: as references if the model edits by instruction, and else for img2img or inpainting."""
    model = validator.model
    uploads = request.uploads
    prefers_editing = "edit" in model.tasks and (model.own_task == "edit" or "redraw" not in model.tasks)
    is_edit = body.mask is None and (body.task == "edit" if body.task else prefers_editing and body.strength is None)
    # The first images count: Open WebUI sends a chat's latest image first, and OpenAI's mask is for the first.
    limit = (model.family.pipelines.most_references or MAX_INPUTS) if is_edit else 1
    if len(body.image) > limit:
        taken = "one image, so only the first" if limit == 1 else f"{limit} images, so only the first {limit}"
        request.notes.append(f"this task takes {taken} of the {len(body.image)} {'was' if limit == 1 else 'were'} used")
    if is_edit:
        uploads.references = body.image[:limit]
        return
    image = uploads.image = body.image[0]
    uploads.mask = body.mask
    uploads.read_mask = openai_mask
    with suppress(BadImageError):  # The validator reports a bad image when it decodes it.
        # Without a mask, the image's own transparency is the mask.
        if body.mask is None and body.task is None and count_pixels(image) <= MAX_INPUT_PIXELS:
            part = transparent_part(image)
            uploads.mask = image if part else None
            if part and (body.background == "transparent" or (part == "background" and body.background != "opaque")):
                uploads.read_mask = outline_mask  # The image is a cut-out, so the object is inpainted.
                uploads.keeps_alpha = "nowhere" if body.output_format == "jpeg" else "everywhere"


def _keeps_transparency(uploads: Uploads) -> bool:
    """Return whether the result will keep transparency from the uploaded image.

    An unreadable or oversized upload gives True, so that the validator reports the real problem later.
    """
    if uploads.image is None or uploads.keeps_alpha == "nowhere":
        return False
    with suppress(BadImageError):
        return count_pixels(uploads.image) > MAX_INPUT_PIXELS or decode_layers(uploads.image)[1] is not None
    return True
