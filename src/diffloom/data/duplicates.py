"""Finding images that are nearly the same: scaled, compressed again, or lightly retouched."""

import functools
from collections import defaultdict
from collections.abc import Sequence

import imagehash
import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from diffloom.data.dataset import Sample
from diffloom.data.images import decode_image
from diffloom.io.logs import progress_bar

# Of a perceptual hash's 64 bits, and of 255 levels. The hash is blind to colour, so the mean colours must agree too.
_MOST_BITS, _MOST_LEVELS = 6, 16


def near_duplicates(samples: Sequence[Sample]) -> list[list[str]]:
    """Return groups of names of similar images. Of identical files, only the first is looked at."""
    distinct = sorted({each.digest: index for index, each in reversed(list(enumerate(samples)))}.values())
    hashes, colours = np.zeros(len(distinct), np.uint64), np.zeros((len(distinct), 3))
    sets = DisjointSet(range(len(distinct)))
    with progress_bar("looking for near-duplicates", len(distinct), delay=2, leave=False) as bar:
        for place, index in enumerate(distinct):
            image = samples[index].image(functools.partial(decode_image, roughly=True))
            hashes[place], colours[place] = (
                int(str(imagehash.phash(image)), 16),
                np.asarray(image.resize((8, 8))).mean((0, 1)),
            )
            for other in np.flatnonzero(np.bitwise_count(hashes[:place] ^ hashes[place]) <= _MOST_BITS):
                if np.abs(colours[other] - colours[place]).max() <= _MOST_LEVELS:
                    sets.merge(place, int(other))
            bar.update()
    groups = defaultdict(list)
    for place, index in enumerate(distinct):
        groups[sets[place]].append(samples[index].name)
    return [names for names in groups.values() if len(names) > 1]
