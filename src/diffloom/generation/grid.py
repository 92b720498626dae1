"""The `--vary` option: generating an image for each value of one or two settings, and a contact sheet of them.

This module imports no torch.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from diffloom.errors import InputError
from diffloom.generation.request import GenerationRequest
from diffloom.io.storage import atomically
from diffloom.loras.choice import AdapterChoice
from diffloom.loras.saved import adapter_at, adapter_name, best_step, is_run, run_and_step, saved_adapters
from diffloom.options import LoadOptions, Prompt

_FIELDS: dict[str, type] = {"seed": int, "steps": int, "guidance": float, "scheduler": str, "strength": float}
NAMES = *_FIELDS, "lora", "lora-scale", "checkpoint"
_MAX_IMAGES = 1000
_MAX_CELL_SIDE = 512


@dataclass(frozen=True)
class Axis:
    """One varied setting, with its values and their labels."""

    name: str
    values: tuple[Any, ...]
    labels: tuple[str, ...]


@dataclass(frozen=True)
class Grid:
    """An X/Y plot: a grid of images in which one or two settings vary. With two, the first varies down the rows.

    Each prompt and seed of the request gets its own block of the sheet.
    """

    axes: tuple[Axis, ...]
    adapter: AdapterChoice | None
    """The LoRA whose scale or checkpoint varies."""

    @classmethod
    def parse(
        cls, words: Sequence[str], options: LoadOptions, parse_adapter: Callable[[str], AdapterChoice]
    ) -> tuple["Grid", LoadOptions]:
        """Parse the `NAME=A,B,C` values of `--vary`. Return the grid, and the options without the varied LoRA."""
        given = {name.strip().replace("_", "-"): text for name, _, text in (word.partition("=") for word in words)}
        if unknown := [name for name in given if name not in NAMES]:
            raise InputError.about(
                "$vary has no {name!r} setting; choose from {names}", name=unknown[0], names=", ".join(NAMES)
            )
        if len(words) > 2 or len(given) < len(words) or given.keys() == {"lora", "checkpoint"}:
            raise InputError.about("$vary takes one or two different settings, and only one of lora and checkpoint")
        adapters = list(options.adapters)
        adapter = None
        if "checkpoint" in given:
            of_runs = [index for index, lora in enumerate(adapters) if _run_of(lora)]
            if not of_runs:
                raise InputError.about("$vary checkpoint needs $lora RUN, where RUN is a training run's folder")
            adapter = adapters.pop(of_runs[-1])
        elif "lora-scale" in given and "lora" not in given:
            if not adapters:
                raise InputError.about("$vary lora-scale needs $lora; add the LoRA whose scale should vary")
            adapter = adapters.pop()
        axes = tuple(_axis(name, text, adapter, parse_adapter) for name, text in given.items())
        return cls(axes, adapter), replace(options, adapters=tuple(adapters))

    def _cells(self) -> list[tuple[int, ...]]:
        """List each cell's index along each axis, in an order of generation that loads each LoRA only once."""
        cells = itertools.product(*(range(len(axis.values)) for axis in self.axes))
        return sorted(cells, key=lambda cell: cell[-1] if self.axes[-1].name in ("lora", "checkpoint") else 0)

    def expand(self, request: GenerationRequest, first_seed: int) -> GenerationRequest:
        """Return the request with one prompt for each image of the grid, with that image's seed and settings."""
        images = request.images(first_seed)
        cells = self._cells()
        if len(images) * len(cells) > _MAX_IMAGES:
            raise InputError(
                f"the grid would have {len(images) * len(cells):,} images; the limit is {_MAX_IMAGES:,}, "
                "so give fewer values or prompts"
            )
        prompts = [
            self._varied(prompt, cell, index % request.count) for cell in cells for index, prompt in enumerate(images)
        ]
        return replace(request, prompts=prompts, count=1)

    def _varied(self, prompt: Prompt, cell: tuple[int, ...], copy: int) -> Prompt:
        values = {axis.name: axis.values[index] for axis, index in zip(self.axes, cell, strict=True)}
        adapter = values.pop("lora", values.pop("checkpoint", self.adapter))
        scale = values.pop("lora-scale", None)
        if adapter and scale is not None:
            adapter = replace(adapter, scale=scale, has_own_scale=True)
        if "seed" in values:
            values["seed"] += copy
        return replace(prompt, adapters=(*prompt.adapters, adapter) if adapter else prompt.adapters, **values)

    def write_sheet(self, images: Sequence[dict[str, Any]], folder: Path) -> Path:
        """Write the grid's labelled contact sheet into `folder`, from the generated `images`, and return its path."""
        from diffloom.evaluation.sheet import sheet_of

        *down, across = self.axes
        cells = self._cells()
        blocks = len(images) // len(cells)
        rows = []
        for block in range(blocks):
            image_at = dict(zip(cells, images[block::blocks], strict=True))
            first = image_at[cells[0]]
            varies_seed = any(axis.name == "seed" for axis in self.axes)
            heading = first["prompt"] if varies_seed else f"{first['prompt']} (seed {first['seed']})"
            titles = [f"{heading}\n{down[0].labels[0]}", *down[0].labels[1:]] if down else [heading]
            for row, title in enumerate(titles):
                own = [image_at[(row, column) if down else (column,)] for column in range(len(across.values))]
                paths = [Path(image["path"]) for image in own]
                labelled = [(path, f"{label}\n{path.name}") for path, label in zip(paths, across.labels, strict=True)]
                rows.append((title, labelled))
        names = (f"grid-{number}.png" if number > 1 else "grid.png" for number in itertools.count(1))
        path = next(folder / name for name in names if not (folder / name).exists())
        with atomically(path) as partial:
            sheet_of(rows, _MAX_CELL_SIDE).save(partial, "PNG", compress_level=3)
        return path


def _run_of(adapter: AdapterChoice) -> Path | None:
    """Return the folder of the training run that a LoRA comes from, if there is one."""
    path = Path(adapter.path)
    saved = run_and_step(path)
    return saved[0] if saved else next(filter(is_run, (path, path.parent)), None)


def _axis(name: str, text: str, adapter: AdapterChoice | None, parse_adapter: Callable[[str], AdapterChoice]) -> Axis:
    """Parse the comma-separated values of one varied setting."""
    words = [word.strip() for word in text.split(",") if word.strip()]
    if not words:
        raise InputError.about("$vary {name} has no values; write {name}=A,B,C", name=name)
    if name == "checkpoint" and adapter:
        return _checkpoint_axis(words, adapter)
    if name == "lora":
        loras = tuple(None if word == "none" else parse_adapter(word) for word in words)
        return Axis(name, loras, tuple(map(_lora_label, loras)))
    kind = _FIELDS.get(name, float)
    try:
        values = tuple(map(kind, words))
    except ValueError:
        expected = "whole numbers" if kind is int else "numbers"
        raise InputError.about("$vary {name} takes {what}, not {text!r}", name=name, what=expected, text=text) from None
    if name == "lora-scale" and not all(map(math.isfinite, values)):
        raise InputError.about("$vary lora-scale takes finite numbers, not {text!r}", text=text)
    return Axis(name, values, tuple(f"{name} {word}" for word in words))


def _checkpoint_axis(words: Sequence[str], adapter: AdapterChoice) -> Axis:
    """Return the grid axis whose values are a LoRA's training checkpoints. Each word is a step, `best` or `all`."""
    run = _run_of(adapter)
    assert run
    saved = saved_adapters(run)
    every = [str(step) for step in saved or [0]]
    files = dict.fromkeys(adapter_at(run, step) for word in words for step in (every if word == "all" else [word]))
    best = best_step(run)
    labels = {file: f"step {step}, best" if step == best else f"step {step}" for step, file in saved.items()}
    return Axis(
        "checkpoint", tuple(replace(adapter, path=str(file)) for file in files), tuple(labels[file] for file in files)
    )


def _lora_label(lora: AdapterChoice | None) -> str:
    if lora is None:
        return "no LoRA"
    return adapter_name(lora.path) if lora.scale == 1 else f"{adapter_name(lora.path)}:{lora.scale:g}"
