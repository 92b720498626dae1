"""Shard folders, as `diffloom shard` writes them: their manifest, and the check of each rank's files against it."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from diffloom.errors import InputError
from diffloom.io.manifests import read_manifest, write_manifest
from diffloom.io.slicing import Slice
from diffloom.io.storage import checksums_in, remembered_sha256
from diffloom.io.versions import Stored, StoredFormat
from diffloom.options import LoadOptions, Split
from diffloom.weights.files import WeightFiles, read_header

MANIFEST_NAME = "diffloom_shards.json"
_REMEDY = "copy it again, or shard the model again"


def position_name(stage: int, tensor: int) -> str:
    """Return the name of the subfolder that holds the weights of one pipeline stage and tensor-parallel rank."""
    return f"stage{stage}-tensor{tensor}"


def _positions(stages: int, tensor: int) -> list[str]:
    return [position_name(stage, rank) for stage in range(stages) for rank in range(tensor)]


def _add_redirects(manifest: Stored) -> Stored:
    """Upgrade a version 1 shard manifest by pointing each rank to the first rank's copy of any network that it lacks.

    In that version, the first rank's subfolder may hold the only copy of a network that all ranks need.
    """
    first, *others = _positions(**manifest["split"])
    folders = {name.rpartition("/")[0] for name in manifest["files"]}
    redirects = {
        folder.replace(first, position, 1): folder
        for folder in folders
        if folder.startswith(f"{first}/")
        for position in others
    }
    return manifest | {"redirects": {wanted: found for wanted, found in redirects.items() if wanted not in folders}}


_FORMAT = StoredFormat([_add_redirects])


@dataclass(frozen=True)
class Shards:
    """A folder with a model's weights already divided among ranks, in one subfolder for each position in the split."""

    folder: Path
    identity: str
    """A hash of the model, adapters, dtype and split. Each weight file's header repeats it."""
    split: Split
    cuts: tuple[str, ...]
    """The first layer of each pipeline stage after the first."""
    files: dict[str, dict[str, Any]]
    """The size and the checksum of each file, by its relative path."""
    redirects: dict[str, str]
    """The subfolder to read in place of a `position/component` subfolder that does not exist."""

    @classmethod
    def open(cls, folder: Path) -> "Shards | None":
        """Read a shard folder's manifest, or return None if the folder has none."""
        path = folder / MANIFEST_NAME
        if not path.exists():
            return None
        manifest = read_manifest(path, _FORMAT, _REMEDY)
        return cls(
            folder,
            identity=manifest["identity"],
            split=Split(**manifest["split"]),
            cuts=tuple(manifest["cuts"]),
            files=manifest["files"],
            redirects=manifest["redirects"],
        )

    @staticmethod
    def write_manifest(folder: Path, identity: str, split: Split, cuts: tuple[str, ...]) -> None:
        """Write the manifest of a shard folder whose other files are complete."""
        files = {
            name: {"bytes": (folder / name).stat().st_size, "sha256": digest}
            for name, digest in checksums_in(folder).items()
        }
        degrees = {"stages": split.stages, "tensor": split.tensor}
        content = {"identity": identity, "split": degrees, "cuts": cuts, "files": files, "redirects": {}}
        write_manifest(folder / MANIFEST_NAME, _FORMAT, content)

    @property
    def positions(self) -> list[str]:
        """The names of the ranks' subfolders."""
        return _positions(self.split.stages, self.split.tensor)

    def folder_of(self, position: str, component: str) -> Path:
        """Return the folder from which a rank reads a component's weights. `position` is the name of its subfolder."""
        wanted = f"{position}/{component}"
        return self.folder / self.redirects.get(wanted, wanted)

    def verify(self, position: str) -> None:
        """Verify the checksums of the shared files and of the files in one rank's subfolder, `position`.

        The other ranks' files may be absent.
        """
        others = set(self.positions) - {position}
        for name, expected in self.files.items():
            path = self.folder / name
            if name.partition("/")[0] in others:
                continue
            if not path.is_file():
                raise InputError(
                    f"{path} is missing, and the process that holds {position} needs it; copy it to this machine"
                )
            if path.stat().st_size == expected["bytes"] and remembered_sha256(path) == expected["sha256"]:
                continue
            if path.suffix == ".safetensors" and read_header(path).metadata.get("shard_set") != self.identity:
                raise InputError(f"{path} is a shard of a different model or split; {_REMEDY}")
            raise InputError(f"{path} is damaged or misplaced: its checksum is not the one in the manifest; {_REMEDY}")


def chosen_split(shards: Shards, options: LoadOptions) -> Split:
    """Return the parallelism degrees with which to run a sharded model.

    The tensor and pipeline degrees are those that it was sharded for. The others are the user's.
    """
    asked = options.split or Split()
    split = replace(asked, tensor=shards.split.tensor, stages=shards.split.stages)
    names_stored_axes = (asked.tensor, asked.stages) != (1, 1) or options.split == Split()
    if (names_stored_axes and asked != split) or options.cuts not in ((), shards.cuts):
        raise InputError(
            f"{shards.folder} was sharded for {shards.split}, which cannot be changed to {asked} or to other "
            f"pipeline cuts; use {split}, or run `diffloom merge` first"
        )
    return split


def shard_metadata(identity: str, parts: dict[str, tuple[Slice, tuple[int, ...]]]) -> dict[str, str]:
    """Return a shard's safetensors metadata, which records each sharded tensor's slice and full shape.

    With these, merging the shards needs no model code.
    """
    described = {key: {**asdict(part), "shape": shape} for key, (part, shape) in parts.items()}
    return {"shard_set": identity, "slices": json.dumps(described)}


def recorded_slices(files: WeightFiles) -> dict[str, tuple[Slice, tuple[int, ...]]]:
    """Return the slice and the whole shape of each divided tensor in a shard. Other weight files have none."""
    described = json.loads(files.headers[files.paths[0]].metadata.get("slices", "{}"))
    return {
        key: (Slice(entry["dim"], tuple(map(tuple, entry["spans"]))), tuple(entry["shape"]))
        for key, entry in described.items()
    }
