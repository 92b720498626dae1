"""A model's ONNX stages: written to a folder with a manifest, or found for the engine that runs them."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from diffloom.assembly.model import Model
from diffloom.assembly.presets import with_preset_scales
from diffloom.assembly.validation import check_options, check_split, refuse_split
from diffloom.device.capabilities import dtype_name
from diffloom.errors import InputError
from diffloom.io import artifacts
from diffloom.io.logs import log, progress_bar
from diffloom.io.storage import (
    checksums_in,
    filling,
    key_of,
    read_json,
    read_manifest,
    remembered_sha256,
    require_new_folder,
    write_json,
    write_manifest,
)
from diffloom.onnx.export import DEFAULT_OPSET, OPSETS, Exporter, flatten_call, require_onnx
from diffloom.options import LoadOptions, Split
from diffloom.runtime.interface import map_inputs
from diffloom.weights.networks import NetworkReader, empty_network, shapes_of

MANIFEST_NAME = "diffloom_onnx.json"
VERSION = 1
_DESCRIPTION = "stage.json"


class Graphs:
    """The constructor reads configs and headers, and refuses bad input. Stages are exported when asked for."""

    def __init__(self, model: Model, options: LoadOptions, opset: int | None = None) -> None:
        require_onnx()
        opset = DEFAULT_OPSET if opset is None else opset
        source, name, split = model.source, model.family.denoiser.name, options.split or Split()
        if reason := model.family.why_no_onnx:
            raise InputError(f"{model.family.title} cannot be written as ONNX: {reason}; use --engine eager or compile")
        if source.controlnets or model.control_lora:
            raise InputError("ONNX stages have no inputs for a control image; use --engine eager or compile")
        if source.shards:
            raise InputError(f"ONNX stages are made from a whole model; run `diffloom merge` on {source.folder} first")
        if opset not in OPSETS:
            raise InputError(f"the opset is {opset}; give one from {OPSETS[0]} to {OPSETS[-1]}")
        check_options(options)
        options = replace(options, adapters=with_preset_scales(model, options.adapters))
        self._model, self._options = model, options
        self.dtype = torch.float16 if options.dtype == "fp16" else torch.float32
        self._denoiser = empty_network(source, name)
        self.cuts = check_split(model, self._denoiser, split, options.cuts)
        shapes, updates = shapes_of(self._denoiser), model.read_adapters(options.adapters)
        self._adapts_text = bool(updates.keys() - {name})
        files, held = model.files_of(name), dict.fromkeys(shapes)
        self._reader = NetworkReader(self._denoiser, files, shapes, held, updates.get(name))
        self._manifest = self._read_manifest(Path(options.graphs)) if options.graphs else None
        empty = functools.partial(empty_network, source, name)
        self._exporter = Exporter(
            model.family, empty, self._reader.read, self.cuts, self.dtype, options.attention_slice, opset
        )

    @functools.cached_property
    def _identity(self) -> str:
        adapters = self._model.adapters_identity(self._options.adapters)
        return key_of(self._model.fingerprint(self._model.family.denoiser.name), adapters)

    def blank_inputs(self, size: tuple[int, int] | None = None) -> dict[str, Tensor]:
        """Return inputs for one row. Timesteps, sizes, masks and positions are fp32 in every graph."""
        family, shape = self._model.family, self._model.latent_space.sides(*self._model.image_size(size))
        call = family.denoiser.blank_call(self._denoiser.config, 1, *shape)
        return flatten_call(map_inputs(lambda each: each.to(self.dtype), call, family.denoiser.interface.activations))

    def export(self, size: tuple[int, int], folder: Path) -> dict[str, Any]:
        if (split := self._options.split or Split()).ranks != split.stages:
            raise refuse_split(
                split,
                "only stages can divide an ONNX graph, and `generate` can add the other axes later",
                data=1,
                cfg=1,
            )
        require_new_folder(folder)
        if self._adapts_text:
            log.warning(
                "the adapters also change a text encoder, which is not exported; "
                "also give them to the program that encodes the prompts"
            )
        inputs, stages = self.blank_inputs(size), []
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
            return write_manifest(partial / MANIFEST_NAME, VERSION, content)

    def _read_manifest(self, folder: Path) -> dict[str, Any]:
        manifest, options = read_manifest(folder / MANIFEST_NAME, VERSION, "export"), self._options
        if manifest["identity"] != self._identity:
            raise InputError(
                f"{folder} was exported from another model or other adapters; "
                "give the model and adapters that it was exported from"
            )
        cuts, heads = tuple(manifest["cuts"]), manifest["attention_slice"]
        if (
            options.dtype not in ("auto", manifest["dtype"])
            or options.attention_slice not in (None, heads)
            or len(self.cuts) not in (0, len(cuts))
            or options.cuts not in ((), cuts)
        ):
            raise InputError(
                f"{folder} holds {len(cuts) + 1} stage(s) in {manifest['dtype']}, which cannot be changed; "
                "leave out the --split, --cuts, --dtype or --attention-slice that differs"
            )
        self.cuts, self.dtype = cuts, torch.float16 if manifest["dtype"] == "fp16" else torch.float32
        return manifest

    def require_shapes(self, inputs: Mapping[str, Tensor]) -> None:
        """An exported folder serves one size only."""
        if self._manifest is None:
            return
        width, height = self._manifest["width"], self._manifest["height"]
        exported = self.blank_inputs((width, height))
        if any(tensor.shape != exported[name].shape for name, tensor in inputs.items()):
            raise InputError(
                f"{self._options.graphs} was exported for one size and text length; use --size {width}x{height}"
            )

    @contextmanager
    def open_stage(self, stage: int, inputs: Mapping[str, Tensor]) -> Iterator[tuple[Path, dict[str, Any]]]:
        if self._manifest is not None:
            yield self._exported_stage(self._manifest, stage, inputs)
            return

        def build(folder: Path) -> None:
            log.info(
                "exporting stage %d of %d to ONNX; later runs at this size reuse it", stage + 1, len(self.cuts) + 1
            )
            write_json(folder / _DESCRIPTION, self._exporter.write(stage, inputs, folder))

        shapes = {name: list(tensor.shape) for name, tensor in inputs.items()}
        form = self.cuts, stage, str(self.dtype), self._options.attention_slice, self._exporter.opset
        key = key_of(self._identity, shapes, form, artifacts.code_identity())
        with artifacts.entry(f"onnx-{key}", build) as folder:
            yield folder, read_json(folder / _DESCRIPTION)

    def _exported_stage(
        self, manifest: dict[str, Any], stage: int, inputs: Mapping[str, Tensor]
    ) -> tuple[Path, dict[str, Any]]:
        folder, described = Path(self._options.graphs or ""), manifest["stages"][stage]
        self.require_shapes(inputs)
        for path in (folder / described["graph"], folder / described["weights"]):
            if not path.is_file() or remembered_sha256(path) != manifest["files"][path.name]:
                raise InputError(f"{path} is missing or damaged; copy it again, or export the model again")
        return folder, described
