"""The manifest of a shard folder, and the checks that a rank's files are the ones it lists."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from diffloom.errors import InputError
from diffloom.io.slicing import Slice
from diffloom.io.storage import checksums_in, read_manifest, remembered_sha256, write_manifest
from diffloom.options import LoadOptions, Split
from diffloom.weights.files import WeightFiles, read_header

MANIFEST_NAME = "diffloom_shards.json"
VERSION = 1


def position_name(stage: int, tensor: int) -> str:
    return f"stage{stage}-tensor{tensor}"


@dataclass(frozen=True)
class Shards:
    folder: Path
    identity: str
    """A key of the model, adapters, dtype and split. Each weight file carries it too."""
    split: Split
    cuts: tuple[str, ...]
    files: dict[str, dict[str, Any]]

    @classmethod
    def open(cls, folder: Path) -> "Shards | None":
        path = folder / MANIFEST_NAME
        if not path.exists():
            return None
        manifest = read_manifest(path, VERSION, "shard")
        split = Split(**manifest["split"])
        return cls(folder, manifest["identity"], split, tuple(manifest["cuts"]), manifest["files"])

    @staticmethod
    def write_manifest(folder: Path, identity: str, split: Split, cuts: tuple[str, ...]) -> None:
        sums = checksums_in(folder).items()
        files = {name: {"bytes": (folder / name).stat().st_size, "sha256": digest} for name, digest in sums}
        degrees = {"stages": split.stages, "tensor": split.tensor}
        content = {"identity": identity, "split": degrees, "cuts": cuts, "files": files}
        write_manifest(folder / MANIFEST_NAME, VERSION, content)

    @property
    def positions(self) -> list[str]:
        return [position_name(s, t) for s in range(self.split.stages) for t in range(self.split.tensor)]

    def verify(self, position: str) -> None:
        """Check the shared files and those of one position. Other positions' files may be absent."""
        others = set(self.positions) - {position}
        for name, expected in self.files.items():
            path = self.folder / name
            if name.partition("/")[0] in others:
                continue
            if not path.is_file():
                raise InputError(
                    f"{path} is missing, and the process that holds {position} needs it; copy it to this machine"
                )
            if path.stat().st_size != expected["bytes"] or remembered_sha256(path) != expected["sha256"]:
                raise InputError(f"{path} {self._diagnose(path)}; copy it again, or shard the model again")

    def _diagnose(self, path: Path) -> str:
        if path.suffix == ".safetensors" and read_header(path).metadata.get("shard_set") != self.identity:
            return "is a shard of a different model or split"
        return "is damaged or misplaced: its checksum is not the one in the manifest"


def chosen_split(shards: Shards, options: LoadOptions) -> Split:
    """The split asked for. A shard folder fixes two axes, and the others may be added to it."""
    split = options.split or Split()
    stored = replace(split, tensor=shards.split.tensor, stages=shards.split.stages)
    names_stored_axes = (split.tensor, split.stages) != (1, 1) or options.split == Split()
    if (names_stored_axes and split != stored) or options.cuts not in ((), shards.cuts):
        raise InputError(
            f"{shards.folder} was sharded for {shards.split}, which cannot be changed to {split} or other cuts; "
            f"use {stored}, or run `diffloom merge` first"
        )
    return stored


def shard_metadata(identity: str, parts: dict[str, tuple[Slice, tuple[int, ...]]]) -> dict[str, str]:
    """A header that says where each divided tensor belongs, so that merging needs no model code."""
    described = {key: {**asdict(part), "shape": shape} for key, (part, shape) in parts.items()}
    return {"shard_set": identity, "slices": json.dumps(described)}


def recorded_slices(files: WeightFiles) -> dict[str, tuple[Slice, tuple[int, ...]]]:
    described = json.loads(files.headers[files.paths[0]].metadata.get("slices", "{}"))
    return {key: (Slice.from_json(value), tuple(value["shape"])) for key, value in described.items()}
