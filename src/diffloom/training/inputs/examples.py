"""Building each step's batch, as a pure function of the seed, the step and the index in the batch.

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
from diffloom.interop.trainers.datasets.entries import find_entries
from diffloom.interop.trainers.datasets.subsets import has_regularisation
from diffloom.io.storage import key_of
from diffloom.split.group import shares
from diffloom.training.inputs.captions import check_captions, check_lengths, lines_of, varied
from diffloom.training.sections import Data
from diffloom.training.settings import Settings
from diffloom.training.video import needs_first_frames

# Independent streams of random numbers. Stored runs depend on these values.
_ORDER, _PRIOR_ORDER, _AUGMENTATION, _HOLD_OUT, _VALIDATION = range(5)
# An image fills a resolution with this share of its pixels, so 1000 x 1000 fills 1024.
_FILLS = 0.9

Item = TypeVar("Item")
Cropped = tuple[Sample, Crop]
"""An image or a video, with the crop in which it is used."""
Text = tuple[str, Cropped | None]
"""A caption, with the reference that some text encoders look at."""


@dataclass(frozen=True)
class Example:
    """One entry of a batch: an image or a video, as it is cropped and captioned in this step."""

    sample: Sample
    crop: Crop
    caption: str
    seed: int
    """The seed of the timestep, the posterior's sample and the noise."""
    weight: float
    """The example's share of the step's loss."""
    expert: int = 0
    """The index of the denoiser that the example trains."""
    step: int = 0
    """The step that the example belongs to, or 0 in validation."""

    @property
    def kind(self) -> tuple[tuple[int, int], int, int]:
        """The image size, frame count and denoiser index, which all examples in one micro-batch must share."""
        return self.crop.size, self.sample.frames, self.expert

    @property
    def text(self) -> Text:
        return self.caption, reference_of(self.sample, self.crop)


def reference_of(sample: Sample, crop: Crop) -> Cropped | None:
    """Return the reference image of an editing example with its crop, or None if there is no reference.

    A reference with the target image's aspect ratio gets the same crop. Any other is cropped at its centre.
    """
    if (reference := sample.reference) is None:
        return None
    is_alike = have_one_shape(reference.size, sample.size)
    return reference, crop if is_alike else Crop.at(reference.size, crop.size, 0.5, crop.flip)


class Examples:
    """The source of every step's batch, and of the held-out examples."""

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
        """Hold out the validation images, and sort the others and the class images (`priors`) into size buckets.

        Bucket sizes are `stride` pixels apart, and multiples of `multiple`. Both come from the model's latents.
        """
        self._settings = settings
        self._prior_data = settings.data.model_copy(update=settings.prior.own)
        self._grid = BucketGrid(stride, multiple or stride, settings.data.buckets, settings.data.enlarge)
        self._experts = {"low": (1,), "both": (0, 1)}.get(settings.lora.expert or "", (0,))
        self.fingerprint = key_of([list(map(_identity, part)) for part in (samples, priors)])
        if settings.data.captions == "lines":
            self.fingerprint = key_of(self.fingerprint, [sample.lines for sample in (*samples, *priors)])
        if cuts := [(cut.times[0], len(cut.times)) for sample in (*samples, *priors) for cut in sample.cuts]:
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
        self._sized = self._at_each_size(self.samples)
        self._priors = self._at_each_size(priors)
        self._prior_ids = set(map(id, self._priors))
        self.adds_priors = bool(priors) and not settings.prior.mixed
        """Whether each batch gets as many class images again."""
        self._uses = [sample for sample in self._sized for _ in range(sample.repeats * settings.data.repeats)]
        if priors and settings.prior.mixed:
            repeated = [sample for sample in self._priors for _ in range(sample.repeats)]
            self._uses += itertools.islice(itertools.cycle(repeated), len(self._uses))
        videos = [sample for sample in (*self._sized, *self._priors, *self._held_out) if sample.playback]
        self.cut_lengths = sorted({video.frames for video in videos}) if cuts else []
        """The lengths of the videos as another trainer's dataset file cuts them."""
        self._buckets = {id(sample): self._crop(sample).size for sample in (*self._sized, *self._priors)}
        self._epoch = functools.lru_cache(1)(self._shuffle_epoch)
        self.steps_per_epoch = len(self._epoch(0))
        self._prior_order = functools.lru_cache(1)(
            lambda cycle: self._random(_PRIOR_ORDER, cycle).permutation(len(self._priors))
        )

    def _at_each_size(self, samples: Sequence[Sample]) -> list[Sample]:
        """Repeat each sample for every training resolution that it is large enough for, and every segment of a video.

        Every sample is used at the smallest resolution, however small it is.

        Other trainers use a sample at all of its folder's resolutions.
        """
        sized = []
        of_run = self._settings.resolutions
        for sample in samples:
            smallest, *larger = [side for side in of_run if side in sample.resolutions] or of_run
            filled = (side for side in larger if sample.bucketing or math.prod(sample.size) >= _FILLS * side**2)
            sized += [
                replace(window, resolutions=(side,)) for side in (smallest, *filled) for window in sample.windows()
            ]
        return sized

    def _random(self, stream: int, first: int = 0, second: int = 0) -> np.random.RandomState:
        """Return a seeded generator. NumPy keeps the numbers of `RandomState` the same in every version."""
        return np.random.RandomState([*divmod(self._settings.seed, 2**32), stream, first, second])

    def _crop(self, sample: Sample, position: float = 0.5, flip: bool = False) -> Crop:
        return sample.crop((sample.resolutions or self._settings.resolutions)[-1], self._grid, position, flip)

    def _shuffle_epoch(self, epoch: int) -> list[list[list[Sample]]]:
        """Shuffle one epoch, and return each step's samples, in groups that count equally in the step's loss.

        Batches are full and of one bucket each, then mixed ones take what is left, so that every image is used.
        With `data.bucket_batch`, what is left of each bucket is a short group, as in kohya's scripts.
        """
        random = self._random(_ORDER, epoch)
        size = self._settings.batch_size
        group_size = self._settings.data.bucket_batch
        buckets = defaultdict(list)
        for index in random.permutation(len(self._uses)).tolist():
            sample = self._uses[index]
            # In other trainers, each dataset has batches of its own, also at each of its resolutions.
            dataset = (sample.bucketing.dataset, sample.resolutions) if group_size and sample.bucketing else None
            buckets[self._buckets[id(sample)], sample.frames, dataset].append(sample)
        if group_size:
            groups = [
                group
                for members in buckets.values()
                for group in _in_pieces(members, _group_size(members[0], group_size))
            ]
            groups = [groups[index] for index in random.permutation(len(groups))]
            # Every process needs a group, so the first ones are used again.
            multiple = size // group_size if self._settings.follows.last_step == "filled" else self._settings.processes
            groups += itertools.islice(itertools.cycle(groups.copy()), -len(groups) % multiple)
            return _in_pieces(groups, size // group_size)
        whole = []
        left_over = []
        for members in buckets.values():
            full = len(members) // size * size
            whole += members[:full]
            left_over += members[full:]
        batches = _in_pieces(whole + left_over, size)
        return [[batches[index]] for index in random.permutation(len(batches))]

    def of_step(self, step: int) -> list[Example]:
        """Return the batch of a step, counted from 1, for all ranks together."""
        epoch, position = divmod(step - 1, self.steps_per_epoch)
        groups = self._epoch(epoch)[position]
        prior_weight = self._settings.prior.weight
        parts = len(groups)
        if self._settings.data.bucket_batch and self._settings.follows.last_step == "light":
            parts = self._settings.batch_size // self._settings.data.bucket_batch
        chosen = [
            (sample, (prior_weight if id(sample) in self._prior_ids else 1.0) / (len(group) * parts))
            for group in groups
            for sample in group
        ]
        count = len(chosen)
        for place in range(count if self.adds_priors else 0):
            cycle, index = divmod((step - 1) * self._settings.batch_size + place, len(self._priors))
            chosen.append((self._priors[self._prior_order(cycle)[index]], prior_weight / count))
        return self._for_experts(
            [self._augment(sample, step, place, weight) for place, (sample, weight) in enumerate(chosen)]
        )

    def _for_experts(self, examples: list[Example]) -> list[Example]:
        """Repeat the examples for each trained denoiser of a two-expert model, such as Wan 2.2.

        Each expert learns from all the examples, at its own noise levels.
        """
        return [
            replace(example, weight=example.weight / len(self._experts), expert=expert)
            for expert in self._experts
            for example in examples
        ]

    def _augment(self, sample: Sample, step: int, place: int, weight: float) -> Example:
        """Choose the seed, the crop and the caption for the entry at index `place` of a step's batch."""
        random = self._random(_AUGMENTATION, step, place)
        seed = _seed_from(random)
        crop, dropout, line, order = random.random_sample(4)
        crops = self._crops(sample)
        lines = self.lines(sample)
        data = self._data_of(sample)
        if dropout < data.caption_dropout:
            caption = self._dropped(sample)
        else:
            caption = self._varied(sample, lines[int(line * len(lines))], int(order * (data.tag_orders or 2**32)))
        return Example(sample, crops[int(crop * len(crops))], caption, seed, weight, step=step)

    def _data_of(self, sample: Sample) -> Data:
        """Return the `data.*` settings for a sample, which may differ for a class image."""
        return self._prior_data if id(sample) in self._prior_ids else self._settings.data

    def _trigger(self, sample: Sample) -> str | None:
        return None if id(sample) in self._prior_ids else self._settings.data.trigger

    def _dropped(self, sample: Sample) -> str:
        """Return the caption to use under caption dropout: empty, or the trigger word with `data.keep_trigger`."""
        return (self._trigger(sample) or "") if self._settings.data.keep_trigger else ""

    def lines(self, sample: Sample) -> list[str]:
        """Return an image's alternative captions, with its trigger word added."""
        return lines_of(sample, self._settings, self._trigger(sample))

    def _varied(self, sample: Sample, line: str, order: int) -> str:
        return varied(line, order, self._data_of(sample), self._settings.seed, self._trigger(sample))

    def _crops(self, sample: Sample) -> list[Crop]:
        """Return the crops that a sample can get. There are only a few, because each is encoded ahead of training."""
        data = self._data_of(sample)
        positions = np.linspace(0, 1, data.crop_positions).tolist() if data.crop == "random" else [0.5]
        flips = (False, True) if data.flip else (False,)
        return [self._crop(sample, *choice) for choice in itertools.product(positions, flips)]

    def for_validation(self) -> list[Example]:
        """Return the held-out examples, with the same crops and seeds at every step."""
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

    def every_crop(self) -> Iterator[Cropped]:
        """Yield every crop that the run can use, for encoding."""
        for sample in (*self._sized, *self._priors):
            yield from ((sample, crop) for crop in self._crops(sample))
        yield from ((example.sample, example.crop) for example in self.for_validation())

    def every_text(self) -> Iterator[Text]:
        """Yield every caption that the run can use, for encoding."""
        for sample in (*self._sized, *self._priors):
            data = self._data_of(sample)
            orders = range(data.tag_orders or 1) if data.varies_tags else range(1)
            captions = [self._varied(sample, line, order) for line in self.lines(sample) for order in orders]
            if data.caption_dropout:
                captions.append(self._dropped(sample))
            references = dict.fromkeys(reference_of(sample, crop) for crop in self._crops(sample))
            yield from itertools.product(captions, references)
        yield from (example.text for example in self.for_validation())

    def sample_sources(self, *, are_first_frames: bool) -> list[Cropped]:
        """Return the input images for samples: an edit's references, or videos. Held-out ones come first."""
        centred = ((sample, self._crop(sample)) for sample in (*self._held_out, *self.samples))
        return list(centred if are_first_frames else filter(None, itertools.starmap(reference_of, centred)))


def read_examples(model: Model, data: str, settings: Settings) -> Examples:
    """Read and check a dataset of images or videos, and return the source of its batches."""
    samples, priors = read_samples(data, settings)
    stills = [sample.name for sample in (*samples, *priors) if sample.frames == 1]
    if stills and needs_first_frames(model):
        raise InputError(
            f"this image-to-video model is given the first frame, so it cannot learn from stills: {some_of(stills)}; "
            "leave out the stills, and give data.frames a length above 1"
        )
    check_captions(model, samples, settings)
    check_lengths(model, priors, settings, None)
    examples = Examples(samples, priors, settings, model.latent_space.stride, model.latent_space.multiple)
    if any(sample.playback for sample in samples):
        examples.noun = "videos and images"
    return examples


def read_samples(data: str, settings: Settings) -> tuple[list[Sample], list[Sample]]:
    """Read and check the dataset and any class images."""
    own = settings.data
    shared = Reading(
        ignored=tuple(own.ignore),
        folders=tuple(own.folders),
        frames=tuple(own.frames or ()),
        fps=own.fps or 0,
        windows=own.windows,
        display=own.display,
        follows_trainer=own.follow_trainer,
    )
    reading = replace(
        shared,
        shared_caption=own.prompt,
        caption_column=own.caption_column,
        image_column=own.image_column,
        references=own.references,
        masks=own.masks,
    )
    samples = read_dataset(data, reading, find_entries, skip_bad=own.skip_bad)
    if not (settings.prior.data or has_regularisation(data, shared.folders)):
        return samples, []
    if own.references:
        raise InputError(
            f"the regularisation images of {data} have no references, which an edit needs; train without those images"
        )
    prior = settings.prior.data or data
    folders = () if settings.prior.data else shared.folders
    reading = replace(
        shared, shared_caption=settings.prior.prompt, regularisation=has_regularisation(prior, folders), folders=folders
    )
    return samples, read_dataset(prior, reading, find_entries, skip_bad=own.skip_bad)


def _in_pieces(items: list[Item], size: int) -> list[list[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _group_size(sample: Sample, largest: int) -> int:
    """Return the batch size for an image's bucket: `largest`, or a smaller one from another trainer's dataset file."""
    return min(largest, (sample.bucketing and sample.bucketing.batch_size) or largest)


def _identity(sample: Sample) -> tuple[Any, ...]:
    """Return what a sample adds to the dataset's fingerprint. Checkpoints store the result."""
    partners = [partner and partner.digest for partner in (sample.reference, sample.mask)]
    return sample.digest, sample.caption, sample.repeats, *(partners if any(partners) else ())


def _seed_from(random: np.random.RandomState) -> int:
    return int(random.randint(2**63 - 1, dtype=np.int64))


def micro_batches(batch: Sequence[Example], size: int, rank: int, ranks: int) -> list[list[Example]]:
    """Split a batch into micro-batches of one shape each, and return those that one rank runs.

    Sharded strategies need every rank to make the same number, so a short list is filled with passes
    that weigh nothing.
    """
    ordered = sorted(batch, key=lambda example: example.kind)
    passes: list[list[list[Example]]] = []
    for share in shares(len(ordered), ranks):
        by_kind = itertools.groupby(ordered[share.start : share.stop], lambda example: example.kind)
        passes.append([piece for _, alike in by_kind for piece in _in_pieces(list(alike), size)])
    idle = [replace(ordered[0], weight=0.0)]
    return passes[rank] + [idle] * (max(map(len, passes)) - len(passes[rank]))
