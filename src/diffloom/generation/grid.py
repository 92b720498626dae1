"""`--vary`: the same images over one or two settings, and their labelled grid. This imports no torch."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from diffloom.errors import InputError, require_choice
from diffloom.generation.request import Request
from diffloom.io.adapter_choice import AdapterChoice
from diffloom.io.saved_adapters import adapter_at, adapter_name, best_step, is_run, run_and_step, saved_adapters
from diffloom.options import LoadOptions, Prompt

_FIELDS: dict[str, type] = {"seed": int, "steps": int, "guidance": float, "scheduler": str, "strength": float}
NAMES = *_FIELDS, "lora", "lora-scale", "checkpoint"
_MOST_IMAGES, _LARGEST_CELL = 1000, 512


@dataclass(frozen=True)
class Axis:
    name: str
    values: tuple[Any, ...]
    labels: tuple[str, ...]


@dataclass(frozen=True)
class Grid:
    """The first axis runs down, if there are two. Each prompt and seed of the request gets its own block."""

    axes: tuple[Axis, ...]
    adapter: AdapterChoice | None
    """The `--lora` whose scale or checkpoint varies."""

    @classmethod
    def parse(
        cls, words: Sequence[str], options: LoadOptions, parse_adapter: Callable[[str], AdapterChoice]
    ) -> tuple["Grid", LoadOptions]:
        """Return the grid, and the options that are left for all cells."""
        given = {name.strip().replace("_", "-"): text for name, _, text in (word.partition("=") for word in words)}
        for name in given:
            require_choice("setting for --vary", name, NAMES)
        if len(words) > 2 or len(given) < len(words) or given.keys() == {"lora", "checkpoint"}:
            raise InputError("--vary takes one or two different settings, and only one of lora and checkpoint")
        adapters, adapter = list(options.adapters), None
        if "checkpoint" in given or ("lora-scale" in given and "lora" not in given):
            if not (places := [i for i, each in enumerate(adapters) if "checkpoint" not in given or _run_of(each)]):
                raise InputError(
                    "--vary checkpoint needs --lora RUN" if "checkpoint" in given else "--vary lora-scale needs --lora"
                )
            adapter = adapters.pop(places[-1])
        axes = tuple(_axis(name, text, adapter, parse_adapter) for name, text in given.items())
        return cls(axes, adapter), replace(options, adapters=tuple(adapters))

    def _cells(self) -> list[tuple[int, ...]]:
        """List the cells in the order of drawing, in which each adapter is loaded once."""
        cells = itertools.product(*(range(len(axis.values)) for axis in self.axes))
        return sorted(cells, key=lambda cell: cell[-1] if self.axes[-1].name in ("lora", "checkpoint") else 0)

    def expand(self, request: Request, first_seed: int) -> Request:
        """Return the request with a complete prompt for each image."""
        images, cells = request.images(first_seed), self._cells()
        if (total := len(images) * len(cells)) > _MOST_IMAGES:
            raise InputError(f"the grid would have {total:,} images; the limit is {_MOST_IMAGES:,}")
        prompts = [
            self._varied(each, cell, index % request.count) for cell in cells for index, each in enumerate(images)
        ]
        return replace(request, prompts=prompts, count=1)

    def _varied(self, prompt: Prompt, cell: tuple[int, ...], copy: int) -> Prompt:
        values = {axis.name: axis.values[index] for axis, index in zip(self.axes, cell, strict=True)}
        adapter = values.pop("lora", values.pop("checkpoint", self.adapter))
        if (scale := values.pop("lora-scale", None)) is not None and adapter:
            adapter = replace(adapter, scale=scale, has_own_scale=True)
        if "seed" in values:
            values["seed"] += copy
        return replace(prompt, adapters=(*prompt.adapters, *filter(None, [adapter])), **values)

    def draw(self, images: Sequence[dict[str, Any]], folder: Path) -> Path:
        """Draw the grid from a job's result for the expanded request."""
        from diffloom.evaluation.sheet import sheet_of
        from diffloom.io.storage import atomically

        *down, across = self.axes
        count, places = len(images) // len(self._cells()), {cell: place for place, cell in enumerate(self._cells())}
        rows = []
        for block, row in itertools.product(range(count), range(len(down[0].values)) if down else [None]):
            own = [
                images[places[(column,) if row is None else (row, column)] * count + block]
                for column in range(len(across.values))
            ]
            seed = f" (seed {own[0]['seed']})" * all(axis.name != "seed" for axis in self.axes)
            title = [*[own[0]["prompt"] + seed] * (not row), *([] if row is None else [down[0].labels[row]])]
            paths = [Path(each["path"]) for each in own]
            rows.append(
                (
                    "\n".join(title),
                    [(path, f"{label}\n{path.name}") for path, label in zip(paths, across.labels, strict=True)],
                )
            )
        names = (folder / f"grid{f'-{number}' * (number > 1)}.png" for number in itertools.count(1))
        with atomically(path := next(each for each in names if not each.exists())) as partial:
            sheet_of(rows, _LARGEST_CELL).save(partial, "PNG", compress_level=3)
        return path


def _run_of(adapter: AdapterChoice) -> Path | None:
    saved = run_and_step(path := Path(adapter.path))
    return saved[0] if saved else next(filter(is_run, (path, path.parent)), None)


def _axis(name: str, text: str, adapter: AdapterChoice | None, parse_adapter: Callable[[str], AdapterChoice]) -> Axis:
    if not (words := list(filter(None, map(str.strip, text.split(","))))):
        raise InputError(f"--vary {name} has no values; write {name}=A,B,C")
    if name == "checkpoint":
        run = adapter and _run_of(adapter)
        assert adapter and run
        files = [
            adapter_at(run, step)
            for word in words
            for step in (map(str, saved_adapters(run) or [0]) if word == "all" else [word])
        ]
        files = list(dict.fromkeys(files))
        steps, best = {path: step for step, path in saved_adapters(run).items()}, best_step(run)
        labels = (f"step {steps[file]}" + ", best" * (steps[file] == best) for file in files)
        return Axis(name, tuple(replace(adapter, path=str(file)) for file in files), tuple(labels))
    if name == "lora":
        choices = [None if word == "none" else parse_adapter(word) for word in words]
        labels = (
            adapter_name(each.path) + f":{each.scale:g}" * (each.scale != 1) if each else "no adapter"
            for each in choices
        )
        return Axis(name, tuple(choices), tuple(labels))
    try:
        values = tuple(map(_FIELDS.get(name, float), words))
    except ValueError:
        raise InputError(f"--vary {name} takes {'whole ' * (_FIELDS.get(name) is int)}numbers, not {text!r}") from None
    if name == "lora-scale" and not all(map(math.isfinite, values)):
        raise InputError(f"--vary lora-scale takes finite numbers, not {text!r}")
    return Axis(name, values, tuple(f"{name} {word}" for word in words))
