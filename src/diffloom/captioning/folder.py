"""Deciding which files in a folder need a caption, and writing the captions safely. This module imports no torch."""

import json
import posixpath
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from PIL import Image

from diffloom.data import videos
from diffloom.data.files import File, list_files
from diffloom.data.images import decode_image, naming_image
from diffloom.data.layouts import Findings, Reading, Sidecars
from diffloom.errors import InputError
from diffloom.interop.trainers.datasets.entries import find_entries
from diffloom.io.storage import naming, partial_name, remove, require_writable_folder, write_text

_JOURNAL = ".diffloom-captioned"
"""The file in which an overwriting job lists the images that it has finished, so that it can resume."""
_CAPTION_SUFFIXES = (".txt", ".caption", ".json")
_FRAMES_PER_VIDEO = 4


def read_images(file: File, side: int) -> list[Image.Image]:
    """Return an image, or a few frames from across a video, shrunk to at most `side` pixels each way."""
    with naming_image(file.name):
        is_video = videos.has_video_suffix(file.name)
        images = videos.spaced_frames(file, _FRAMES_PER_VIDEO) if is_video else [decode_image(file.read())]
    for image in images:
        image.thumbnail((side, side), Image.Resampling.LANCZOS)
    return images


def _stamp(path: Path) -> tuple[int, int, int] | None:
    """Return a file's inode, size and modification time, to detect edits. Return None if it does not exist."""
    with suppress(FileNotFoundError):
        stat = path.stat()
        return stat.st_ino, stat.st_size, stat.st_mtime_ns
    return None


class CaptionFolder:
    """A folder of images and videos that is being captioned. It never overwrites what someone writes meanwhile."""

    def __init__(self, root: Path, key: str, *, overwrite: bool) -> None:
        """Find the files that need a caption. `key` is a hash of the model, the prompt and the trigger word."""
        if not root.is_dir():
            raise InputError(f"{root} is not a folder; captions are written beside the images, so give their folder")
        require_writable_folder(root)
        self._root = root
        self._key = key
        self._overwrite = overwrite
        self.wanted: dict[File, Path] = {}
        """Each image or video that needs a caption, with the path of the file that will hold it."""
        self.kept = 0
        """The number of files whose existing captions are kept."""
        self.findings = Findings()
        files = list_files(root, [])
        on_disk = [file for file in files if file.size is None]
        entries = list(find_entries(str(root), Reading(), self.findings))
        images = {entry.image: entry for entry in entries if isinstance(entry.image, File) and entry.image.size is None}
        if packed := len(entries) - len(images):
            self.findings.problems.append(
                f"{packed} image(s) are inside an archive or a Parquet file; unpack them first"
            )
        media = [*images, *(file for file in on_disk if videos.has_video_suffix(file.name))]
        if not media and not self.findings.problems:
            raise InputError(f"{root} holds no images or videos; give the folder that does")
        # Stamp the caption files before reading them, so that no edit goes unnoticed.
        self._stamps = {
            Path(file.path): _stamp(Path(file.path)) for file in on_disk if file.suffix in _CAPTION_SUFFIXES
        }
        sidecars = Sidecars(files, media)
        finished = self._finished_earlier()
        stem_counts = Counter(posixpath.splitext(file.name)[0].casefold() for file in media)
        for file in media:
            with self.findings.recording_problems():
                existing = sidecars.caption(file)
                text_files = sidecars.text_files(file)
                entry = images.get(file)
                is_in_table = entry and entry.caption and not entry.is_named_by_folder and not existing
                # A new text file would contradict a caption in a table, or one in a second text file.
                if is_in_table or (existing and (not overwrite or file.name in finished or len(text_files) > 1)):
                    self.kept += 1
                elif stem_counts[posixpath.splitext(file.name)[0].casefold()] > 1:  # As with fox.jpg beside fox.png.
                    self.wanted[file] = Path(f"{file.path}.txt")
                else:
                    self.wanted[file] = Path(text_files[0].path) if text_files else Path(file.path).with_suffix(".txt")

    def _finished_earlier(self) -> set[str]:
        """Return the names of the files that an interrupted job with the same key has already captioned."""
        journal = self._root / _JOURNAL
        lines = journal.read_text(errors="replace").splitlines() if journal.is_file() else []
        return {
            json.loads(name)
            for key, _, name in (line.partition(" ") for line in lines)
            if key == self._key and name.endswith('"')
        }

    def batches(self, size: int) -> Iterator[list[File]]:
        """Yield the files that need a caption, in batches of up to `size`.

        Images and videos get separate batches, since a batch is padded to its longest entry.
        """
        for is_video in (False, True):
            files = [file for file in self.wanted if videos.has_video_suffix(file.name) == is_video]
            yield from (files[start : start + size] for start in range(0, len(files), size))

    def write(self, file: File, caption: str) -> Path | None:
        """Write an image's caption and return its path, or return None if someone else has written one meanwhile."""
        path = self.wanted[file]
        partial = partial_name(path)
        try:
            with naming(path):
                write_text(partial, caption + "\n")
                is_written = not self._was_edited(file) and self._publish(partial, path)
        finally:
            remove(partial)
        if not is_written:
            self.kept += 1
        if self._overwrite:
            with naming(self._root / _JOURNAL), (self._root / _JOURNAL).open("a") as journal:
                journal.write(f"{self._key} {json.dumps(file.name)}\n")
        return path if is_written else None

    def _was_edited(self, file: File) -> bool:
        """Return whether any caption file of an image was created or changed since the job started."""
        stems = (file.path, self.wanted[file].with_suffix(""))
        paths = {self.wanted[file], *(Path(f"{stem}{suffix}") for stem in stems for suffix in _CAPTION_SUFFIXES)}
        return any(_stamp(path) not in (None, self._stamps.get(path)) for path in paths)

    def _publish(self, partial: Path, path: Path) -> bool:
        if path not in self._stamps:
            try:
                path.touch(exist_ok=False)  # Only one of two writers gets the name.
            except FileExistsError:
                return False
        partial.replace(path)
        return True

    def finish(self) -> None:
        """Delete the file that lists the finished captions, so that the next overwriting job does not resume."""
        if self._overwrite:
            (self._root / _JOURNAL).unlink(missing_ok=True)
