"""Reading a model's files while the libraries are imported, which leaves the disk idle."""

import os
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from diffloom.io.hub import local_model
from diffloom.io.storage import remembered_sha256
from diffloom.options import ModelChoice

_PIECE = 2 << 20


def read_ahead(choice: ModelChoice) -> None:
    """Advise the system to read a local model's files. Whatever fails is found again by the loader."""
    if hasattr(os, "posix_fadvise"):
        threading.Thread(target=_advise, args=(choice,), daemon=True).start()


def hash_ahead(choice: ModelChoice) -> None:
    """Hash the weights, by which training names its encodings and runs, while importing leaves cores idle."""
    threading.Thread(target=_hash, args=(choice,), daemon=True).start()


def _hash(choice: ModelChoice) -> None:
    with suppress(Exception):
        for path in _files_of(choice):
            remembered_sha256(path)


def _advise(choice: ModelChoice) -> None:
    with suppress(Exception):
        room = psutil.virtual_memory().available // 4  # The rest is for the loaded weights.
        for path in _files_of(choice):
            with path.open("rb") as file:
                length = min(room, path.stat().st_size)
                for start in range(0, length, _PIECE):  # Linux cuts longer advice short.
                    os.posix_fadvise(file.fileno(), start, _PIECE, os.POSIX_FADV_WILLNEED)
            room -= length


def _files_of(choice: ModelChoice) -> list[Path]:
    """List the files, largest first. A single file may only stand for its converted copy, and is left alone."""
    folder, ending = local_model(choice.name), f".{choice.variant}" if choice.variant else ""
    files = folder.glob("*/*.safetensors") if folder else ()
    wanted = (each for each in files if Path(each.stem).suffix.partition("-")[0] == ending)
    return sorted(wanted, key=lambda each: -each.stat().st_size)
