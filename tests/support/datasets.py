import io

import numpy as np
from PIL import Image

SIZES = [(48, 48), (70, 40), (40, 70), (52, 50), (64, 64)]


def blotches(size, seed):
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BILINEAR)


def encoded(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def write_photos(folder, sizes=SIZES):
    """Images of several shapes, with captions of several lengths."""
    folder.mkdir(parents=True, exist_ok=True)
    for index, size in enumerate(sizes):
        blotches(size, index).save(folder / f"{index}.png")
        (folder / f"{index}.txt").write_text(f"Photo {index}" + " of it" * (index % 5))
    return folder
