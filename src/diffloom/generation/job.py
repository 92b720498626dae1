"""The `generate` job, as each rank runs it."""

import itertools
import secrets
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from diffloom.assembly.model import Model
from diffloom.assembly.pipeline import Assembly
from diffloom.assembly.savings import resolve_fast
from diffloom.assembly.schedulers import check_steps
from diffloom.assembly.validation import check_call
from diffloom.core.device import dtype_name
from diffloom.core.logs import log, progress_bar, quiet_libraries
from diffloom.core.options import LoadOptions, ModelChoice, Prompt, Split
from diffloom.core.pictures import PictureFolder, encode_png
from diffloom.core.storage import require_writable_folder
from diffloom.generation.drawing import Drawer, resolve_arguments
from diffloom.generation.plans import advising_on_memory, follow_plan
from diffloom.generation.request import Request
from diffloom.split.mesh import Mesh
from diffloom.split.world import join
from diffloom.weights.shards import chosen_split

_RECORDED_OPTIONS = "attention_slice", "vae_tiling", "engine", "offload", "quantize", "step_cache"

Kind = tuple[str | None, str | None]
"""The size and negative prompt, which the pictures of one batch share."""


def generate(model: dict[str, Any], options: dict[str, Any], request: dict[str, Any], output: str) -> dict[str, Any]:
    """The arguments are plain data, because they travel to the ranks as JSON."""
    quiet_libraries()
    started, wanted, loading = time.perf_counter(), Request.from_dict(request), LoadOptions.parse(**options)
    world = join(loading.torch_device, loading.timeout)
    loading = resolve_fast(loading, world.device)
    pictures = wanted.pictures(world.ranks.from_first(secrets.randbelow(2**32) if wanted.seed is None else wanted.seed))
    with world.ranks.refusing_together():
        if world.is_main:
            require_writable_folder(Path(output))
        opened = Model.open(ModelChoice(**model))
        opened.require_complete()
        arguments = {kind: resolve_arguments(opened, wanted, *kind) for kind in set(map(_kind, pictures))}
    calls = list(arguments.values())
    if loading.max_memory or (world.ranks.size > 1 and loading.split is None):
        loading = follow_plan(opened, loading, world, wanted, calls)
    with world.ranks.refusing_together():
        split = chosen_split(opened.source.shards, loading)
        for call in calls:
            check_call(opened, split, call)
    mesh = Mesh.of(world, loading.ranks_of(split, world.ranks.size), separate_replicas=True)
    assembly = Assembly(opened, loading, world, mesh)
    for call in calls:
        assembly.check_size(call["width"], call["height"])
    check_steps(opened, assembly.scheduler, call["num_inference_steps"])
    ranks = "one rank" if split.ranks == 1 else f"split {split}"
    log.info("loading %s in %s on %s, %s", opened.family.title, dtype_name(assembly.dtype), world.device.type, ranks)
    with advising_on_memory(assembly, wanted, calls):
        pipeline = assembly.build()
        settings, batches = _shared_settings(assembly, pipeline, call), _batches(pictures, wanted.batch_size, split)
        images = _draw_all(assembly, pipeline, batches, arguments, settings, Path(output))
    world.ranks.from_all(None)
    return {"images": images, "settings": settings, "seconds": round(time.perf_counter() - started, 2)}


def _kind(picture: Prompt) -> Kind:
    return picture.size, picture.negative


def _batches(pictures: list[Prompt], batch_size: int | None, split: Split) -> list[list[Prompt]]:
    size = split.batch_size(len(pictures), batch_size)
    runs = [list(run) for _, run in itertools.groupby(pictures, _kind)]
    return [run[start : start + size] for run in runs for start in range(0, len(run), size)]


def _draw_all(
    assembly: Assembly,
    pipeline: Any,
    batches: list[list[Prompt]],
    arguments: dict[Kind, dict[str, Any]],
    settings: dict[str, Any],
    output: Path,
) -> list[dict[str, Any]]:
    """Replicas take the batches in turn. One rank writes, so the files are in order and on one machine."""
    replicas, is_main = assembly.mesh.replicas, assembly.world.is_main
    own, folder, written = batches[replicas.index :: replicas.size], PictureFolder(output), []
    own += [[]] * (-(-len(batches) // replicas.size) - len(own))
    title, total = f"{sum(map(len, batches))} picture(s)", sum(map(len, own))
    with progress_bar(title, total, shown=is_main, bar_format="{l_bar}{bar}| [{elapsed}<{remaining}]") as bar:
        drawer = Drawer(pipeline, lambda pictures: bar.update(min(pictures, total - bar.n)))
        for batch in own:
            pngs = []
            if batch:
                call = arguments[_kind(batch[0])]
                images = drawer.draw([each.text for each in batch], [each.seed or 0 for each in batch], call)
                shared = {"negative": call["negative_prompt"], "width": call["width"], "height": call["height"]}
                records = [{"prompt": each.text, "seed": each.seed, **shared} for each in batch]
                pngs = [
                    (record, encode_png(image, record | settings))
                    for record, image in zip(records, images, strict=True)
                ]
            if assembly.mesh.leads:
                for record, png in itertools.chain.from_iterable(replicas.from_all(pngs)):
                    if is_main:
                        written.append({"path": str(folder.add(png)), **record})
    return written


def _shared_settings(assembly: Assembly, pipeline: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    choice = asdict(assembly.model.source.choice)
    return {
        "model": choice.pop("name"),
        **choice,
        "adapters": [asdict(adapter) for adapter in assembly.options.adapters],
        "steps": arguments["num_inference_steps"],
        "guidance": arguments["guidance_scale"],
        "true_cfg": arguments.get("true_cfg_scale"),
        "scheduler": assembly.options.scheduler or type(pipeline.scheduler).__name__,
        "dtype": dtype_name(assembly.dtype),
        "device": assembly.world.device.type,
        "split": str(assembly.split),
        **{name: getattr(assembly.options, name) for name in _RECORDED_OPTIONS},
    }
