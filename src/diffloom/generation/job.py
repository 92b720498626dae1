"""The `generate` job as each rank runs it: load the model, generate batch by batch, and write the files."""

import functools
import itertools
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from diffloom.assembly.model import Model
from diffloom.assembly.pipeline import Assembly
from diffloom.assembly.switching import load_by_prompt
from diffloom.device.capabilities import dtype_name
from diffloom.generation.encoding import EncodedAhead
from diffloom.generation.grid import Grid
from diffloom.generation.inputs import InputImages, cropped
from diffloom.generation.loading import assemble
from diffloom.generation.metadata import ImageMetadata
from diffloom.generation.output import Content, Output
from diffloom.generation.pipeline_call import generate_images
from diffloom.generation.prompts import settle_adapters
from diffloom.generation.records import Identities, record_of, settings_of
from diffloom.generation.request import GenerationRequest
from diffloom.generation.sampling import BatchKey
from diffloom.io.logs import log, progress_bar, quiet_libraries
from diffloom.io.storage import require_writable_folder
from diffloom.media.records import without_folders
from diffloom.options import InputFiles, LoadOptions, ModelChoice, Prompt
from diffloom.runtime.stock import Pipeline
from diffloom.spec import Sampling
from diffloom.split.world import join

AroundBatch = Callable[[], AbstractContextManager[object]]
"""Makes a context, such as a stopwatch, around the generation of each batch. Writing the files is outside it."""


def generate(
    choice: ModelChoice,
    options: LoadOptions,
    request: GenerationRequest,
    output: str,
    grid: Grid | None = None,
    like: ImageMetadata | None = None,
    around_batch: AroundBatch = nullcontext,
) -> dict[str, Any]:
    """Generate a request's images into the folder `output`, and return their records and the job's settings."""
    quiet_libraries()
    started = time.perf_counter()
    world = join(options.torch_device, options.timeout)
    seed = world.ranks.broadcast_object(secrets.randbelow(2**32) if request.seed is None else request.seed)
    options, request = settle_adapters(options, grid.expand(request, seed) if grid else request)
    with world.ranks.sync_input_errors():
        if world.is_main:
            require_writable_folder(Path(output))
    if like and like.given.keys() & {"model", "lora"}:
        with world.ranks.sync_input_errors():
            model = Model.open(
                choice, weights=False, adapters=options.adapters, preset=options.preset, raw_prompts=True
            )
            options, request = like.under_preset(model.preset_with(request.prompts[0].adapters).given, options, request)

    assembly, samplings, plans = assemble(choice, options, world, {}, request)
    assembly.is_single_job = True
    request = plans.request
    images = request.images(seed)
    with world.ranks.sync_input_errors():
        generator = _BatchGenerator(assembly, request, samplings, output, around_batch)
        if like and world.is_main:
            like.require_same_files(generator.identities.with_names(images[0]))
        generator.check_files()
    ranks = "not split" if assembly.split.ranks == 1 else f"split {assembly.split}"
    log.info(
        "loading %s in %s on %s, %s", assembly.model.family.title, dtype_name(assembly.dtype), world.device.type, ranks
    )
    with plans.advising_on_memory(assembly):
        result = generator.run(images)
    world.ranks.all_gather_object(None)
    return result | {"seconds": round(time.perf_counter() - started, 2)}


class _Finished(NamedTuple):
    """A generated image or video, encoded and ready to be written."""

    record: dict[str, Any]
    content: Content
    prompt: Prompt


class _BatchGenerator:
    """Generates a job's images in batches. Data-parallel replicas take turns, and one rank writes files in order."""

    def __init__(
        self,
        assembly: Assembly,
        request: GenerationRequest,
        samplings: dict[BatchKey, Sampling],
        folder: str,
        around_batch: AroundBatch,
    ) -> None:
        self._assembly = assembly
        self._model = assembly.model
        self._request = request
        self._samplings = samplings
        self._around_batch = around_batch
        self._output = Output(folder, request, is_video=assembly.model.latent_space.is_video)
        self._read_inputs = functools.lru_cache(1)(InputImages.read)
        self._settings: dict[str, Any] = {}
        self.identities = Identities(assembly)

    def check_files(self) -> None:
        """Refuse, before anything is generated, the images that their file format could not hold."""
        if not self._output.is_limited:
            return
        for prompt in map(self._request.complete, self._request.prompts):
            last = self._samplings[BatchKey.of(self._model, prompt)].passes[-1]
            inputs = self._read_inputs(InputFiles(prompt.inputs.image))
            keeps_size = prompt.inputs.mask and (prompt.size is None or self._request.only_masked)
            size = inputs.image.size if inputs.image and keeps_size else (last.width, last.height)
            self._output.check(prompt, size, is_transparent=inputs.cutout is not None and not self._request.opaque)

    def _batches(self, images: list[Prompt]) -> list[list[Prompt]]:
        """Divide the images into batches of consecutive ones that share their settings, such as size and steps."""
        asked = self._request.batch_size
        usual = self._assembly.split.batch_size(len(images), asked)
        batches: list[list[Prompt]] = []
        for key, group in itertools.groupby(images, functools.partial(BatchKey.of, self._model)):
            alike = list(group)
            is_unbatched = self._model.task_for(key.inputs.task) in self._model.family.pipelines.unbatched_tasks
            size = 1 if is_unbatched else usual
            if size < min(asked or 1, len(alike)) and not batches:
                log.info("this model's stock pipeline is called for one image at a time")
            batches += [alike[start : start + size] for start in range(0, len(alike), size)]
        return batches

    def run(self, images: list[Prompt]) -> dict[str, Any]:
        """Load the weights, and then generate and write one image for each prompt in `images`."""
        assembly = self._assembly
        batches = self._batches(images)
        tasks = dict.fromkeys(call.task for sampling in self._samplings.values() for call in sampling.passes)
        pipelines = {task: assembly.build(task) for task in tasks}
        replicas = assembly.mesh.replicas
        own = batches[replicas.index :: replicas.size]
        ahead = EncodedAhead(assembly, self._samplings, own)

        @contextmanager
        def prepared(index: int, sampling: Sampling) -> Iterator[Pipeline]:
            pipeline = pipelines[sampling.task]
            first = own[index][0]
            pipeline.scheduler = assembly.scheduler(first.scheduler, first.shift, sampling.preset)
            with ahead.reused(pipeline, index) if sampling.task == first.inputs.task else nullcontext():
                yield pipeline

        title = f"{len(images)} {'video' if self._model.latent_space.is_video else 'image'}(s)"
        total = sum(map(len, own))
        layout = "{l_bar}{bar}| [{elapsed}<{remaining}]"
        written = []
        with progress_bar(title, total, shown=assembly.world.is_main, bar_format=layout) as bar:

            def advance(images_done: float) -> None:
                bar.update(min(images_done, total - bar.n))

            # A replica that has no batch in the last round still takes part in the gathering.
            for index, _ in enumerate(batches[:: replicas.size]):
                finished = []
                if index < len(own):
                    finished = self._generate(own[index], pipelines, functools.partial(prepared, index), advance)
                gathered = replicas.all_gather_object(finished) if assembly.mesh.leads else []
                if assembly.world.is_main:
                    for file in itertools.chain.from_iterable(gathered):
                        written.append({"path": str(self._output.write(file.content, file.prompt)), **file.record})
        return {"images": written, "settings": self._settings}

    def _generate(
        self,
        batch: list[Prompt],
        pipelines: dict[str, Pipeline],
        pipeline_for: Callable[[Sampling], AbstractContextManager[Pipeline]],
        advance: Callable[[float], None],
    ) -> list[_Finished]:
        """Generate one batch, and encode its files. `advance` gets each step's progress, as a fraction of images."""
        assembly = self._assembly
        sampling = self._samplings[BatchKey.of(self._model, batch[0])]
        compiled_runs = assembly.compiled_runs
        inputs = self._read_inputs(batch[0].inputs)
        scales = _switch_loras(pipelines[sampling.task], batch)
        pipeline_inputs = inputs.for_pipeline(sampling)
        with self._around_batch():
            images = generate_images(
                pipeline_for,
                self._model,
                sampling,
                seeds=[prompt.seed or 0 for prompt in batch],
                prompts=[prompt.text for prompt in batch],
                on_step=lambda share: advance(share * len(batch)),
                adapters=scales,
                inputs=pipeline_inputs,
            )
        was_compiled = any(assembly.mesh.replica.all_gather_object(assembly.compiled_runs != compiled_runs))
        self._settings = settings_of(assembly, sampling, was_compiled=was_compiled)
        return [self._finish(prompt, sampling, inputs, image) for prompt, image in zip(batch, images, strict=True)]

    def _finish(self, prompt: Prompt, sampling: Sampling, inputs: InputImages, image: Any) -> _Finished:
        """Restore what inpainting must keep, crop the image, and encode it with its record."""
        request = self._request
        image = inputs.restore(
            image, at_own_size=prompt.size is None, padding=sampling.padding, is_opaque=request.opaque
        )
        image = cropped(image, request.crop) if request.crop else image
        record = record_of(self._assembly, prompt, sampling, inputs.records, image.size)
        if request.crop:
            record["hires"]["cropped"] = True
        if request.opaque:
            record["opaque"] = True
        stored = without_folders(self._settings | record | {"identities": self.identities.of(prompt)})
        return _Finished(record, self._output.encode(image, stored, prompt), prompt)


def _switch_loras(pipeline: Pipeline, batch: list[Prompt]) -> dict[str, list[float]]:
    """Load the LoRAs that a batch's prompts name, and return each LoRA's scale for each prompt.

    All other LoRAs are unloaded to save memory.
    """
    scales = load_by_prompt(pipeline, [prompt.adapters for prompt in batch])
    if unused := {name for names in pipeline.get_list_adapters().values() for name in names} - scales.keys():
        pipeline.delete_adapters(sorted(unused))
    return scales
