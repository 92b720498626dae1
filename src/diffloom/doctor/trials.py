"""One tiny seeded model on the device, against one CPU process in fp32. The reference images are stock diffusers'.

A half type may differ from that reference by a multiple of what stock diffusers differs by in the same type.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from PIL import Image

from diffloom.assembly.arguments import call_arguments, with_defaults
from diffloom.assembly.model import Model
from diffloom.assembly.pipeline import Assembly, choose_kernels_for
from diffloom.assembly.validation import check_sampling
from diffloom.device.capabilities import TORCH_DTYPES, choose_dtype, dtype_name
from diffloom.doctor.rounding import gradient_error, round_fp32_noise
from diffloom.errors import InputError, describe
from diffloom.families import FAMILIES
from diffloom.families.shared.seeded import save_tiny_pipeline
from diffloom.io.logs import hushed
from diffloom.optimize.portable import use_plain_layers
from diffloom.options import LoadOptions, ModelChoice, Split
from diffloom.runtime.stock import Pipeline
from diffloom.spec import Sampling
from diffloom.split.group import Group
from diffloom.split.mesh import Mesh
from diffloom.split.world import World
from diffloom.training.config import read_settings
from diffloom.training.job import train_in
from diffloom.training.run.folder import RunFolder

_PROMPTS = ("a red fox", "a small grey owl")
_SIZE = 32, 128
# The largest difference in fp32 between images, out of 255, and between losses or gradient norms.
# Accelerators may round fp32 convolutions to TF32.
_IMAGE_BOUND = 2
_TRAINING_BOUND = 0.005
# A half type's bound adds this multiple of stock diffusers' own error.
_TIMES_STOCK_ERROR = 2

Verdict = tuple[bool | None, str]
"""None stands for a trial that does not apply."""


class Trials:
    def __init__(self, family: str, world: World, folder: Path, dtype: str = "auto") -> None:
        """`dtype` is tried beside fp32."""
        self._family, self._world, self._folder, self._dtype = family, world, folder, dtype

    def run(self) -> list[dict[str, Any]]:
        try:
            self._prepare()
        except InputError as error:
            return [{"family": self._family, "work": "building the tiny model", "ok": False, "result": str(error)}]
        rows = []
        for work, trial in self._trials():
            try:
                with hushed():
                    verdicts = self._world.ranks.all_gather_object(trial())
            except Exception as error:
                if self._world.ranks.size > 1:  # The others would wait for this rank, so the job must end.
                    raise
                verdicts = [(False, describe(error))]
            is_ok, result = next((verdict for verdict in verdicts if verdict[0] is False), verdicts[0])
            rows.append({"family": self._family, "work": work, "ok": is_ok, "result": result})
        return rows

    def _prepare(self) -> None:
        """A plug-in's family may fail here, which must not stop the trials of the others."""
        with self._world.ranks.sync_input_errors(), _as_input_error():
            if self._world.is_main:
                save_tiny_pipeline(FAMILIES[self._family], self._folder / "model")
                _write_dataset(self._folder / "data")
        with _as_input_error():
            self._model = Model.open(ModelChoice(str(self._folder / "model")))
            frames = 5 if self._model.latent_space.is_video else None
            self._sampling = with_defaults(self._model, Sampling(*_SIZE, steps=2, frames=frames))

    def _trials(self) -> Iterator[tuple[str, Callable[[], Verdict]]]:
        ranks, best = self._world.ranks.size, dtype_name(choose_dtype(self._dtype, self._world.device))
        for dtype in dict.fromkeys(("fp32", best)):
            yield f"image, {dtype}", functools.partial(self._try_drawing, dtype, Split())
            yield f"training, {dtype}, ddp", functools.partial(self._try_training, dtype, "ddp")
        if ranks > 1:
            yield "training, fp32, fsdp", functools.partial(self._try_training, "fp32", "fsdp")
            for split in (Split(**{axis: ranks}) for axis in self._model.family.denoiser.parallelism.axes):
                yield f"image, fp32, {split}", functools.partial(self._try_drawing, "fp32", split)

    def _alone_on(self, device: torch.device) -> World:
        return World(Group(), device, self._world.timeout)

    def _draw(self, pipeline: Pipeline) -> np.ndarray:
        pipeline.set_progress_bar_config(disable=True)
        arguments = call_arguments(self._model.family, pipeline, self._sampling, len(_PROMPTS))
        return pipeline(prompt=[*_PROMPTS], generator=torch.Generator().manual_seed(0), output_type="np", **arguments)[
            0
        ]

    @functools.cached_property
    def _reference_images(self) -> np.ndarray:
        return self._stock_images(torch.float32)

    def _image_error(self, images: np.ndarray) -> float:
        return 255 * float(np.abs(images - self._reference_images).max())

    def _stock_images(self, dtype: torch.dtype) -> np.ndarray:
        pipeline = diffusers.DiffusionPipeline.from_pretrained(self._model.source.folder, dtype=dtype)
        if dtype != torch.float32:
            round_fp32_noise(pipeline, dtype)
        self._model.family.pipelines.mend_stock(pipeline)
        if self._world.device.type != "cpu":  # With its plug-in installed, some stock layers fail on the CPU.
            for name in (self._model.family.autoencoder.name, *self._model.denoisers):
                use_plain_layers(getattr(pipeline, name))
        return self._draw(pipeline)

    def _try_drawing(self, dtype: str, split: Split) -> Verdict:
        world = self._world if split.ranks > 1 else self._alone_on(self._world.device)
        options = LoadOptions(dtype=dtype, split=split)
        choose_kernels_for(options, world, TORCH_DTYPES[dtype])
        try:
            assembly = Assembly(self._model, options, world, Mesh.of(world, split))
            check_sampling(self._model, split, self._sampling)
        except InputError as refusal:
            if split.ranks == 1:
                raise
            return None, str(refusal).partition(";")[0]
        error = self._image_error(self._draw(assembly.build()))
        assembly.close()
        result = f"differs by {error:.2f}/255"
        if dtype == "fp32":
            return error <= _IMAGE_BOUND, result
        stock = self._image_error(self._stock_images(TORCH_DTYPES[dtype]))
        return error <= _IMAGE_BOUND + _TIMES_STOCK_ERROR * stock, f"{result}, and stock diffusers by {stock:.2f}"

    def _train(self, world: World, name: str, **settings: object) -> np.ndarray:
        """The loss and the gradient's norm at each step. Only the first rank learns them."""
        settings |= {"steps": 2, "lr": 1e-3, "batch_size": max(2, self._world.ranks.size), "resolution": _SIZE[0]}
        settings["data.repeats"] = settings["batch_size"]
        run = RunFolder(self._folder / name)
        train_in(world, self._model.source.choice, str(self._folder / "data"), run, read_settings(None, settings))
        return np.array([(row["loss"], row["grad_norm"]) for row in run.metrics() if world.is_main], float)

    @functools.cached_property
    def _cpu_figures(self) -> np.ndarray:
        return self._train(self._alone_on(torch.device("cpu")), "reference", dtype="fp32")

    def _try_training(self, dtype: str, strategy: str) -> Verdict:
        figures = self._train(self._world, f"{dtype}-{strategy}", dtype=dtype, parallel=strategy, micro_batch_size=1)
        if not self._world.is_main:
            return True, ""
        # An fp16 step that overflowed has no gradient norm.
        error = float(np.nanmax(np.abs(figures / self._cpu_figures - 1)))
        result = f"loss and gradient differ by {error:.1e}"
        if dtype == "fp32":
            return error <= _TRAINING_BOUND, result
        stock = gradient_error(self._model, _PROMPTS[0], (_SIZE[0], _SIZE[0]), TORCH_DTYPES[dtype])
        return error <= _TRAINING_BOUND + _TIMES_STOCK_ERROR * stock, f"{result}, and peft's gradient by {stock:.1e}"


@contextmanager
def _as_input_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(describe(error)) from error


def _write_dataset(folder: Path) -> None:
    folder.mkdir()
    for index, prompt in enumerate(_PROMPTS):
        pixels = np.random.default_rng(index).integers(0, 256, (_SIZE[0], _SIZE[0], 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{index}.png")
        (folder / f"{index}.txt").write_text(prompt)
