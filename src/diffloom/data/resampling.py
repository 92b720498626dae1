"""Resizing an image as other trainers do. Most use OpenCV, whose filters give other pixels than Pillow's."""

import numpy as np
from PIL import Image

_PILLOW_FILTERS = {
    "lanczos": Image.Resampling.LANCZOS,
    "nearest": Image.Resampling.NEAREST,
    "box": Image.Resampling.BOX,
    "pillow_bicubic": Image.Resampling.BICUBIC,
}
FILTERS = ("area", "bilinear", "bicubic", *_PILLOW_FILTERS)


def resized(image: Image.Image, size: tuple[int, int], name: str) -> Image.Image:
    """Resize an image with the named filter. `area` only shrinks, and is replaced by Lanczos for enlarging."""
    if name == "area" and (size[0] > image.width or size[1] > image.height):
        name = "lanczos"
    if name in _PILLOW_FILTERS or size == image.size:
        return image.resize(size, _PILLOW_FILTERS.get(name))
    if image.mode == "RGBA":  # As in Pillow, the hidden colours of transparent pixels must not bleed into an edge.
        return resized(image.convert("RGBa"), size, name).convert("RGBA")
    values = np.asarray(image)
    for length in reversed(size):  # The rows, and then the columns.
        indices, weights = _taps(len(values), length, name)
        total = np.zeros((length, *values.shape[1:]), np.float32)
        for index, weight in zip(indices.T, weights.T.astype(np.float32), strict=True):
            total += values[index.clip(0, len(values) - 1)] * weight.reshape(-1, *[1] * (values.ndim - 1))
        values = total.swapaxes(0, 1)
    return Image.frombytes(image.mode, size, values.round().clip(0, 255).astype(np.uint8).tobytes())


def _taps(before: int, after: int, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the source indices and weights of each output pixel, for resizing one axis from `before` to `after`."""
    step = before / after
    starts = np.arange(after)[:, None] * step
    if name == "area":  # Each old pixel counts by how much of it the new one covers.
        indices = starts.astype(int) + np.arange(int(step) + 2)
        covered = np.minimum(indices + 1, starts + step) - np.maximum(indices, starts)
        return indices, covered.clip(0) / step
    centres = starts + (step - 1) / 2
    indices = np.floor(centres).astype(int) + np.arange(-1, 3)
    distance = np.abs(indices - centres)
    if name == "bilinear":
        return indices, (1 - distance).clip(0)
    # Keys' cubic kernel, with a = -0.75.
    near = (1.25 * distance - 2.25) * distance**2 + 1
    far = -0.75 * (distance - 1) * (distance - 2) ** 2
    return indices, np.where(distance <= 1, near, far)
