"""Finding images that are nearly the same: scaled, compressed again, or lightly retouched."""

import functools
from collections.abc import Sequence

import imagehash
import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from diffloom.data.dataset import Sample
from diffloom.data.images import decode_image
from diffloom.io.logs import progress_bar

_MAX_HASH_DISTANCE = 6
"""The number of a perceptual hash's 64 bits in which near-duplicates may differ."""
_MAX_COLOUR_DISTANCE = 16
"""The number of levels, out of 255, by which their mean colours may differ. The hash does not see colour."""


def near_duplicates(samples: Sequence[Sample]) -> list[list[str]]:
    """Return the names of similar images, in groups. Of identical files, only the first is compared."""
    first_by_digest: dict[str, Sample] = {}
    for sample in samples:
        first_by_digest.setdefault(sample.digest, sample)
    distinct = list(first_by_digest.values())
    hashes = np.zeros(len(distinct), np.uint64)
    colours = np.zeros((len(distinct), 3))
    groups = DisjointSet(range(len(distinct)))
    with progress_bar("looking for near-duplicates", len(distinct), delay=2, leave=False) as bar:
        for index, sample in enumerate(distinct):
            image = sample.image(functools.partial(decode_image, draft=True))
            hashes[index] = int(str(imagehash.phash(image)), 16)
            colours[index] = np.asarray(image.resize((8, 8))).mean((0, 1))
            for other in np.flatnonzero(np.bitwise_count(hashes[:index] ^ hashes[index]) <= _MAX_HASH_DISTANCE):
                if np.abs(colours[other] - colours[index]).max() <= _MAX_COLOUR_DISTANCE:
                    groups.merge(index, int(other))
            bar.update()
    return [[distinct[index].name for index in sorted(group)] for group in groups.subsets() if len(group) > 1]
