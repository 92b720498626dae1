"""A1111's `extra-single-image` route, which diffloom supports with plain resampling filters."""

import math

from PIL import Image, ImageOps

from diffloom.data.images import BadImageError, count_pixels, decode_layers
from diffloom.serving.a1111.bodies import Upscale
from diffloom.serving.http.errors import ApiError
from diffloom.serving.requests.uploads import from_base64
from diffloom.serving.settings import MAX_INPUT_PIXELS

UPSCALERS = {"None": None, "Lanczos": Image.Resampling.LANCZOS, "Nearest": Image.Resampling.NEAREST}


def upscale(body: Upscale) -> Image.Image:
    """Return the request's image at the size that it asks for."""
    unsupported = ["gfpgan_visibility", "codeformer_visibility"]
    if body.extra("upscaler_2") not in (None, "None"):
        unsupported.append("extras_upscaler_2_visibility")
    if name := next(filter(body.extra, unsupported), None):
        raise ApiError(400, f"diffloom does not support {name}; set it to 0", name)
    if body.upscaler_1 not in UPSCALERS:
        raise ApiError(400, f"there is no such upscaler; choose from {', '.join(UPSCALERS)}", "upscaler_1")
    content = from_base64(body.image, "image")
    try:
        if count_pixels(content) > MAX_INPUT_PIXELS:
            raise ApiError(400, f"the image has over {MAX_INPUT_PIXELS:,} pixels; scale it down", "image")
        rgb, alpha = decode_layers(content)
    except BadImageError as error:
        raise ApiError(400, f"the image {error}", "image") from None
    image = Image.merge("RGBA", (*rgb.split(), alpha)) if alpha else rgb
    if (resampling := UPSCALERS[body.upscaler_1]) is None:  # As in A1111, "None" leaves the image unchanged.
        return image
    target = body.upscaling_resize_w, body.upscaling_resize_h
    scale = max(target[0] / image.width, target[1] / image.height) if body.resize_mode else body.upscaling_resize
    crops = body.resize_mode and body.upscaling_crop
    size = target if crops else (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    if math.prod(size) > MAX_INPUT_PIXELS:
        raise ApiError(400, f"the result would have over {MAX_INPUT_PIXELS:,} pixels; upscale less", "upscaling_resize")
    return ImageOps.fit(image, size, resampling) if crops else image.resize(size, resampling)
