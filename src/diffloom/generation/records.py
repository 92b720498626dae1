"""What a PNG and a job's result say of how a picture was made."""

from dataclasses import asdict
from typing import Any

from diffloom.assembly.pipeline import Assembly
from diffloom.core.device import dtype_name
from diffloom.core.options import Prompt
from diffloom.families.base import Sampling
from diffloom.generation.inputs import InputPictures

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


def record_of(
    assembly: Assembly, prompt: Prompt, sampling: Sampling, inputs: InputPictures, size: tuple[int, int]
) -> dict[str, Any]:
    """What may differ between the pictures of a job."""
    record: dict[str, Any] = {"prompt": prompt.text, "seed": prompt.seed, "negative": sampling.negative}
    record |= {"width": size[0], "height": size[1], "steps": sampling.steps, "guidance": sampling.guidance}
    record["adapters"] = [asdict(each) for each in (*assembly.options.adapters, *prompt.adapters)]
    if inputs.records:
        record |= {name: getattr(sampling, name) for name in ("task", "strength", "control_scales", "control_modes")}
        record["inputs"] = inputs.records
    return record


def settings_of(assembly: Assembly, sampling: Sampling, *, was_compiled: bool) -> dict[str, Any]:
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
        "engine": "onnx" if assembly.graphs else "compile" if was_compiled else "eager",
        **{name: getattr(assembly.options, name) for name in _RECORDED_OPTIONS},
    }
