"""The `parameters` text of a PNG, which A1111 and Civitai read. It names files without their folders."""

import json
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from diffloom.core.saved_adapters import adapter_name

SAMPLERS = {
    "DPM++ 2M": "dpmpp-2m",
    "DPM++ 2M Karras": "dpmpp-2m-karras",
    "DPM++ 2M SDE": "dpmpp-2m-sde",
    "Euler a": "euler-a",
    "Euler": "euler",
    "LMS": "lms",
    "Heun": "heun",
    "LCM": "lcm",
    "DDIM": "ddim",
    "DDPM": "ddpm",
    "PLMS": "pndm",
    "UniPC": "unipc",
}
"""From A1111's names, our schedulers'."""
_TITLES = {own: title for title, own in SAMPLERS.items()} | {
    "DPMSolverMultistepScheduler": "DPM++ 2M",
    "EulerAncestralDiscreteScheduler": "Euler a",
    "EulerDiscreteScheduler": "Euler",
    "FlowMatchEulerDiscreteScheduler": "Euler",
    "PNDMScheduler": "PLMS",
}
_HASH_LENGTH = 10  # What Civitai calls AutoV2.


def escaped(text: str) -> str:
    """Plain text in A1111's syntax, with its brackets made harmless."""
    return re.sub(r"[\\()\[\]]", r"\\\g<0>", text)


def parameters_of(record: Mapping[str, Any]) -> str:
    identities, is_marked = record.get("identities", {}), record.get("prompt_syntax") == "a1111"
    prompt, negative = (
        text if is_marked else escaped(text) for text in (record["prompt"], record.get("negative") or "")
    )
    names = [re.sub(r'[<>:,"\s]', "_", adapter_name(each["path"])) for each in record.get("adapters", ())]
    for name, adapter in zip(names, record.get("adapters", ()), strict=True):
        if not (is_marked and re.search(rf"<(lora|lyco):{re.escape(adapter_name(adapter['path']))}[:>]", prompt)):
            prompt += f" <lora:{name}:{adapter['scale']:g}>"
    hashes = [
        f"{name}: {digest[:_HASH_LENGTH]}" for name, digest in zip(names, identities.get("adapters", ()), strict=False)
    ]
    scheduler, has_two = record.get("scheduler") or "", record.get("true_cfg") is not None
    sampler = _TITLES.get(scheduler) or re.sub("(Discrete|Multistep)?Scheduler$", "", scheduler)
    values = {
        "Steps": record["steps"],
        "Sampler": sampler.removesuffix(" Karras"),
        "Schedule type": "Karras" * sampler.endswith(" Karras"),
        "CFG scale": record.get("true_cfg" if has_two else "guidance"),
        "Distilled CFG Scale": record.get("guidance") if has_two else None,
        "Seed": record["seed"],
        "Size": f"{record['width']}x{record['height']}",
        "Model hash": identities.get("checkpoint", "")[:_HASH_LENGTH],
        "Model": PurePath(record["model"]).name.removesuffix(".safetensors"),
        "Denoising strength": record.get("strength"),
        "Clip skip": record.get("clip_skip"),
        "RNG": "CPU",
        "Lora hashes": ", ".join(hashes),
        "Version": "diffloom",
    }
    last = ", ".join(f"{name}: {_quoted(str(value))}" for name, value in values.items() if value not in (None, ""))
    return "\n".join([prompt, *[f"Negative prompt: {negative}"] * bool(negative.strip()), last])


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if re.search("[,:\n]", text) else text
