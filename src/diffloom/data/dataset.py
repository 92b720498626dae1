"""Reading a dataset into a list of checked samples. Only that list is kept in memory, never the images."""

import hashlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image

from diffloom.data import layouts, sounds, videos
from diffloom.data.buckets import BucketGrid, BucketRule, Crop, bucket_of
from diffloom.data.files import File, find_dataset, list_files
from diffloom.data.images import checked_size, decode_image, have_one_shape, naming_image
from diffloom.data.layouts import MAX_CAPTION_BYTES, Entry, Findings, Reading, find_images, tidy_caption
from diffloom.data.pairs import PairedFiles, reference_folder
from diffloom.errors import DiffloomError, InputError, some_of
from diffloom.io.logs import log
from diffloom.io.storage import remembered_sha256

EntryFinder = Callable[[str, Reading, Findings], Iterator[Entry]]
"""A function that lists a dataset's images with their captions, such as `layouts.find_entries`."""
_IMAGES_AT_ONCE = 16
_BYTES_AT_ONCE = 64 << 20


class Stored(Protocol):
    """The source of a sample's bytes, such as a file or a cell of a Parquet table."""

    @property
    def name(self) -> str: ...

    def read(self) -> bytes: ...


@dataclass(frozen=True, slots=True)
class Sample:
    """One checked image or video of a dataset, with its caption. It is read from its file whenever it is needed."""

    stored: Stored
    caption: str
    size: tuple[int, int]
    digest: str
    """The SHA-256 of the file's content."""
    repeats: int = 1
    reference: "Sample | None" = None
    """The source image from which an edit model should make this one."""
    mask: "Sample | None" = None
    lines: tuple[str, ...] = ()
    """The caption's lines, if it has several."""
    channel: str = "any"
    """For a mask, the channel that holds its loss weights: `red`, `alpha`, or `any` to detect it."""
    resolutions: tuple[int, ...] = ()
    """The resolutions at which this image is trained, or none for all of the run's."""
    frames: int = 1
    playback: videos.Playback | None = None
    """For a video, the rate and way in which its frames are read."""
    starts: tuple[int, ...] = (0,)
    """For a video, the index of the first frame of each training window."""
    cuts: tuple[videos.Playback, ...] = ()
    """For a video in another trainer's dataset file, that trainer's windows, which replace `starts`."""
    bucketing: BucketRule | None = None
    """For an image in another trainer's dataset file, that trainer's rules for its bucket and crop."""

    @property
    def name(self) -> str:
        return self.stored.name

    def windows(self) -> list["Sample"]:
        """Return a sample for each training window of a video. A still image gives one."""
        if self.cuts:
            return [replace(self, playback=cut, frames=len(cut.times), cuts=()) for cut in self.cuts]
        return [replace(self, starts=(start,)) for start in self.starts]

    def crop(self, resolution: int, grid: BucketGrid, position: float = 0.5, flip: bool = False) -> Crop:
        """Return the crop that brings the sample into its bucket. `position` is as in `Crop.at`."""
        if self.bucketing:
            return self.bucketing.crop(self.size, resolution, grid, position, flip, is_video=bool(self.playback))
        size = bucket_of(*self.size, resolution, grid.stride, keeps_shape=grid.keeps_shape, enlarges=grid.enlarges)
        return Crop.at(self.size, size, position, flip)

    def image(self, decode: Callable[[bytes], Image.Image] = decode_image) -> Image.Image:
        """Read and decode the image, or the first frame of a video."""
        if self.playback:
            return next(self.images())
        content = self.stored.read()
        self._require_unchanged(hashlib.sha256(content).hexdigest())
        with naming_image(self.name):
            return decode(content)

    def images(self) -> Iterator[Image.Image]:
        """Read and decode the frames of a video's first window, or the one image."""
        if not (self.playback and isinstance(self.stored, File)):
            return iter([self.image()])
        self._require_unchanged(remembered_sha256(Path(self.stored.path)))
        return videos.read_window(self.stored, self.playback, self.starts[0], self.frames)

    def sound(self, rate: int) -> np.ndarray | None:
        """Read the sound of a video's first window at `rate` samples a second, or return None if it is silent."""
        if not (self.playback and isinstance(self.stored, File)):
            return None
        self._require_unchanged(remembered_sha256(Path(self.stored.path)))
        return sounds.read_sound(self.stored, self.playback, self.starts[0], self.frames, rate)

    def _require_unchanged(self, digest: str) -> None:
        if digest != self.digest:
            raise DiffloomError(f"{self.name} changed while it was being read; start again")


def scan_dataset(
    name: str, reading: Reading, find_entries: EntryFinder = layouts.find_entries
) -> tuple[list[Sample], Findings]:
    """Decode every image of a dataset, and return the usable samples with a report of all that is wrong.

    A dataset without a usable image raises an `InputError`. To accept other trainers' dataset files too, pass the
    `find_entries` of `interop.trainers.datasets.entries`.
    """
    findings = Findings()
    samples: list[Sample] = []
    too_short: list[str] = []
    entries = find_entries(name, reading, findings)
    if not reading.display:
        entries = (entry for entry in entries if not entry.image.name.lower().endswith(videos.RARER_SUFFIXES))
    if reading.references:
        entries = _with_references(entries, name, reading.references, findings)
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        # Files are read in order, as Parquet needs. Only the decoding, which takes the time, is done in parallel.
        for batch in _read_batches(entries, findings):
            for entry, result in [(entry, pool.submit(_check, entry, contents, reading)) for entry, contents in batch]:
                try:
                    samples.append(result.result())
                except _TooShortError:
                    too_short.append(entry.image.name)
                except InputError as error:
                    findings.problems.append(str(error))
    if too_short:
        messages = findings.notes if samples else findings.problems
        messages.append(
            f"{len(too_short)} video(s) have fewer frames than target_frames asks for: {some_of(too_short)}; "
            "musubi-tuner leaves those out too"
        )
    if not samples and findings.problems:
        raise InputError(f"the dataset {name} has no usable image:{_listing(findings.problems)}")
    if not samples:
        kinds = "MP4, JPEG or PNG" if reading.frames else "JPEG or PNG"
        raise InputError(f"the dataset {name} is empty: it holds no images; give a folder of {kinds} files")
    if reading.masks and (unmasked := [sample.name for sample in samples if not sample.mask]):
        if len(unmasked) == len(samples):
            raise InputError(
                f"data.masks is set, but {name} has no masks; name them as in fox_mask.png or masks/fox.png"
            )
        findings.note_files("{count} image(s) have no mask, so all their pixels count in the loss: {names}", unmasked)
    mismatched = [
        sample.name for sample in samples if sample.reference and not have_one_shape(sample.size, sample.reference.size)
    ]
    findings.note_files(
        "the references of {names} differ from their images in aspect ratio, and are cropped at the centre", mismatched
    )
    if reading.shared_caption is None and (uncaptioned := [sample.name for sample in samples if not sample.caption]):
        findings.notes.append(
            f"{len(uncaptioned)} of {len(samples)} images have no caption, or an empty one: "
            f"{some_of(uncaptioned, 20)}; `diffloom caption` can write them"
        )
    return samples, findings


def read_dataset(
    name: str, reading: Reading, find_entries: EntryFinder = layouts.find_entries, *, skip_bad: bool = False
) -> list[Sample]:
    """Return a dataset's samples for training, and log the warnings about its files.

    An unusable file is an error, unless `skip_bad` is set.
    """
    samples, findings = scan_dataset(name, reading, find_entries)
    if findings.problems and not skip_bad:
        raise InputError(
            f"the dataset {name} has {len(findings.problems)} problem(s); fix them, or set data.skip_bad=true:"
            + _listing(findings.problems)
        )
    if findings.problems:
        log.warning("skipping what cannot be used in %s:%s", name, _listing(findings.problems))
    if strays := findings.stray_captions:
        log.warning(
            "%s: %d caption(s) have no image: %s; name each after its image, or remove it",
            name,
            len(strays),
            some_of(strays),
        )
    for line in findings.information:
        log.info("%s: %s", name, line)
    for note in findings.notes:
        log.warning("%s: %s", name, note)
    return samples


def _with_references(entries: Iterator[Entry], dataset: str, references: str, findings: Findings) -> Iterator[Entry]:
    """Yield each training image's entry with the source image of its edit attached.

    An entry that has none yet gets the matching file in the folder `references`.
    """
    folder = reference_folder(find_dataset(dataset), references)
    listed = list(entries) if folder else []
    files = find_images(list_files(folder, findings.problems), findings) if folder else ()
    sources = PairedFiles(files, numbered_after=[entry.image.name for entry in listed], prefers_same_name=True)
    for entry in listed or entries:
        with findings.recording_problems():
            if not (reference := entry.reference or sources.find(entry.image.name)):
                where = folder or f"{references!r}, which is not a folder"
                raise InputError(f"{entry.image.name} has no reference in {where}; add its source image")
            yield replace(entry, reference=reference)


def _listing(problems: list[str]) -> str:
    return "".join(f"\n  {problem}" for problem in problems)


def _read_batches(entries: Iterator[Entry], findings: Findings) -> Iterator[list[tuple[Entry, list[bytes]]]]:
    """Yield small batches of entries, each with the bytes of its image, reference and mask. Videos are not read."""
    batch: list[tuple[Entry, list[bytes]]] = []
    for entry in entries:
        image = None if videos.has_video_suffix(entry.image.name) else entry.image
        with findings.recording_problems():
            batch.append((entry, [file.read() if file else b"" for file in (image, entry.reference, entry.mask)]))
        if len(batch) == _IMAGES_AT_ONCE or sum(sum(map(len, contents)) for _, contents in batch) > _BYTES_AT_ONCE:
            yield batch
            batch.clear()
    yield batch


def _check(entry: Entry, contents: list[bytes], reading: Reading) -> Sample:
    """Decode an entry's image, reference and mask into a sample, or raise an `InputError` that says what is wrong."""
    name = entry.image.name
    if reading.shared_caption is not None:
        entry = replace(entry, caption=reading.shared_caption, lines=())
    caption = tidy_caption(entry.caption)
    lines = tuple(filter(None, map(tidy_caption, entry.lines or entry.caption.split("\n"))))
    try:
        if len(caption.encode()) > MAX_CAPTION_BYTES:
            raise InputError(f"{name} has a caption of more than {MAX_CAPTION_BYTES:,} bytes; shorten it")
    except UnicodeEncodeError:
        raise InputError(f"{name} has a caption with a character that is not valid Unicode; remove it") from None
    if reading.frames and isinstance(entry.image, File) and videos.is_video_file(entry.image, display=reading.display):
        sample = _check_video(entry.image, entry.window_rule, reading)
    else:
        sample = _check_image(entry.image, contents[0])
    reference = _check_image(entry.reference, contents[1]) if entry.reference else None
    mask = replace(_check_image(entry.mask, contents[2]), channel=entry.mask_channel) if entry.mask else None
    if mask and not have_one_shape(mask.size, sample.size):
        raise InputError(
            "{} is {}x{}, but its mask is {}x{}; give them the same aspect ratio".format(name, *sample.size, *mask.size)
        )
    return replace(
        sample,
        caption=caption,
        lines=lines if len(lines) > 1 else (),
        reference=reference,
        mask=mask,
        repeats=entry.repeats,
        resolutions=entry.resolutions,
        bucketing=entry.bucketing if reading.follows_trainer else None,
    )


class _TooShortError(Exception):
    """A video has too few frames for even one of the training windows that its dataset file asks for."""


def _check_video(file: File, rule: videos.WindowRule | None, reading: Reading) -> Sample:
    """Cut a video into training windows, by another trainer's `rule` if there is one."""
    if rule:
        size, cuts = rule.windows(file, reading.frames, reading.fps, reading.windows)
        if not cuts:
            raise _TooShortError
        longest = max(cuts, key=lambda cut: len(cut.times))
        digest = remembered_sha256(Path(file.path))
        return Sample(file, "", size, digest, frames=len(longest.times), playback=longest, cuts=tuple(cuts))
    playback = videos.Playback(reading.fps, reading.display)
    size, frames = videos.measure(file, playback, reading.frames)
    starts = videos.window_starts(file, reading.fps, frames, reading.windows)
    return Sample(file, "", size, remembered_sha256(Path(file.path)), frames=frames, playback=playback, starts=starts)


def _check_image(stored: Stored, content: bytes) -> Sample:
    with naming_image(stored.name):
        return Sample(stored, "", checked_size(content), hashlib.sha256(content).hexdigest())
