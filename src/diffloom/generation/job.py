"""The `generate` job, as each rank runs it."""

import functools
import itertools
import secrets
import time
from pathlib import Path
from typing import Any

from diffloom.assembly.pipeline import Assembly
from diffloom.assembly.switching import load_by_prompt
from diffloom.device.capabilities import dtype_name
from diffloom.families.base import Sampling
from diffloom.generation.drawing import draw
from diffloom.generation.encoding import EncodedAhead
from diffloom.generation.grid import Grid
from diffloom.generation.inputs import InputPictures
from diffloom.generation.likeness import Likeness
from diffloom.generation.loading import assemble
from diffloom.generation.prompts import settle_adapters
from diffloom.generation.records import Identities, record_of, settings_of
from diffloom.generation.request import Request
from diffloom.generation.sampling import Kind, kind_of
from diffloom.io.logs import log, progress_bar, quiet_libraries
from diffloom.io.pictures import PictureFolder, encode_png
from diffloom.io.storage import require_writable_folder
from diffloom.options import LoadOptions, ModelChoice, Prompt
from diffloom.split.world import join


def generate(
    choice: ModelChoice,
    options: LoadOptions,
    request: Request,
    output: str,
    grid: Grid | None = None,
    like: Likeness | None = None,
) -> dict[str, Any]:
    quiet_libraries()
    started, world = time.perf_counter(), join(options.torch_device, options.timeout)
    seed = world.ranks.broadcast_object(secrets.randbelow(2**32) if request.seed is None else request.seed)
    options, request = settle_adapters(options, grid.expand(request, seed) if grid else request)
    with world.ranks.sync_input_errors():
        if world.is_main:
            require_writable_folder(Path(output))
    assembly, samplings, plans = assemble(choice, options, world, {}, request)
    assembly.is_single_job, identities, pictures = True, Identities(assembly), plans.request.pictures(seed)
    if like and world.is_main:
        like.warn_of_changes(identities.with_names(pictures[0]))
    ranks = "not split" if assembly.split.ranks == 1 else f"split {assembly.split}"
    log.info(
        "loading %s in %s on %s, %s", assembly.model.family.title, dtype_name(assembly.dtype), world.device.type, ranks
    )
    with plans.advising_on_memory(assembly):
        batches = _batches(pictures, request.batch_size, assembly)
        pipelines = {task: assembly.build(task) for task in dict.fromkeys(each.task for each in samplings.values())}
        result = _draw_all(assembly, pipelines, batches, samplings, identities, Path(output))
    world.ranks.all_gather_object(None)
    return result | {"seconds": round(time.perf_counter() - started, 2)}


def _batches(pictures: list[Prompt], batch_size: int | None, assembly: Assembly) -> list[list[Prompt]]:
    model, usual = assembly.model, assembly.split.batch_size(len(pictures), batch_size)
    batches: list[list[Prompt]] = []
    for run in (list(run) for _, run in itertools.groupby(pictures, kind_of)):
        size = usual if model.family.takes_batches(run[0].inputs.task) else 1
        if size < min(batch_size or 1, len(run)) and not batches:
            log.info("this model's stock pipeline edits one picture at a time")
        batches += [run[start : start + size] for start in range(0, len(run), size)]
    return batches


def _draw_all(
    assembly: Assembly,
    pipelines: dict[str, Any],
    batches: list[list[Prompt]],
    samplings: dict[Kind, Sampling],
    identities: Identities,
    output: Path,
) -> dict[str, Any]:
    """Replicas take the batches in turn. One rank writes, so the files are in order and on one machine."""
    replicas, is_main, compiled = assembly.mesh.replicas, assembly.world.is_main, assembly.compiled
    own, folder, written, settings = batches[replicas.index :: replicas.size], PictureFolder(output), [], {}
    own += [[]] * (-(-len(batches) // replicas.size) - len(own))
    title, total = f"{sum(map(len, batches))} picture(s)", sum(map(len, own))
    family, read = assembly.model.family, functools.lru_cache(1)(InputPictures.read)
    with progress_bar(title, total, shown=is_main, bar_format="{l_bar}{bar}| [{elapsed}<{remaining}]") as bar:

        def advance(share: float) -> None:
            bar.update(min(share * len(batch), total - bar.n))

        ahead = EncodedAhead(assembly, samplings)
        for index, batch in enumerate(own):
            pngs = []
            if batch:
                sampling, runs, inputs = samplings[kind_of(batch[0])], compiled and compiled.runs, read(batch[0].inputs)
                seeds, prompts = [each.seed or 0 for each in batch], [each.text for each in batch]
                adapters = _switch_to(pipeline := pipelines[sampling.task], batch)
                pipeline.scheduler = assembly.scheduler(batch[0].scheduler, batch[0].shift)
                with ahead.texts_of(pipeline, own, index):
                    images = draw(pipeline, family, sampling, seeds, advance, adapters, inputs, prompt=prompts)
                was_compiled = any(assembly.mesh.replica.all_gather_object(compiled and compiled.runs != runs))
                settings = settings_of(assembly, sampling, was_compiled=was_compiled)
                for prompt, drawn in zip(batch, images, strict=True):
                    image = inputs.restore(drawn, at_own_size=prompt.size is None)
                    record = record_of(assembly, prompt, sampling, inputs.records, image.size)
                    pngs.append((record, encode_png(image, settings | record | {"identities": identities.of(prompt)})))
            if assembly.mesh.leads:
                for record, png in itertools.chain.from_iterable(replicas.all_gather_object(pngs)):
                    if is_main:
                        written.append({"path": str(folder.add(png)), **record})
    return {"images": written, "settings": settings}


def _switch_to(pipeline: Any, batch: list[Prompt]) -> dict[str, list[float]]:
    """Only a batch's own adapters stay in memory, however many a table names."""
    scales = load_by_prompt(pipeline, [each.adapters for each in batch])
    if unused := {name for names in pipeline.get_list_adapters().values() for name in names} - scales.keys():
        pipeline.delete_adapters(sorted(unused))
    return scales
