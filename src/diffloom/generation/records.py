"""What a PNG and a job's result say of how an image was made."""

import functools
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from diffloom.assembly.arguments import a1111_guidance
from diffloom.assembly.pipeline import Assembly
from diffloom.assembly.schedulers import scheduler_choice
from diffloom.device.capabilities import dtype_name
from diffloom.generation.inputs import InputImages
from diffloom.io.adapter_choice import AdapterChoice
from diffloom.io.hub import local_model
from diffloom.io.storage import key_of, remembered_sha256, sampled_sha256
from diffloom.kernels.choices import in_use
from diffloom.options import Prompt
from diffloom.spec import Sampling
from diffloom.weights.adapters import adapter_file

_IDENTITY_LENGTH = 16
_RECORDED_OPTIONS = (
    "attention_slice",
    "vae_tiling",
    "offload",
    "quantize",
    "quantize_text",
    "attention_backend",
    "step_cache",
    "preset",
    "truncate",
    "clip_skip",
    "prompt_syntax",
    "embeddings",
)


def record_of(
    assembly: Assembly, prompt: Prompt, sampling: Sampling, inputs: Sequence[dict[str, str]], size: tuple[int, int]
) -> dict[str, Any]:
    """Record what may differ between the images of a job."""
    record: dict[str, Any] = {"prompt": prompt.text, "seed": prompt.seed, "negative": sampling.negative}
    record |= {"width": size[0], "height": size[1], "steps": sampling.steps, "guidance": sampling.guidance}
    record["adapters"] = [each.recorded for each in (*assembly.options.adapters, *prompt.adapters)]
    record |= {"switched_adapters": len(prompt.adapters)} if prompt.adapters else {}
    if prompt.scheduler or prompt.shift or sampling.preset != assembly.model.preset:
        record |= _scheduler_of(assembly, sampling, prompt.scheduler, prompt.shift)
    if sampling.preset and (needed := sampling.preset.given):
        record["preset_settings"] = needed
    if inputs:
        record |= {name: getattr(sampling, name) for name in ("task", "strength", "control_scales", "control_modes")}
        record |= {"inputs": inputs, "asked_size": prompt.size}
    if second := sampling.hires:
        record["hires"] = {"scale": sampling.hires_scale, "strength": second.strength, "steps": second.steps}
        record["asked_size"] = f"{sampling.width}x{sampling.height}"
    if sampling.padding is not None:
        record |= {"padding": sampling.padding, "asked_size": f"{sampling.width}x{sampling.height}"}
    if sampling.frames:
        record |= {name: getattr(sampling, name) for name in ("frames", "fps", "guidance_2")}
    if sampling.variation:
        record["variation"] = dict(zip(("seed", "strength"), sampling.variation, strict=True))
    return record


def _scheduler_of(assembly: Assembly, sampling: Sampling, name: str | None, shift: float | None) -> dict[str, Any]:
    """Record the scheduler as it was used, for an image that may have its own name or shift."""
    options, preset = assembly.options, sampling.preset or assembly.model.preset
    name, spacing, shift = scheduler_choice(preset, name or options.scheduler, options.spacing, shift or options.shift)
    if name is None:
        is_usual = preset == assembly.model.preset
        name = type(assembly.ready["scheduler"] if is_usual else assembly.scheduler(None, shift, preset)).__name__
    return {"scheduler": name, "spacing": spacing, "shift": shift}


class Identities:
    """Keys of the content of the files that make an image, so that a later change to one shows."""

    def __init__(self, assembly: Assembly) -> None:
        self._assembly, self._of_model = assembly, _model_identities(assembly)
        self._digest = functools.cache(lambda path: remembered_sha256(adapter_file(path)))
        self.of(Prompt(""))  # Now, as a server's files may be replaced while it runs.

    def _adapters(self, prompt: Prompt) -> list[AdapterChoice]:
        return [*self._assembly.options.adapters, *prompt.adapters]

    def of(self, prompt: Prompt) -> dict[str, Any]:
        return self._of_model | {"adapters": [self._digest(each.path) for each in self._adapters(prompt)]}

    def with_names(self, prompt: Prompt) -> dict[str, Any]:
        """The part of an image's record that is about files, before it is drawn."""
        choice, inputs = self._assembly.model.source.choice, InputImages.read(prompt.inputs).records
        names: dict[str, Any] = {"model": choice.name, "vae": choice.vae, "parts": dict(choice.parts), "inputs": inputs}
        names["embeddings"] = self._assembly.options.embeddings
        return names | {"adapters": [each.recorded for each in self._adapters(prompt)], "identities": self.of(prompt)}


def _model_identities(assembly: Assembly) -> dict[str, Any]:
    model, source = assembly.model, assembly.model.source
    file, choice = local_model(source.choice.name), source.choice
    found: dict[str, Any] = {"checkpoint": remembered_sha256(file)} if file and file.is_file() else {}
    replaced = {*choice.replaced, *source.controlnets}
    replaced |= {name for name in model.denoisers if model.is_loose(name) and source.parts[name] != file}
    networks = {}
    for name in source.networks:
        if name not in replaced and (whole := found.get("checkpoint") or (source.shards and source.shards.identity)):
            networks[name] = whole[:_IDENTITY_LENGTH]
        elif not (assembly.graphs and name in model.denoisers):
            networks[name] = key_of(list(map(sampled_sha256, model.files_of(name).paths)))[:_IDENTITY_LENGTH]
    if embeddings := assembly.options.embeddings:
        found["embeddings"] = [remembered_sha256(Path(file)) for file, _ in embeddings]
    return found | {"model": networks}


def settings_of(assembly: Assembly, sampling: Sampling, *, was_compiled: bool) -> dict[str, Any]:
    choice = asdict(assembly.model.source.choice)
    return {
        "model": choice.pop("name"),
        **choice | {"parts": dict(choice["parts"])},
        "adapters": [adapter.recorded for adapter in assembly.options.adapters],
        **{name: getattr(sampling, name) for name in ("steps", "guidance", "true_cfg", "guidance_rescale")},
        "a1111": a1111_guidance(assembly.model, sampling),
        **_scheduler_of(assembly, sampling, None, None),
        "dtype": dtype_name(assembly.dtype),
        "device": assembly.world.device.type,
        "kernels": in_use(assembly.dtype, assembly.world.device),
        "split": assembly.split.recorded,
        "engine": "onnx" if assembly.graphs else "compile" if was_compiled else "eager",
        **{name: getattr(assembly.options, name) for name in _RECORDED_OPTIONS},
    }
