"""What each step trains on, as a pure function of the seed, the step and the place in the batch.

Nothing here knows of ranks or keeps a position, which is why a run can resume anywhere, on any
number of devices.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from diffloom.data.buckets import Crop, bucket_of
from diffloom.data.dataset import Sample
from diffloom.data.images import have_one_shape
from diffloom.errors import InputError
from diffloom.io.storage import key_of
from diffloom.split.group import shares
from diffloom.training.inputs.captions import lines_of, shuffled
from diffloom.training.settings import Settings

# Independent streams of random numbers. Stored runs depend on these values.
_ORDER, _PRIOR_ORDER, _DRAWS, _HOLD_OUT, _VALIDATION = range(5)

Picture = tuple[Sample, Crop]
Text = tuple[str, Picture | None]
"""A caption, with the reference that some text encoders look at."""


@dataclass(frozen=True)
class Example:
    sample: Sample
    crop: Crop
    caption: str
    seed: int
    """For the timestep, the posterior's sample and the noise."""
    weight: float
    """Its share in the step's loss."""

    @property
    def text(self) -> Text:
        return self.caption, reference_of(self.sample, self.crop)


def reference_of(sample: Sample, crop: Crop) -> Picture | None:
    """Cropped as its sample is, if it has that shape."""
    if (reference := sample.reference) is None:
        return None
    is_alike = have_one_shape(reference.size, sample.size)
    return reference, crop if is_alike else Crop.at(reference.size, crop.size, 0.5, crop.flip)


class Examples:
    def __init__(self, samples: Sequence[Sample], priors: Sequence[Sample], settings: Settings, stride: int) -> None:
        self._settings, self._stride, self._priors = settings, stride, priors
        self.fingerprint = key_of([list(map(_identity, part)) for part in (samples, priors)])
        if settings.data.captions == "lines":
            self.fingerprint = key_of(self.fingerprint, [each.lines for each in (*samples, *priors)])
        self._prior_ids = set(map(id, priors))
        count = settings.validation.count
        if count >= len(samples):
            raise InputError(f"validation.count is {count}, but there are {len(samples)} images; hold out fewer")
        held_out = set(self._random(_HOLD_OUT).permutation(len(samples))[:count].tolist())
        self._held_out = [samples[index] for index in sorted(held_out)]
        self.samples = [sample for index, sample in enumerate(samples) if index not in held_out]
        self._uses = np.repeat(
            range(len(self.samples)), [each.repeats * settings.data.repeats for each in self.samples]
        )
        self._steps_per_epoch = -(-len(self._uses) // settings.batch_size)
        self._epoch = functools.lru_cache(1)(self._shuffle_epoch)
        self._prior_order = functools.lru_cache(1)(
            lambda cycle: self._random(_PRIOR_ORDER, cycle).permutation(len(priors))
        )

    def _random(self, stream: int, first: int = 0, second: int = 0) -> np.random.RandomState:
        """NumPy keeps the numbers of this generator, unlike its newer one's, the same in every version."""
        return np.random.RandomState([*divmod(self._settings.seed, 2**32), stream, first, second])

    def bucket(self, sample: Sample) -> tuple[int, int]:
        data, resolution = self._settings.data, self._settings.resolution
        assert resolution
        return bucket_of(*sample.size, resolution, self._stride, keeps_shape=data.buckets, enlarges=data.enlarge)

    def _shuffle_epoch(self, epoch: int) -> list[list[int]]:
        """Full batches of one bucket each, then mixed ones of what is left, so that every image is used."""
        random, size = self._random(_ORDER, epoch), self._settings.batch_size
        buckets = defaultdict(list)
        for index in random.permutation(self._uses).tolist():
            buckets[self.bucket(self.samples[index])].append(index)
        whole, left_over = [], []
        for members in buckets.values():
            full = len(members) // size * size
            whole += members[:full]
            left_over += members[full:]
        order = whole + left_over
        batches = [order[start : start + size] for start in range(0, len(order), size)]
        return [batches[index] for index in random.permutation(len(batches))]

    def of_step(self, step: int) -> list[Example]:
        """The global batch of a step counted from 1."""
        epoch, position = divmod(step - 1, self._steps_per_epoch)
        chosen = [(self.samples[index], 1.0) for index in self._epoch(epoch)[position]]
        count = len(chosen)
        for place in range(count if self._priors else 0):
            cycle, index = divmod((step - 1) * self._settings.batch_size + place, len(self._priors))
            chosen.append((self._priors[self._prior_order(cycle)[index]], self._settings.prior.weight))
        return [self._draw(sample, step, place, weight / count) for place, (sample, weight) in enumerate(chosen)]

    def _draw(self, sample: Sample, step: int, place: int, weight: float) -> Example:
        random, crops = self._random(_DRAWS, step, place), self._crops(sample)
        seed, (which, dropout) = _seed_from(random), random.random_sample(2)
        (line, order), lines, data = random.random_sample(2), self.lines(sample), self._settings.data
        caption = self._shuffled(sample, lines[int(line * len(lines))], int(order * data.tag_orders))
        caption = "" if dropout < data.caption_dropout else caption
        return Example(sample, crops[int(which * len(crops))], caption, seed, weight)

    def _trigger(self, sample: Sample) -> str | None:
        return None if id(sample) in self._prior_ids else self._settings.data.trigger

    def lines(self, sample: Sample) -> list[str]:
        return lines_of(sample, self._settings.data, self._trigger(sample))

    def _shuffled(self, sample: Sample, line: str, order: int) -> str:
        return shuffled(line, order, self._settings, self._trigger(sample))

    def _crops(self, sample: Sample) -> list[Crop]:
        """A random crop is one of a few, because each is encoded ahead of training."""
        data = self._settings.data
        positions = np.linspace(0, 1, data.crop_positions).tolist() if data.crop == "random" else [0.5]
        flips = (False, True) if data.flip else (False,)
        return [Crop.at(sample.size, self.bucket(sample), *choice) for choice in itertools.product(positions, flips)]

    def for_validation(self) -> list[Example]:
        return [
            Example(
                sample,
                Crop.at(sample.size, self.bucket(sample), 0.5, flip=False),
                self.lines(sample)[0],
                _seed_from(self._random(_VALIDATION, place)),
                1 / len(self._held_out),
            )
            for place, sample in enumerate(self._held_out)
        ]

    def every_crop(self) -> Iterator[tuple[Sample, Crop]]:
        for sample in (*self.samples, *self._priors):
            yield from ((sample, crop) for crop in self._crops(sample))
        yield from ((example.sample, example.crop) for example in self.for_validation())

    def every_text(self) -> Iterator[Text]:
        data = self._settings.data
        orders = range(data.tag_orders if data.shuffle_tags else 1)
        for sample in (*self.samples, *self._priors):
            captions = [self._shuffled(sample, line, order) for line in self.lines(sample) for order in orders]
            references = dict.fromkeys(reference_of(sample, crop) for crop in self._crops(sample))
            yield from itertools.product(captions + [""] * bool(data.caption_dropout), references)
        yield from (example.text for example in self.for_validation())

    def references_to_show(self) -> list[Picture]:
        """For the samples of an edit. Held-out ones come first."""
        centred = (
            (each, Crop.at(each.size, self.bucket(each), 0.5, flip=False)) for each in (*self._held_out, *self.samples)
        )
        return list(filter(None, itertools.starmap(reference_of, centred)))


def _identity(sample: Sample) -> tuple[Any, ...]:
    partners = [each and each.digest for each in (sample.reference, sample.mask)]
    return sample.digest, sample.caption, sample.repeats, *(partners if any(partners) else ())


def _seed_from(random: np.random.RandomState) -> int:
    return int(random.randint(2**63 - 1, dtype=np.int64))


def micro_batches(batch: Sequence[Example], size: int, rank: int, ranks: int) -> list[list[Example]]:
    """One rank's forward passes, each of one shape.

    Sharded strategies need every rank to make the same number, so a short list is filled with passes
    that weigh nothing.
    """
    ordered = sorted(batch, key=lambda example: example.crop.size)
    passes: list[list[list[Example]]] = []
    for share in shares(len(ordered), ranks):
        runs = itertools.groupby(ordered[share.start : share.stop], lambda example: example.crop.size)
        alike = [list(run) for _, run in runs]
        passes.append([run[start : start + size] for run in alike for start in range(0, len(run), size)])
    idle = [replace(ordered[0], weight=0.0)]
    return passes[rank] + [idle] * (max(map(len, passes)) - len(passes[rank]))
