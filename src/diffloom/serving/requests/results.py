"""Turning a worker's result into the file that the client gets: cropped, with its metadata record, and encoded."""

import base64
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image

from diffloom.generation.cutouts import flattened
from diffloom.generation.inputs import cropped
from diffloom.generation.records import record_of
from diffloom.loras.choice import AdapterChoice
from diffloom.media.encoding import encode_image, encode_png, encode_video
from diffloom.media.file_index import remember_location
from diffloom.media.records import without_folders
from diffloom.media.videos import Video
from diffloom.options import Prompt
from diffloom.serving.queue.messages import Finished, ImageJob
from diffloom.serving.requests.validation import ClientRequest, RequestValidator


@dataclass(frozen=True)
class Encoding:
    """The file format of a response's images, and the quality if that format is lossy."""

    format: str = "png"
    quality: int = 100

    def encode(self, image: Image.Image | Video, record: dict[str, Any] | None = None) -> bytes:
        if isinstance(image, Video):
            return encode_video(image, record, self.format)
        if self.format == "png":
            return encode_png(image, record, compress_level=1)  # Several times faster, and only a tenth larger.
        return encode_image(flattened(image) if self.format == "jpeg" else image, record, self.format, self.quality)

    def encode_preview(self, preview: Image.Image, job: ImageJob) -> bytes:
        """Enlarge a preview to the job's size, and encode it."""
        return self.encode(preview.resize((job.sampling.width, job.sampling.height), Image.Resampling.BICUBIC))


@dataclass(frozen=True)
class EncodedImage:
    """A finished image or video as a file, with the job that made it and its metadata record."""

    job: ImageJob
    content: bytes
    record: dict[str, Any]


def as_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def postprocess(
    validator: RequestValidator, request: ClientRequest, job: ImageJob, result: Finished
) -> tuple[Any, dict[str, Any]]:
    """Return the final image or video, and its metadata record with names in place of the server's paths."""
    image = request.uploads.restore(result.image, at_own_size=job.at_own_size, padding=job.sampling.padding)
    is_flattened = request.uploads.keeps_alpha == "nowhere" and validator.model.family.autoencoder.has_alpha
    if is_flattened:
        image = flattened(image)
    if request.crop:
        image = _centre_crop(image, request.crop)
    adapters = tuple(AdapterChoice(file.name, scale, file.portion, file.in_prompt) for file, scale in job.adapters)
    size = None if job.at_own_size else "{}x{}".format(*image.size)
    prompt = Prompt(job.prompt, seed=job.seed, adapters=adapters, size=size, scheduler=job.scheduler, shift=job.shift)
    identities = result.settings["identities"]
    record = {
        **result.settings,
        **record_of(validator.assembly, prompt, job.sampling, job.inputs.records, image.size),
        "prompt_syntax": job.prompt_syntax,
        "served_as": job.model,
        "identities": identities | {"adapters": [*identities["adapters"], *result.adapter_digests]},
    }
    if is_flattened:
        record["opaque"] = True
    if image.size != result.image.size and "hires" in record:
        record["hires"]["cropped"] = True
    elif request.crop:
        record["asked_size"] = "{}x{}".format(*result.image.size)
    for (file, _), digest in zip(job.adapters, result.adapter_digests, strict=False):
        remember_location(file.name, digest, file.path)
    names = {*(adapter.path for adapter in adapters), *(upload["path"] for upload in job.inputs.records)}
    return image, without_folders(record, names - validator.public_names.keys())


def _centre_crop(result: Any, size: tuple[int, int]) -> Any:
    """Crop an image, or each frame of a video, around its centre. One that is too small is enlarged first."""
    if isinstance(result, Video):
        return replace(result, frames=[_centre_crop(frame, size) for frame in result.frames])
    left = (result.width - size[0]) // 2
    top = (result.height - size[1]) // 2
    if min(left, top) < 0:
        return cropped(result, size)
    return result.crop((left, top, left + size[0], top + size[1]))
