"""Which files of a folder need a caption, and where each one goes. This imports no torch."""

import json
import posixpath
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from diffloom.data import clips
from diffloom.data.files import File, list_files
from diffloom.data.layouts import Findings, Reading, Sidecars, find_entries
from diffloom.errors import InputError
from diffloom.io.storage import naming, require_writable_folder, write_text

_JOURNAL = ".diffloom-captioned"


@dataclass
class CaptionFolder:
    root: Path
    key: str
    """Stands for the model, the prompt and the trigger word."""
    overwrite: bool
    wanted: dict[File, Path] = field(default_factory=dict)
    """Each picture or clip without a caption, with the file that will hold it."""
    kept: int = 0
    problems: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not self.root.is_dir():
            raise InputError(f"{self.root} is not a folder; captions are written beside the pictures, so give theirs")
        require_writable_folder(self.root)
        findings, files = Findings(self.problems), list_files(self.root, [])
        entries = list(find_entries(str(self.root), Reading(), findings))
        loose = {each.image: each for each in entries if isinstance(each.image, File) and each.image.size is None}
        videos = [each for each in files if each.size is None and each.name.lower().endswith(clips.SUFFIXES)]
        if packed := len(entries) - len(loose):
            self.problems.append(f"{packed} picture(s) are inside an archive or a Parquet file; unpack them first")
        if not (media := [*loose, *videos]) and not self.problems:
            raise InputError(f"{self.root} holds no pictures or clips")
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

    def write(self, file: File, caption: str) -> Path:
        write_text(self.wanted[file], caption + "\n")
        if self.overwrite:
            with naming(self.root / _JOURNAL), (self.root / _JOURNAL).open("a") as journal:
                journal.write(f"{self.key} {json.dumps(file.name)}\n")
        return self.wanted[file]

    def finish(self) -> None:
        if self.overwrite:
            (self.root / _JOURNAL).unlink(missing_ok=True)
