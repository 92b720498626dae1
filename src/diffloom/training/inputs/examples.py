"""What each step trains on, as a pure function of the seed, the step and the place in the batch.

Nothing here knows of ranks or keeps a position, which is why a run can resume anywhere, on any
number of devices.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from diffloom.assembly.model import Model
from diffloom.data.buckets import BucketGrid, Crop
from diffloom.data.dataset import Sample, read_dataset
from diffloom.data.images import have_one_shape
from diffloom.data.layouts import Reading
from diffloom.errors import InputError, some_of
from diffloom.interop.trainers.datasets.subsets import has_regularisation
from diffloom.io.storage import key_of
from diffloom.split.group import shares
from diffloom.training.inputs.captions import check_captions, check_lengths, lines_of, varied
from diffloom.training.settings import Settings
from diffloom.training.video import needs_first_frames

# Independent streams of random numbers. Stored runs depend on these values.
_ORDER, _PRIOR_ORDER, _DRAWS, _HOLD_OUT, _VALIDATION = range(5)
# An image of 1000 x 1000 fills a resolution of 1024.
_FILLS = 0.9

Item = TypeVar("Item")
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
    expert: int = 0
    """Which of the model's denoisers it is for."""

    @property
    def kind(self) -> tuple[tuple[int, int], int, int]:
        """Examples of one kind can share a pass."""
        return self.crop.size, self.sample.frames, self.expert

    @property
    def text(self) -> Text:
        return self.caption, reference_of(self.sample, self.crop)


def reference_of(sample: Sample, crop: Crop) -> Picture | None:
    """Return a sample's reference, cropped as the sample is if it has that shape."""
    if (reference := sample.reference) is None:
        return None
    is_alike = have_one_shape(reference.size, sample.size)
    return reference, crop if is_alike else Crop.at(reference.size, crop.size, 0.5, crop.flip)


class Examples:
    noun = "images"
    """What messages call the samples."""

    def __init__(
        self,
        samples: Sequence[Sample],
        priors: Sequence[Sample],
        settings: Settings,
        stride: int,
        multiple: int | None = None,
    ) -> None:
        """`stride` and `multiple` are those of the model's latents."""
        self._settings = settings
        self._of_priors = replace(settings, data=replace(settings.data, **settings.prior.own))
        self._grid = BucketGrid(stride, multiple or stride, settings.data.buckets, settings.data.enlarge)
        self._experts = {"low": (1,), "both": (0, 1)}.get(settings.lora.expert or "", (0,))
        self.fingerprint = key_of([list(map(_identity, part)) for part in (samples, priors)])
        if settings.data.captions == "lines":
            self.fingerprint = key_of(self.fingerprint, [each.lines for each in (*samples, *priors)])
        if cuts := [(cut.times[0], len(cut.times)) for each in (*samples, *priors) for cut in each.cuts]:
            self.fingerprint = key_of(self.fingerprint, cuts)
        count = settings.validation.count
        if share := settings.validation.share:
            count = len(samples) - math.ceil(len(samples) * (1 - share))
        self.held_out_count = count
        if count >= len(samples):
            raise InputError(f"validation.count is {count}, but there are {len(samples)} images; hold out fewer")
        held_out = set(self._random(_HOLD_OUT).permutation(len(samples))[:count].tolist())
        self._held_out = [self._at_each_size([samples[index]])[-1] for index in sorted(held_out)]
        self.samples = [sample for index, sample in enumerate(samples) if index not in held_out]
        self._sized, self._priors = self._at_each_size(self.samples), self._at_each_size(priors)
        self._prior_ids = set(map(id, self._priors))
        self.adds_priors = bool(priors) and not settings.prior.mixed
        """Whether each batch gets as many class images again."""
        self._uses = [each for each in self._sized for _ in range(each.repeats * settings.data.repeats)]
        if priors and settings.prior.mixed:
            repeated = [each for each in self._priors for _ in range(each.repeats)]
            self._uses += itertools.islice(itertools.cycle(repeated), len(self._uses))
        videos = [each for each in (*self._sized, *self._priors, *self._held_out) if each.playback]
        self.cut_lengths = sorted({each.frames for each in videos}) if cuts else []
        """The lengths that a dataset file's videos really give."""
        self._buckets = {id(each): self.bucket(each) for each in (*self._sized, *self._priors)}
        self._epoch = functools.lru_cache(1)(self._shuffle_epoch)
        self.steps_per_epoch = len(self._epoch(0))
        self._prior_order = functools.lru_cache(1)(
            lambda cycle: self._random(_PRIOR_ORDER, cycle).permutation(len(self._priors))
        )

    def _at_each_size(self, samples: Sequence[Sample]) -> list[Sample]:
        """Repeat each sample for every resolution that it can fill, and every window. All samples get the smallest.

        Other trainers use a sample at all of its folder's resolutions.
        """
        sized, of_run = [], self._settings.resolutions
        for sample in samples:
            smallest, *larger = [side for side in of_run if side in sample.resolutions] or of_run
            filled = (side for side in larger if sample.bucketing or math.prod(sample.size) >= _FILLS * side**2)
            sized += [replace(each, resolutions=(side,)) for side in (smallest, *filled) for each in sample.windows()]
        return sized

    def _random(self, stream: int, first: int = 0, second: int = 0) -> np.random.RandomState:
        """NumPy keeps the numbers of this generator, unlike its newer one's, the same in every version."""
        return np.random.RandomState([*divmod(self._settings.seed, 2**32), stream, first, second])

    def _crop(self, sample: Sample, position: float = 0.5, flip: bool = False) -> Crop:
        return sample.crop((sample.resolutions or self._settings.resolutions)[-1], self._grid, position, flip)

    def bucket(self, sample: Sample) -> tuple[int, int]:
        return self._crop(sample).size

    def _shuffle_epoch(self, epoch: int) -> list[list[list[Sample]]]:
        """Return the groups of samples that make up each step. The groups of a step weigh the same.

        Batches are full and of one bucket each, then mixed ones take what is left, so that every image is used.
        With `data.bucket_batch`, what is left of each bucket is a short group, as in kohya's scripts.
        """
        random, size = self._random(_ORDER, epoch), self._settings.batch_size
        buckets = defaultdict(list)
        for index in random.permutation(len(self._uses)).tolist():
            sample = self._uses[index]
            # In other trainers, each dataset has batches of its own, also at each of its resolutions.
            is_apart = self._settings.data.bucket_batch
            dataset = (sample.bucketing.dataset, sample.resolutions) if is_apart and sample.bucketing else None
            buckets[self._buckets[id(sample)], sample.frames, dataset].append(sample)
        if each := self._settings.data.bucket_batch:
            groups = [
                group for members in buckets.values() for group in _in_pieces(members, _group_size(members[0], each))
            ]
            groups = [groups[index] for index in random.permutation(len(groups))]
            # Every process needs a group, so the first ones are used again.
            multiple = size // each if self._settings.follows.last_step == "filled" else self._settings.processes
            groups += itertools.islice(itertools.cycle(groups.copy()), -len(groups) % multiple)
            return _in_pieces(groups, size // each)
        whole, left_over = [], []
        for members in buckets.values():
            full = len(members) // size * size
            whole += members[:full]
            left_over += members[full:]
        batches = _in_pieces(whole + left_over, size)
        return [[batches[index]] for index in random.permutation(len(batches))]

    def of_step(self, step: int) -> list[Example]:
        """The global batch of a step counted from 1."""
        epoch, position = divmod(step - 1, self.steps_per_epoch)
        groups, prior_weight = self._epoch(epoch)[position], self._settings.prior.weight
        parts = len(groups)
        if (group_size := self._settings.data.bucket_batch) and self._settings.follows.last_step == "light":
            parts = self._settings.batch_size // group_size
        chosen = [
            (sample, (prior_weight if id(sample) in self._prior_ids else 1.0) / (len(group) * parts))
            for group in groups
            for sample in group
        ]
        count = len(chosen)
        for place in range(count if self.adds_priors else 0):
            cycle, index = divmod((step - 1) * self._settings.batch_size + place, len(self._priors))
            chosen.append((self._priors[self._prior_order(cycle)[index]], prior_weight / count))
        return self._for_experts([self._draw(each, step, place, weight) for place, (each, weight) in enumerate(chosen)])

    def _for_experts(self, examples: list[Example]) -> list[Example]:
        """Each expert learns from every example, at one of its own noise levels."""
        count = len(self._experts)
        return [
            replace(each, weight=each.weight / count, expert=expert) for expert in self._experts for each in examples
        ]

    def _draw(self, sample: Sample, step: int, place: int, weight: float) -> Example:
        random, crops = self._random(_DRAWS, step, place), self._crops(sample)
        seed, (which, dropout) = _seed_from(random), random.random_sample(2)
        line, order = random.random_sample(2)
        lines = self.lines(sample)
        data = self._settings_of(sample).data
        caption = self._varied(sample, lines[int(line * len(lines))], int(order * (data.tag_orders or 2**32)))
        caption = self._dropped(sample) if dropout < data.caption_dropout else caption
        return Example(sample, crops[int(which * len(crops))], caption, seed, weight)

    def _settings_of(self, sample: Sample) -> Settings:
        return self._of_priors if id(sample) in self._prior_ids else self._settings

    def _trigger(self, sample: Sample) -> str | None:
        return None if id(sample) in self._prior_ids else self._settings.data.trigger

    def _dropped(self, sample: Sample) -> str:
        return (self._trigger(sample) or "") * self._settings.data.keep_trigger

    def lines(self, sample: Sample) -> list[str]:
        return lines_of(sample, self._settings, self._trigger(sample))

    def _varied(self, sample: Sample, line: str, order: int) -> str:
        return varied(line, order, self._settings_of(sample), self._trigger(sample))

    def _crops(self, sample: Sample) -> list[Crop]:
        """A random crop is one of a few, because each is encoded ahead of training."""
        data = self._settings_of(sample).data
        positions = np.linspace(0, 1, data.crop_positions).tolist() if data.crop == "random" else [0.5]
        flips = (False, True) if data.flip else (False,)
        return [self._crop(sample, *choice) for choice in itertools.product(positions, flips)]

    def for_validation(self) -> list[Example]:
        examples = [
            Example(
                sample,
                self._crop(sample),
                self.lines(sample)[0],
                _seed_from(self._random(_VALIDATION, place)),
                1 / len(self._held_out),
            )
            for place, sample in enumerate(self._held_out)
        ]
        return self._for_experts(examples)

    def every_crop(self) -> Iterator[tuple[Sample, Crop]]:
        for sample in (*self._sized, *self._priors):
            yield from ((sample, crop) for crop in self._crops(sample))
        yield from ((example.sample, example.crop) for example in self.for_validation())

    def every_text(self) -> Iterator[Text]:
        for sample in (*self._sized, *self._priors):
            data = self._settings_of(sample).data
            orders = range(data.tag_orders or 1) if data.varies_tags else range(1)
            captions = [self._varied(sample, line, order) for line in self.lines(sample) for order in orders]
            references = dict.fromkeys(reference_of(sample, crop) for crop in self._crops(sample))
            yield from itertools.product(captions + [self._dropped(sample)] * bool(data.caption_dropout), references)
        yield from (example.text for example in self.for_validation())

    def images_to_show(self, *, are_first_frames: bool) -> list[Picture]:
        """Return the references for the samples of an edit, or the clips to start from. Held-out ones come first."""
        centred = ((each, self._crop(each)) for each in (*self._held_out, *self.samples))
        return list(centred if are_first_frames else filter(None, itertools.starmap(reference_of, centred)))


def read_examples(model: Model, data: str, settings: Settings) -> Examples:
    samples, priors = read_samples(data, settings)
    if needs_first_frames(model) and (stills := [each.name for each in (*samples, *priors) if each.frames == 1]):
        raise InputError(
            f"this model is given a clip's first frame, so it can learn nothing from one frame: {some_of(stills)}; "
            "leave out the stills, and give data.frames a length above 1"
        )
    check_captions(model, samples, settings)
    check_lengths(model, priors, settings, None)
    examples = Examples(samples, priors, settings, model.latent_space.stride, model.latent_space.multiple)
    examples.noun = "clips and images" if any(each.playback for each in samples) else examples.noun
    return examples


def read_samples(data: str, settings: Settings) -> tuple[list[Sample], list[Sample]]:
    """Read and check the dataset and any class images."""
    own = settings.data
    columns = own.prompt, own.caption_column, own.image_column
    reading = Reading(
        *columns, references=own.references, masks=own.masks, ignored=tuple(own.ignore), folders=tuple(own.folders)
    )
    video: dict[str, Any] = {"frames": tuple(own.frames or ()), "fps": own.fps or 0}
    video |= {"windows": own.windows, "display": own.display, "follows_trainer": own.follow_trainer}
    reading = replace(reading, **video)
    samples, priors = read_dataset(data, reading, skip_bad=own.skip_bad), []
    if prior := settings.prior.data or (has_regularisation(data, reading.folders) and data):
        if own.references:
            raise InputError(
                f"the regularisation images of {data} have no references, which an edit needs; "
                "train without those images"
            )
        folders = () if settings.prior.data else reading.folders
        reading = Reading(
            settings.prior.prompt,
            regularisation=has_regularisation(prior, folders),
            ignored=reading.ignored,
            folders=folders,
            **video,
        )
        priors = read_dataset(prior, reading, skip_bad=own.skip_bad)
    return samples, priors


def _in_pieces(items: list[Item], size: int) -> list[list[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _group_size(sample: Sample, largest: int) -> int:
    """Return how many samples of a bucket go together. A dataset of another trainer may have a smaller batch."""
    return min(largest, (sample.bucketing and sample.bucketing.batch_size) or largest)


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
    ordered = sorted(batch, key=lambda example: example.kind)
    passes: list[list[list[Example]]] = []
    for share in shares(len(ordered), ranks):
        runs = itertools.groupby(ordered[share.start : share.stop], lambda example: example.kind)
        alike = [list(run) for _, run in runs]
        passes.append([piece for run in alike for piece in _in_pieces(run, size)])
    idle = [replace(ordered[0], weight=0.0)]
    return passes[rank] + [idle] * (max(map(len, passes)) - len(passes[rank]))
