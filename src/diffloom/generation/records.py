"""Building the record of how an image was made, for its file's metadata and for a job's result."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from diffloom.assembly.arguments import a1111_guidance
from diffloom.assembly.pipeline import Assembly
from diffloom.assembly.schedulers import scheduler_choice
from diffloom.device.capabilities import dtype_name
from diffloom.generation.inputs import InputImages
from diffloom.generation.request import PIPELINE_OPTIONS
from diffloom.generation.sampling import pipeline_settings_of
from diffloom.io.hub import local_model
from diffloom.io.storage import key_of, remembered_sha256, sampled_sha256
from diffloom.kernels.choices import in_use
from diffloom.loras.choice import AdapterChoice
from diffloom.options import LoadOptions, ModelChoice, Prompt, recorded_fields
from diffloom.spec import Sampling
from diffloom.weights.adapters import adapter_file

_IDENTITY_LENGTH = 16
_RECORDED_OPTIONS = *recorded_fields(LoadOptions), "embeddings", "attention_slice", "attention_backend", "offload"


def record_of(
    assembly: Assembly, prompt: Prompt, sampling: Sampling, inputs: Sequence[dict[str, str]], size: tuple[int, int]
) -> dict[str, Any]:
    """Return the metadata that may differ between the images of a job, such as the prompt, seed, size and LoRAs."""
    record: dict[str, Any] = {
        "prompt": prompt.text,
        "seed": prompt.seed,
        "negative": sampling.negative,
        "width": size[0],
        "height": size[1],
        "steps": sampling.steps,
        "guidance": sampling.guidance,
        "adapters": [lora.recorded for lora in _loras_of(assembly, prompt)],
    }
    if prompt.adapters:
        record["switched_adapters"] = len(prompt.adapters)
    if prompt.scheduler or prompt.shift or sampling.preset != assembly.model.preset:
        record |= _scheduler_of(assembly, sampling, prompt.scheduler, prompt.shift)
    if sampling.preset and sampling.preset.given:
        record["preset_settings"] = sampling.preset.given
    if inputs:
        record |= {name: getattr(sampling, name) for name in ("task", "strength", "control_scales", "control_modes")}
        record |= {"inputs": inputs, "asked_size": prompt.size}
    if second := sampling.hires:
        record["hires"] = {"scale": sampling.hires_scale, "strength": second.strength, "steps": second.steps}
        record["hires"] |= {"adapters": [lora.recorded for lora in second.loras]} if second.loras else {}
        record["asked_size"] = f"{sampling.width}x{sampling.height}"
    if sampling.padding is not None:
        record |= {"padding": sampling.padding, "asked_size": f"{sampling.width}x{sampling.height}"}
    if sampling.frames:
        record |= {"frames": sampling.frames, "fps": sampling.fps} | _pipeline_settings(sampling, is_video=True)
    if sampling.variation:
        record["variation"] = {"seed": sampling.variation[0], "strength": sampling.variation[1]}
    return record


def _loras_of(assembly: Assembly, prompt: Prompt) -> list[AdapterChoice]:
    """Return the LoRAs of an image: first those that are merged into the weights, and then the prompt's own."""
    return [*assembly.options.adapters, *prompt.adapters]


def _pipeline_settings(sampling: Sampling, *, is_video: bool) -> dict[str, Any]:
    settings = pipeline_settings_of(sampling)
    return {name: settings[name] for name, option in PIPELINE_OPTIONS.items() if option.is_video == is_video}


def _scheduler_of(assembly: Assembly, sampling: Sampling, name: str | None, shift: float | None) -> dict[str, Any]:
    """Return the scheduler, spacing and shift that were used for an image, which may have its own `name` or `shift`."""
    options = assembly.options
    preset = sampling.preset or assembly.model.preset
    name, spacing, shift = scheduler_choice(preset, name or options.scheduler, options.spacing, shift or options.shift)
    if name is None and not assembly.model.family.is_derived:
        is_usual = preset == assembly.model.preset
        name = type(assembly.ready["scheduler"] if is_usual else assembly.scheduler(None, shift, preset)).__name__
    return {"scheduler": name, "spacing": spacing, "shift": shift}


class Identities:
    """Hashes of the files from which images are generated, so that `like` and `compare` notice a changed file."""

    def __init__(self, assembly: Assembly) -> None:
        self._assembly = assembly
        self._of_model = _model_identities(assembly)
        self._digest = functools.cache(lambda path: remembered_sha256(adapter_file(path)))
        self.of(Prompt(""))  # The merged LoRAs are hashed now, as a server's files may be replaced while it runs.

    def of(self, prompt: Prompt) -> dict[str, Any]:
        """Return the hashes of the model and of a prompt's LoRAs, which an image's metadata stores as `identities`."""
        return self._of_model | {"adapters": [self._digest(lora.path) for lora in _loras_of(self._assembly, prompt)]}

    def with_names(self, prompt: Prompt) -> dict[str, Any]:
        """Return the names and hashes of the files that a prompt's image is made from, before it is generated."""
        return _model_files(self._assembly.model.source.choice) | {
            "inputs": InputImages.read(prompt.inputs).records,
            "embeddings": self._assembly.options.embeddings,
            "adapters": [lora.recorded for lora in _loras_of(self._assembly, prompt)],
            "identities": self.of(prompt),
        }


def _model_files(choice: ModelChoice) -> dict[str, Any]:
    named = {name: getattr(choice, name) for name in recorded_fields(ModelChoice)}
    return {"model": choice.name, **named, "parts": dict(choice.parts), "controlnets": choice.controlnets}


def _model_identities(assembly: Assembly) -> dict[str, Any]:
    """Return a short hash for each network, and the SHA-256 of a single-file checkpoint and of each embedding."""
    model = assembly.model
    source = model.source
    file = local_model(source.choice.name)
    found: dict[str, Any] = {"checkpoint": remembered_sha256(file)} if file and file.is_file() else {}
    replaced = {*source.choice.replaced, *source.controlnets}
    replaced |= {name for name in model.denoisers if model.is_loose(name) and source.parts[name] != file}
    whole = found.get("checkpoint") or (source.shards and source.shards.identity)
    networks = {}
    for name in source.networks:
        if whole and name not in replaced:
            networks[name] = whole[:_IDENTITY_LENGTH]
        elif not (assembly.graphs and name in model.denoisers):
            networks[name] = key_of(list(map(sampled_sha256, model.files_of(name).paths)))[:_IDENTITY_LENGTH]
    if embeddings := assembly.options.embeddings:
        found["embeddings"] = [remembered_sha256(Path(file)) for file, _ in embeddings]
    return found | {"model": networks}


def settings_of(assembly: Assembly, sampling: Sampling, *, was_compiled: bool) -> dict[str, Any]:
    """Return the part of a record that the images of a job share, which is also the `settings` of its result."""
    torch_engine = "compile" if was_compiled else "eager"
    return {
        **_model_files(assembly.model.source.choice),
        "adapters": [lora.recorded for lora in assembly.options.adapters],
        "steps": sampling.steps,
        "guidance": sampling.guidance,
        **_pipeline_settings(sampling, is_video=False),
        "a1111": a1111_guidance(assembly.model, sampling),
        **{name: getattr(assembly.options, name) for name in _RECORDED_OPTIONS},
        # The rest are recorded as they were used, and not as they were given.
        **_scheduler_of(assembly, sampling, None, None),
        "dtype": dtype_name(assembly.dtype),
        "device": assembly.world.device.type,
        "kernels": in_use(assembly.dtype, assembly.world.device),
        "split": str(assembly.split),
        "engine": "onnx" if assembly.graphs else torch_engine,
    }
