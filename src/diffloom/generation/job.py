"""The `generate` job, as each rank runs it."""

import functools
import itertools
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from diffloom.assembly.model import Model
from diffloom.assembly.pipeline import Assembly
from diffloom.assembly.switching import load_by_prompt
from diffloom.device.capabilities import dtype_name
from diffloom.generation.encoding import EncodedAhead
from diffloom.generation.grid import Grid
from diffloom.generation.inputs import InputImages, cropped
from diffloom.generation.loading import assemble
from diffloom.generation.metadata import ImageMetadata
from diffloom.generation.output import Output
from diffloom.generation.pipeline_call import draw_passes
from diffloom.generation.prompts import settle_adapters
from diffloom.generation.records import Identities, record_of, settings_of
from diffloom.generation.request import Request
from diffloom.generation.sampling import Kind, kind_of
from diffloom.io.logs import log, progress_bar, quiet_libraries
from diffloom.io.storage import require_writable_folder
from diffloom.media.records import without_folders
from diffloom.options import InputFiles, LoadOptions, ModelChoice, Prompt
from diffloom.runtime.stock import Pipeline
from diffloom.spec import Sampling
from diffloom.split.world import join

AroundBatch = Callable[[], AbstractContextManager[object]]
"""Makes the context in which a batch goes from its prompts to its pixels. Writing the files is outside it."""


def generate(
    choice: ModelChoice,
    options: LoadOptions,
    request: Request,
    output: str,
    grid: Grid | None = None,
    like: ImageMetadata | None = None,
    around_batch: AroundBatch = nullcontext,
) -> dict[str, Any]:
    quiet_libraries()
    started, world = time.perf_counter(), join(options.torch_device, options.timeout)
    seed = world.ranks.broadcast_object(secrets.randbelow(2**32) if request.seed is None else request.seed)
    options, request = settle_adapters(options, grid.expand(request, seed) if grid else request)
    with world.ranks.sync_input_errors():
        if world.is_main:
            require_writable_folder(Path(output))
    if like and like.given.keys() & {"model", "lora"}:
        with world.ranks.sync_input_errors():
            model = Model.open(choice, weights=False, adapters=options.adapters, preset=options.preset)
            options, request = like.under_preset(model.preset_with(request.prompts[0].adapters).given, options, request)
    assembly, samplings, plans = assemble(choice, options, world, {}, request)
    assembly.is_single_job, identities, images = True, Identities(assembly), plans.request.images(seed)
    with world.ranks.sync_input_errors():
        if like and world.is_main:
            like.require_same_files(identities.with_names(images[0]))
        files = Output(output, plans.request, is_video=assembly.model.latent_space.is_video)
        if files.is_limited:
            _check_files(files, assembly, plans.request, samplings)
    ranks = "not split" if assembly.split.ranks == 1 else f"split {assembly.split}"
    log.info(
        "loading %s in %s on %s, %s", assembly.model.family.title, dtype_name(assembly.dtype), world.device.type, ranks
    )
    with plans.advising_on_memory(assembly):
        batches = _batches(images, request.batch_size, assembly)
        tasks = dict.fromkeys(each.task for sampling in samplings.values() for each in sampling.passes)
        pipelines = {task: assembly.build(task) for task in tasks}
        result = _draw_all(assembly, pipelines, batches, samplings, identities, files, around_batch, request)
    world.ranks.all_gather_object(None)
    return result | {"seconds": round(time.perf_counter() - started, 2)}


def _check_files(output: Output, assembly: Assembly, request: Request, samplings: dict[Kind, Sampling]) -> None:
    """Refuse the images that their format could not hold."""
    read = functools.lru_cache(1)(InputImages.read)
    for prompt in map(request.complete, request.prompts):
        last = samplings[kind_of(assembly.model, prompt)].passes[-1]
        inputs = read(InputFiles(prompt.inputs.image))
        keeps_size = prompt.inputs.mask and (prompt.size is None or request.only_masked)
        size = inputs.image.size if inputs.image and keeps_size else (last.width, last.height)
        output.check(prompt, size, is_transparent=inputs.cutout is not None and not request.opaque)


def _batches(images: list[Prompt], batch_size: int | None, assembly: Assembly) -> list[list[Prompt]]:
    model, usual = assembly.model, assembly.split.batch_size(len(images), batch_size)
    batches: list[list[Prompt]] = []
    for run in (list(run) for _, run in itertools.groupby(images, functools.partial(kind_of, model))):
        size = 1 if model.task_for(run[0].inputs.task) in model.family.pipelines.unbatched_tasks else usual
        if size < min(batch_size or 1, len(run)) and not batches:
            log.info("this model's stock pipeline takes one input image at a time")
        batches += [run[start : start + size] for start in range(0, len(run), size)]
    return batches


def _draw_all(
    assembly: Assembly,
    pipelines: dict[str, Any],
    batches: list[list[Prompt]],
    samplings: dict[Kind, Sampling],
    identities: Identities,
    output: Output,
    around_batch: AroundBatch,
    request: Request,
) -> dict[str, Any]:
    """Replicas take the batches in turn. One rank writes, so the files are in order and on one machine."""
    replicas, is_main = assembly.mesh.replicas, assembly.world.is_main
    own = batches[replicas.index :: replicas.size]
    written: list[dict[str, Any]] = []
    settings: dict[str, Any] = {}
    own += [[]] * (-(-len(batches) // replicas.size) - len(own))
    title, total = (
        f"{sum(map(len, batches))} {'clip' if assembly.model.latent_space.is_video else 'picture'}(s)",
        sum(map(len, own)),
    )
    model, read = assembly.model, functools.lru_cache(1)(InputImages.read)
    with progress_bar(title, total, shown=is_main, bar_format="{l_bar}{bar}| [{elapsed}<{remaining}]") as bar:

        def advance(share: float) -> None:
            bar.update(min(share * len(batch), total - bar.n))

        ahead = EncodedAhead(assembly, samplings)

        @contextmanager
        def prepared(index: int, sampling: Sampling) -> Iterator[Pipeline]:
            pipeline, first = pipelines[sampling.task], own[index][0]
            pipeline.scheduler = assembly.scheduler(first.scheduler, first.shift, sampling.preset)
            with ahead.texts_of(pipeline, own, index) if sampling.task == first.inputs.task else nullcontext():
                yield pipeline

        for index, batch in enumerate(own):
            finished = []
            if batch:
                sampling, runs, inputs = (
                    samplings[kind_of(model, batch[0])],
                    assembly.compiled_runs,
                    read(batch[0].inputs),
                )
                seeds, prompts = [each.seed or 0 for each in batch], [each.text for each in batch]
                adapters = _switch_to(pipelines[sampling.task], batch)
                pipeline_for, shown = functools.partial(prepared, index), inputs.to_draw(sampling)
                with around_batch():
                    images = draw_passes(pipeline_for, model, sampling, seeds, prompts, advance, adapters, shown)
                was_compiled = any(assembly.mesh.replica.all_gather_object(assembly.compiled_runs != runs))
                settings = settings_of(assembly, sampling, was_compiled=was_compiled)
                for prompt, drawn in zip(batch, images, strict=True):
                    image, record = _finish(assembly, request, prompt, sampling, inputs, drawn)
                    stored = without_folders(settings | record | {"identities": identities.of(prompt)})
                    finished.append((record, output.encode(image, stored, prompt), prompt))
            if assembly.mesh.leads:
                for record, content, prompt in itertools.chain.from_iterable(replicas.all_gather_object(finished)):
                    if is_main:
                        written.append({"path": str(output.write(content, prompt)), **record})
    return {"images": written, "settings": settings}


def _finish(
    assembly: Assembly, request: Request, prompt: Prompt, sampling: Sampling, inputs: InputImages, drawn: Any
) -> tuple[Any, dict[str, Any]]:
    """Return the image as it is saved, and what its record says of it alone."""
    image = inputs.restore(drawn, at_own_size=prompt.size is None, padding=sampling.padding, is_opaque=request.opaque)
    image = cropped(image, request.crop) if request.crop else image
    record = record_of(assembly, prompt, sampling, inputs.records, image.size)
    if request.crop:
        record["hires"]["cropped"] = True
    if request.opaque:
        record["opaque"] = True
    return image, record


def _switch_to(pipeline: Pipeline, batch: list[Prompt]) -> dict[str, list[float]]:
    """Only a batch's own adapters stay in memory, however many a table names."""
    scales = load_by_prompt(pipeline, [each.adapters for each in batch])
    if unused := {name for names in pipeline.get_list_adapters().values() for name in names} - scales.keys():
        pipeline.delete_adapters(sorted(unused))
    return scales
