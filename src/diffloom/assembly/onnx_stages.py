"""Exporting a denoiser to ONNX, as one graph for each pipeline-parallel stage, and finding the exported files."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from diffloom.assembly.model import Model
from diffloom.assembly.validation import check_options, check_split, split_error
from diffloom.device.capabilities import dtype_name
from diffloom.errors import InputError
from diffloom.io import artifacts
from diffloom.io.logs import log, progress_bar
from diffloom.io.manifests import read_manifest, write_manifest
from diffloom.io.storage import (
    checksums_in,
    filling,
    key_of,
    read_json,
    remembered_sha256,
    require_new_folder,
    write_json,
)
from diffloom.io.versions import StoredFormat
from diffloom.onnx.export import DEFAULT_OPSET, OPSETS, Exporter, flatten_call, require_onnx
from diffloom.options import LoadOptions, Split
from diffloom.runtime.interface import map_inputs
from diffloom.weights.networks import NetworkReader, empty_network, shapes_of

MANIFEST_NAME = "diffloom_onnx.json"
_FORMAT = StoredFormat()
_DESCRIPTION = "stage.json"
_IF_DAMAGED = "copy it again, or export the model again"


class Graphs:
    """The ONNX graphs of a denoiser, one for each pipeline-parallel stage.

    They are read from an exported folder, or else exported when they are first needed. The constructor reads only
    configs and headers, and raises on bad input.
    """

    def __init__(self, model: Model, options: LoadOptions, opset: int | None = None) -> None:
        require_onnx()
        opset = DEFAULT_OPSET if opset is None else opset
        source = model.source
        name = model.family.denoiser.name
        if reason := model.family.why_no_onnx:
            raise InputError.about(
                "{title} cannot be written as ONNX: {reason}; use $engine eager or compile",
                title=model.family.title,
                reason=reason,
            )
        if source.controlnets or model.control_lora:
            raise InputError.about("ONNX stages have no inputs for a control image; use $engine eager or compile")
        if source.shards:
            raise InputError(f"ONNX stages are made from a whole model; run `diffloom merge` on {source.folder} first")
        if opset not in OPSETS:
            raise InputError(f"the opset is {opset}; give one from {OPSETS[0]} to {OPSETS[-1]}")
        check_options(options)
        self._model = model
        self._options = options
        self._loras = model.with_preset_scales(options.adapters)
        self._denoiser = empty_network(source, name)
        self.dtype = torch.float16 if options.dtype == "fp16" else torch.float32
        self.cuts = check_split(model, self._denoiser, options.split or Split(), options.cuts)
        updates = model.read_adapters(self._loras)
        self._changes_text_encoder = bool(updates.keys() - {name})
        shapes = shapes_of(self._denoiser)
        reader = NetworkReader(self._denoiser, model.files_of(name), shapes, dict.fromkeys(shapes), updates.get(name))
        self._manifest = self._read_manifest(Path(options.graphs)) if options.graphs else None
        make_empty = functools.partial(empty_network, source, name)
        self._exporter = Exporter(
            model.family, make_empty, reader.read, self.cuts, self.dtype, options.attention_slice, opset
        )

    @functools.cached_property
    def _identity(self) -> str:
        """A hash of the denoiser's files and of the LoRAs that are merged into it."""
        model = self._model
        return key_of(model.fingerprint(model.family.denoiser.name), model.adapters_identity(self._loras))

    def blank_inputs(self, size: tuple[int, int] | None = None) -> dict[str, Tensor]:
        """Return dummy inputs for one image of this size. Timesteps, sizes, masks and positions are always fp32."""
        spec = self._model.family.denoiser
        call = spec.blank_call(self._denoiser.config, 1, *self._model.latent_space.sides(*self._model.image_size(size)))
        return flatten_call(map_inputs(lambda tensor: tensor.to(self.dtype), call, spec.interface.activations))

    def export(self, size: tuple[int, int], folder: Path) -> dict[str, Any]:
        """Write the stages for images of this size to a new folder, and return its manifest."""
        split = self._options.split or Split()
        if split.ranks != split.stages:
            reason = "only stages can divide an ONNX graph, and `generate` can add the other axes later"
            raise split_error(split, reason, data=1, cfg=1)
        require_new_folder(folder)
        if self._changes_text_encoder:
            log.warning(
                "the LoRAs also change a text encoder, which is not exported; "
                "also give them to the program that encodes the prompts"
            )
        inputs = self.blank_inputs(size)
        stages = []
        with (
            filling(folder, MANIFEST_NAME) as partial,
            progress_bar("exporting", len(self.cuts) + 1, unit="stage") as bar,
        ):
            for stage in range(len(self.cuts) + 1):
                stages.append(self._exporter.write(stage, inputs, partial))
                bar.update()
            content = {
                "identity": self._identity,
                "pipeline": self._model.family.pipelines.main_class,
                "width": size[0],
                "height": size[1],
                "dtype": dtype_name(self.dtype),
                "opset": self._exporter.opset,
                "attention_slice": self._options.attention_slice,
                "cuts": self.cuts,
                "stages": stages,
                "files": checksums_in(partial),
            }
            return write_manifest(partial / MANIFEST_NAME, _FORMAT, content)

    def _read_manifest(self, folder: Path) -> dict[str, Any]:
        """Read the manifest of an ONNX export, check it against the options, and use its stage boundaries and dtype."""
        manifest = read_manifest(folder / MANIFEST_NAME, _FORMAT, _IF_DAMAGED)
        if manifest["identity"] != self._identity:
            raise InputError(
                f"{folder} was exported from another model or other LoRAs; "
                "give the model and LoRAs that it was exported from"
            )
        cuts = tuple(manifest["cuts"])
        if (
            self._options.dtype not in ("auto", manifest["dtype"])
            or self._options.attention_slice not in (None, manifest["attention_slice"])
            or len(self.cuts) not in (0, len(cuts))
            or self._options.cuts not in ((), cuts)
        ):
            raise InputError.about(
                "{folder} was exported as {count} stage(s) in {dtype}, and its settings cannot be changed; "
                "leave out the $split, $cuts, $dtype or $attention_slice that differs, or export again",
                folder=folder,
                count=len(cuts) + 1,
                dtype=manifest["dtype"],
            )
        self.cuts = cuts
        self.dtype = torch.float16 if manifest["dtype"] == "fp16" else torch.float32
        return manifest

    def require_shapes(self, inputs: Mapping[str, Tensor]) -> None:
        """Raise if the stages come from an exported folder that was made for inputs of other shapes."""
        if self._manifest is None:
            return
        size = self._manifest["width"], self._manifest["height"]
        exported = self.blank_inputs(size)
        if any(tensor.shape != exported[name].shape for name, tensor in inputs.items()):
            raise InputError.about(
                "{folder} was exported for one size and text length; use $size {size[0]}x{size[1]}",
                folder=self._options.graphs,
                size=size,
            )

    @contextmanager
    def open_stage(self, stage: int, inputs: Mapping[str, Tensor]) -> Iterator[tuple[Path, dict[str, Any]]]:
        """Yield a stage's folder and description. Without an exported folder, export the stage into the cache."""
        if self._manifest is not None:
            self.require_shapes(inputs)
            folder = Path(self._options.graphs or "")
            description = self._manifest["stages"][stage]
            for path in (folder / description["graph"], folder / description["weights"]):
                if not path.is_file() or remembered_sha256(path) != self._manifest["files"][path.name]:
                    raise InputError(f"{path} is missing or damaged; {_IF_DAMAGED}")
            yield folder, description
            return

        def build(folder: Path) -> None:
            log.info(
                "exporting stage %d of %d to ONNX; later runs at this size reuse it", stage + 1, len(self.cuts) + 1
            )
            write_json(folder / _DESCRIPTION, self._exporter.write(stage, inputs, folder))

        shapes = {name: list(tensor.shape) for name, tensor in inputs.items()}
        settings = self.cuts, stage, str(self.dtype), self._options.attention_slice, self._exporter.opset
        key = key_of(self._identity, shapes, settings, artifacts.code_identity())
        with artifacts.entry(f"onnx-{key}", build) as folder:
            yield folder, read_json(folder / _DESCRIPTION)
