"""Which files of a folder need a caption, and where each one goes. This imports no torch."""

import json
import posixpath
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from diffloom.data import videos as clips
from diffloom.data.files import File, list_files
from diffloom.data.layouts import Findings, Reading, Sidecars, find_entries
from diffloom.errors import InputError
from diffloom.io.storage import naming, partial_name, remove, require_writable_folder, write_text

_JOURNAL = ".diffloom-captioned"
_SUFFIXES = (".txt", ".caption", ".json")


def _is_caption(file: File) -> bool:
    return file.size is None and file.name.lower().endswith(_SUFFIXES)


def _stamp(path: Path) -> tuple[int, int, int] | None:
    """Return what changes whenever a file is written, or None if there is none."""
    with suppress(FileNotFoundError):
        stat = path.stat()
        return stat.st_ino, stat.st_size, stat.st_mtime_ns
    return None


@dataclass
class CaptionFolder:
    root: Path
    key: str
    """Stands for the model, the prompt and the trigger word."""
    overwrite: bool
    wanted: dict[File, Path] = field(default_factory=dict)
    """Each image or clip without a caption, with the file that will hold it."""
    seen: dict[Path, tuple[int, int, int] | None] = field(default_factory=dict)
    """The stamp of each caption file at the start."""
    kept: int = 0
    problems: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not self.root.is_dir():
            raise InputError(f"{self.root} is not a folder; captions are written beside the images, so give theirs")
        require_writable_folder(self.root)
        findings, files = Findings(self.problems), list_files(self.root, [])
        entries = list(find_entries(str(self.root), Reading(), findings))
        loose = {each.image: each for each in entries if isinstance(each.image, File) and each.image.size is None}
        videos = [each for each in files if each.size is None and each.name.lower().endswith(clips.SUFFIXES)]
        if packed := len(entries) - len(loose):
            self.problems.append(f"{packed} image(s) are inside an archive or a Parquet file; unpack them first")
        if not (media := [*loose, *videos]) and not self.problems:
            raise InputError(f"{self.root} holds no images or clips")
        # Before anything is decided from them, so that no edit goes unnoticed.
        self.seen = {Path(each.path): _stamp(Path(each.path)) for each in files if _is_caption(each)}
        sidecars, done = Sidecars(files, media, None), self._done()
        stems = Counter(posixpath.splitext(each.name)[0].casefold() for each in media)
        for file in media:
            texts = [each for each in sidecars.of(file) if not each.name.lower().endswith(".json")]
            try:
                own = sidecars.caption(file)
            except InputError as error:
                self.problems.append(str(error))
                continue
            entry = loose.get(file)
            is_listed = bool(entry and entry.caption and not entry.is_named_by_folder and not own)
            # A text file would contradict a caption in a table, or one in a second file.
            if is_listed or (own and (not self.overwrite or file.name in done or len(texts) > 1)):
                self.kept += 1
            elif stems[posixpath.splitext(file.name)[0].casefold()] > 1:  # As with fox.jpg beside fox.png.
                self.wanted[file] = Path(f"{file.path}.txt")
            else:
                self.wanted[file] = Path(texts[0].path) if texts else Path(file.path).with_suffix(".txt")

    def _done(self) -> set[str]:
        """Return what an interrupted run with the same key has overwritten already."""
        journal = self.root / _JOURNAL
        lines = journal.read_text(errors="replace").splitlines() if journal.is_file() else []
        return {
            json.loads(name)
            for key, _, name in (line.partition(" ") for line in lines)
            if key == self.key and name.endswith('"')
        }

    def write(self, file: File, caption: str) -> Path | None:
        """Write a file's caption and return its path, or return None if someone has written one meanwhile."""
        path = self.wanted[file]
        partial = partial_name(path)
        try:
            with naming(path):
                write_text(partial, caption + "\n")
                is_written = not self._was_edited(file) and self._publish(partial, path)
        finally:
            remove(partial)
        self.kept += not is_written
        if self.overwrite:
            with naming(self.root / _JOURNAL), (self.root / _JOURNAL).open("a") as journal:
                journal.write(f"{self.key} {json.dumps(file.name)}\n")
        return path if is_written else None

    def _was_edited(self, file: File) -> bool:
        stems = (file.path, self.wanted[file].with_suffix(""))
        paths = {self.wanted[file], *(Path(f"{stem}{suffix}") for stem in stems for suffix in _SUFFIXES)}
        return any(_stamp(path) not in (None, self.seen.get(path)) for path in paths)

    def _publish(self, partial: Path, path: Path) -> bool:
        if path not in self.seen:
            try:
                path.touch(exist_ok=False)  # Only one of two writers gets the name.
            except FileExistsError:
                return False
        partial.replace(path)
        return True

    def finish(self) -> None:
        if self.overwrite:
            (self.root / _JOURNAL).unlink(missing_ok=True)
