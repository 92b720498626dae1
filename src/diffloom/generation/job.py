"""The `generate` job, as each rank runs it."""

import itertools
import secrets
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from diffloom.assembly.pipeline import Assembly
from diffloom.assembly.switching import load_by_prompt
from diffloom.core.device import dtype_name
from diffloom.core.logs import log, progress_bar, quiet_libraries
from diffloom.core.options import LoadOptions, ModelChoice, Prompt, Split
from diffloom.core.pictures import PictureFolder, encode_png
from diffloom.core.storage import require_writable_folder
from diffloom.families.base import Sampling
from diffloom.generation.drawing import Kind, draw, kind_of
from diffloom.generation.encoding import EncodedAhead
from diffloom.generation.loading import assemble
from diffloom.generation.prompts import settle_adapters
from diffloom.generation.request import Request
from diffloom.split.world import join

_RECORDED_OPTIONS = (
    "attention_slice",
    "vae_tiling",
    "offload",
    "quantize",
    "quantize_text",
    "attention_backend",
    "step_cache",
    "spacing",
    "clip_skip",
    "prompt_syntax",
    "embeddings",
)


def generate(choice: ModelChoice, options: LoadOptions, request: Request, output: str) -> dict[str, Any]:
    quiet_libraries()
    started, world = time.perf_counter(), join(options.torch_device, options.timeout)
    options, request = settle_adapters(options, request)
    pictures = request.pictures(
        world.ranks.from_first(secrets.randbelow(2**32) if request.seed is None else request.seed)
    )
    with world.ranks.refusing_together():
        if world.is_main:
            require_writable_folder(Path(output))
    assembly, samplings, plans = assemble(choice, options, world, {}, request)
    ranks = "one rank" if assembly.split.ranks == 1 else f"split {assembly.split}"
    log.info(
        "loading %s in %s on %s, %s", assembly.model.family.title, dtype_name(assembly.dtype), world.device.type, ranks
    )
    with plans.advising_on_memory(assembly):
        batches = _batches(pictures, request.batch_size, assembly.split)
        result = _draw_all(assembly, assembly.build(), batches, samplings, Path(output))
    world.ranks.from_all(None)
    return result | {"seconds": round(time.perf_counter() - started, 2)}


def _batches(pictures: list[Prompt], batch_size: int | None, split: Split) -> list[list[Prompt]]:
    size = split.batch_size(len(pictures), batch_size)
    runs = [list(run) for _, run in itertools.groupby(pictures, kind_of)]
    return [run[start : start + size] for run in runs for start in range(0, len(run), size)]


def _draw_all(
    assembly: Assembly, pipeline: Any, batches: list[list[Prompt]], samplings: dict[Kind, Sampling], output: Path
) -> dict[str, Any]:
    """Replicas take the batches in turn. One rank writes, so the files are in order and on one machine."""
    replicas, is_main, compiled = assembly.mesh.replicas, assembly.world.is_main, assembly.compiled
    own, folder, written, settings = batches[replicas.index :: replicas.size], PictureFolder(output), [], {}
    own += [[]] * (-(-len(batches) // replicas.size) - len(own))
    title, total = f"{sum(map(len, batches))} picture(s)", sum(map(len, own))
    with progress_bar(title, total, shown=is_main, bar_format="{l_bar}{bar}| [{elapsed}<{remaining}]") as bar:

        def advance(share: float) -> None:
            bar.update(min(share * len(batch), total - bar.n))

        ahead = EncodedAhead(pipeline, assembly, samplings)
        for index, batch in enumerate(own):
            pngs = []
            if batch:
                sampling, runs = samplings[kind_of(batch[0])], compiled and compiled.runs
                seeds, prompts = [each.seed or 0 for each in batch], [each.text for each in batch]
                adapters = _switch_to(pipeline, batch)
                with ahead.texts_of(own, index):
                    images = draw(pipeline, assembly.model.family, sampling, seeds, advance, adapters, prompt=prompts)
                was_compiled = any(assembly.mesh.replica.from_all(compiled and compiled.runs != runs))
                settings = _settings(
                    assembly, sampling, "onnx" if assembly.graphs else "compile" if was_compiled else "eager"
                )
                shared = {"negative": sampling.negative, "width": sampling.width, "height": sampling.height}
                shared |= {"steps": sampling.steps, "guidance": sampling.guidance}
                records = [
                    {
                        "prompt": each.text,
                        "seed": each.seed,
                        **shared,
                        "adapters": [*settings["adapters"], *map(asdict, each.adapters)],
                    }
                    for each in batch
                ]
                pngs = [
                    (record, encode_png(image, settings | record))
                    for record, image in zip(records, images, strict=True)
                ]
            if assembly.mesh.leads:
                for record, png in itertools.chain.from_iterable(replicas.from_all(pngs)):
                    if is_main:
                        written.append({"path": str(folder.add(png)), **record})
    return {"images": written, "settings": settings}


def _switch_to(pipeline: Any, batch: list[Prompt]) -> dict[str, list[float]]:
    """Only a batch's own adapters stay in memory, however many a table names."""
    scales = load_by_prompt(pipeline, [each.adapters for each in batch])
    if unused := {name for names in pipeline.get_list_adapters().values() for name in names} - scales.keys():
        pipeline.delete_adapters(sorted(unused))
    return scales


def _settings(assembly: Assembly, sampling: Sampling, engine: str) -> dict[str, Any]:
    choice = asdict(assembly.model.source.choice)
    return {
        "model": choice.pop("name"),
        **choice | {"parts": dict(choice["parts"])},
        "adapters": [asdict(adapter) for adapter in assembly.options.adapters],
        **{name: getattr(sampling, name) for name in ("steps", "guidance", "true_cfg", "guidance_rescale")},
        "scheduler": assembly.options.scheduler or type(assembly.ready["scheduler"]).__name__,
        "dtype": dtype_name(assembly.dtype),
        "device": assembly.world.device.type,
        "split": str(assembly.split),
        "engine": engine,
        **{name: getattr(assembly.options, name) for name in _RECORDED_OPTIONS},
    }
