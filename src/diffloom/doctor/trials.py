"""The doctor's trials: generating and training with a tiny model on the device, compared with one CPU process in fp32.

The reference images are stock diffusers'. In fp16 or bf16, the error may be a multiple of stock diffusers' own.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from diffloom.assembly.arguments import with_defaults
from diffloom.assembly.kernel_choice import choose_kernels_for
from diffloom.assembly.model import Model
from diffloom.assembly.pipeline import Assembly
from diffloom.assembly.validation import check_sampling
from diffloom.baseline.inputs import write_dataset
from diffloom.baseline.stock import call_with_seeds, load_pipeline
from diffloom.device.capabilities import TORCH_DTYPES, choose_dtype, dtype_name
from diffloom.doctor.rounding import RoundedNoise, gradient_error
from diffloom.errors import InputError, as_flag, describe
from diffloom.families import FAMILIES
from diffloom.families.shared.seeded import save_tiny_pipeline
from diffloom.io.logs import silenced
from diffloom.optimize.portable import use_plain_layers
from diffloom.options import LoadOptions, ModelChoice, Split
from diffloom.runtime.pipelines import hide_progress, pixels_of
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
# The bound for fp16 or bf16 adds this multiple of stock diffusers' own error.
_TIMES_STOCK_ERROR = 2

Verdict = tuple[bool | None, str]
"""Whether a trial passed, or None if it does not apply, and a description of its result."""


@dataclass
class Trials:
    """The doctor's tests of one model family: generating, training and each parallel mode, in fp32 and `dtype`."""

    family: str
    world: World
    folder: Path
    dtype: str = "auto"

    def run(self) -> list[dict[str, Any]]:
        """Run every trial, and return a row of the report for each."""
        try:
            self._prepare()
        except Exception as error:  # A plug-in's family may fail here, which must not stop the other families' trials.
            return [
                {
                    "family": self.family,
                    "work": "building the tiny model",
                    "ok": False,
                    "result": describe(error, as_flag),
                }
            ]
        rows = []
        for work, trial in self._trials():
            try:
                with silenced():
                    verdicts = self.world.ranks.all_gather_object(trial())
            except Exception as error:
                if self.world.ranks.size > 1:  # The others would wait for this rank, so the job must end.
                    raise
                verdicts = [(False, describe(error, as_flag))]
            is_ok, result = next((verdict for verdict in verdicts if verdict[0] is False), verdicts[0])
            rows.append({"family": self.family, "work": work, "ok": is_ok, "result": result})
        return rows

    def _prepare(self) -> None:
        """Write the tiny model and a dataset on the main rank, and open the model on every rank."""
        with self.world.ranks.sync_input_errors():
            try:
                if self.world.is_main:
                    save_tiny_pipeline(FAMILIES[self.family], self.folder / "model")
                    write_dataset(self.folder / "data", _PROMPTS, _SIZE[0])
            except Exception as error:  # Only an InputError reaches the other ranks.
                raise InputError(describe(error, as_flag)) from error
        self._model = Model.open(ModelChoice(str(self.folder / "model")))
        space = self._model.latent_space
        frames = (space.temporal_factor or 1) + 1 if space.is_video else None
        sampling = Sampling(*space.nearest(_SIZE), steps=2, frames=frames, fps=space.fps)
        self._sampling = with_defaults(self._model, sampling)

    def _trials(self) -> Iterator[tuple[str, Callable[[], Verdict]]]:
        """Yield the name of each trial, and the function that runs it."""
        ranks = self.world.ranks.size
        best = dtype_name(choose_dtype(self.dtype, self.world.device))
        for dtype in dict.fromkeys(("fp32", best)):
            yield f"image, {dtype}", functools.partial(self._try_generating, dtype, Split())
            yield f"training, {dtype}, ddp", functools.partial(self._try_training, dtype, "ddp")
        if ranks > 1:
            yield "training, fp32, fsdp", functools.partial(self._try_training, "fp32", "fsdp")
            for split in (Split(**{axis: ranks}) for axis in self._model.family.denoiser.parallelism.axes):
                yield f"image, fp32, {split}", functools.partial(self._try_generating, "fp32", split)

    def _alone_on(self, device: torch.device) -> World:
        return World(Group(), device, self.world.timeout)

    def _generate(self, pipeline: Pipeline, prompts: Sequence[str] = _PROMPTS, first_seed: int = 0) -> np.ndarray:
        """Return a row for each prompt with its pixels and then its sound's samples, all from 0 to 1."""
        hide_progress(pipeline)
        output = call_with_seeds(pipeline, self._model, self._sampling, prompts, first_seed, output_type="np")
        values = [np.asarray(pixels_of(output))]
        if self._model.family.pipelines.sample_rate:
            values.append((torch.as_tensor(output.audio).float().cpu().numpy() + 1) / 2)
        return np.hstack([part.reshape(len(prompts), -1) for part in values])

    @functools.cached_property
    def _reference_images(self) -> np.ndarray:
        return self._stock_images(torch.float32)

    def _image_error(self, images: np.ndarray) -> float:
        return 255 * float(np.abs(images - self._reference_images).max())

    def _stock_images(self, dtype: torch.dtype) -> np.ndarray:
        """Generate each prompt's image in a call of its own, as it must not depend on the batch."""
        pipeline = load_pipeline(self._model, dtype)
        # With an accelerator's plug-in installed, some stock layers fail on the CPU.
        if self.world.device.type != "cpu":
            for name in (self._model.family.autoencoder.name, *self._model.denoisers):
                use_plain_layers(getattr(pipeline, name))
        with nullcontext() if dtype == torch.float32 else RoundedNoise():
            return np.vstack([self._generate(pipeline, [prompt], seed) for seed, prompt in enumerate(_PROMPTS)])

    def _try_generating(self, dtype: str, split: Split) -> Verdict:
        world = self.world if split.ranks > 1 else self._alone_on(self.world.device)
        options = LoadOptions(dtype=dtype, split=split)
        choose_kernels_for(options, world, TORCH_DTYPES[dtype])
        try:
            assembly = Assembly(self._model, options, world, Mesh.of(world, split))
            check_sampling(self._model, split, self._sampling)
        except InputError as refusal:
            if split.ranks == 1:
                raise
            return None, describe(refusal, as_flag).partition(";")[0]
        error = self._image_error(self._generate(assembly.build()))
        assembly.close()
        result = f"differs by {error:.2f}/255"
        if dtype == "fp32":
            return error <= _IMAGE_BOUND, result
        stock = self._image_error(self._stock_images(TORCH_DTYPES[dtype]))
        return error <= _IMAGE_BOUND + _TIMES_STOCK_ERROR * stock, f"{result}, and stock diffusers by {stock:.2f}"

    def _train(self, world: World, name: str, **settings: object) -> np.ndarray:
        """Train for two steps, and return each step's loss and gradient norm. Only the main rank gets them."""
        settings |= {"steps": 2, "lr": 1e-3, "batch_size": max(2, self.world.ranks.size), "resolution": _SIZE[0]}
        settings["data.repeats"] = settings["batch_size"]
        run = RunFolder(self.folder / name)
        train_in(world, self._model.source.choice, str(self.folder / "data"), run, read_settings(None, settings))
        return np.array([(row["loss"], row["grad_norm"]) for row in run.metrics() if world.is_main], float)

    @functools.cached_property
    def _cpu_metrics(self) -> np.ndarray:
        return self._train(self._alone_on(torch.device("cpu")), "reference", dtype="fp32")

    def _try_training(self, dtype: str, strategy: str) -> Verdict:
        if not self._model.family.denoiser.lora_targets:
            return None, "this family cannot be trained"
        metrics = self._train(self.world, f"{dtype}-{strategy}", dtype=dtype, parallel=strategy, micro_batch_size=1)
        if not self.world.is_main:
            return True, ""
        # An fp16 step that overflowed has no gradient norm.
        error = float(np.nanmax(np.abs(metrics / self._cpu_metrics - 1)))
        result = f"loss and gradient differ by {error:.1e}"
        if dtype == "fp32":
            return error <= _TRAINING_BOUND, result
        stock = gradient_error(self._model, _PROMPTS[0], (_SIZE[0], _SIZE[0]), TORCH_DTYPES[dtype])
        return error <= _TRAINING_BOUND + _TIMES_STOCK_ERROR * stock, f"{result}, and peft's gradient by {stock:.1e}"
