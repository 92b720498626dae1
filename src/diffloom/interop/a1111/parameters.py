"""Writing and parsing the `parameters` text of a PNG, from which A1111 and Civitai read an image's settings."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from diffloom.interop.a1111.samplers import A1111_AUTOMATIC, SAMPLERS, SCHEDULES, parse_scheduler
from diffloom.loras.saved import adapter_name

_SETTING = re.compile(r'\s*(\w[\w /-]{1,100}):\s*("(?:\\.|[^\\"])*"|[^,]*)(?:,|$)')
_HASH_LENGTH = 10  # What Civitai calls AutoV2.
_SCALES_BY_NETWORKS = {"text": "{:g}:0", "denoiser": "0:{:g}"}


def escaped(text: str) -> str:
    """Escape the brackets in plain text, so that A1111's syntax does not read them as weights."""
    return re.sub(r"[\\()\[\]]", r"\\\g<0>", text)


def parameters_of(record: Mapping[str, Any]) -> str:
    """Return A1111's `parameters` text for an image's record. It names files without their folders."""
    identities = record.get("identities", {})
    is_a1111 = record.get("prompt_syntax") == "a1111"
    prompt, negative = (
        text if is_a1111 else escaped(text) for text in (record["prompt"], record.get("negative") or "")
    )
    names = []
    for lora in record.get("adapters", ()):
        name = re.sub(r'[<>:,"\s]', "_", adapter_name(lora["path"]))
        if lora.get("in_prompt") and not is_a1111:  # A server's name for a LoRA may need its folder.
            name = lora["path"]
        if not (lora.get("in_prompt") and is_a1111):  # Otherwise the prompt still has its tag.
            scales = _SCALES_BY_NETWORKS.get(lora.get("networks"), "{:g}").format(lora["scale"])
            rank = f":dyn={lora['rank']}" if "rank" in lora else ""
            prompt += f" <lora:{name}:{scales}{rank}>"
        names.append(name)
    hashes = [
        f"{name}: {digest[:_HASH_LENGTH]}" for name, digest in zip(names, identities.get("adapters", ()), strict=False)
    ]
    scheduler = record.get("scheduler") or ""
    sampler, schedule = parse_scheduler(scheduler)
    if schedule is None and record.get("spacing") == "trailing":
        schedule = "sgm-uniform"
    # Without a schedule type, A1111 would give some samplers another than the model's.
    default_schedule = "Uniform" if sampler in A1111_AUTOMATIC else None
    guidance = record.get("a1111", {"cfg_scale": record.get("guidance")})
    hires = record.get("hires", {})
    variation = record.get("variation", {})
    values = {
        "Steps": record["steps"],
        "Sampler": SAMPLERS.get(sampler) or re.sub("(Discrete|Multistep)?Scheduler$", "", scheduler),
        "Schedule type": SCHEDULES[schedule] if schedule else default_schedule,
        "CFG scale": guidance.get("cfg_scale"),
        "Distilled CFG Scale": guidance.get("distilled_cfg_scale"),
        "Shift": record.get("shift"),
        "Seed": record["seed"],
        "Size": record["asked_size"] if hires else f"{record['width']}x{record['height']}",
        "Model hash": identities.get("checkpoint", "")[:_HASH_LENGTH],
        "Model": PurePath(record.get("served_as") or record["model"]).name.removesuffix(".safetensors"),
        "Denoising strength": hires.get("strength") or record.get("strength"),
        "Hires upscale": hires.get("scale"),
        "Hires resize": hires.get("cropped") and f"{record['width']}x{record['height']}",
        "Hires steps": (hires and round(hires["steps"] * hires["strength"])) or None,
        "Hires upscaler": "Lanczos" if hires else None,
        "Inpaint area": "Only masked" if "padding" in record else None,
        "Masked area padding": record.get("padding"),
        "Variation seed": variation.get("seed"),
        "Variation seed strength": variation.get("strength"),
        "Clip skip": record.get("clip_skip"),
        "RNG": "CPU",
        "Lora hashes": ", ".join(dict.fromkeys(hashes)),
        "Version": "diffloom",
    }
    last = ", ".join(f"{name}: {_quoted(str(value))}" for name, value in values.items() if value not in (None, ""))
    return f"{prompt}\nNegative prompt: {negative}\n{last}" if negative.strip() else f"{prompt}\n{last}"


def parse_parameters(text: str) -> dict[str, str]:
    """Read A1111's `parameters` text, whoever wrote it, into the keys that its `png-info` answers with."""
    prompts, _, last = text.strip().rpartition("\n")
    settings = _SETTING.findall(last)
    if len(settings) < 3:  # The last line is then part of the prompt.
        prompts = text.strip()
        settings = []
    prompt, _, negative = f"\n{prompts}".partition("\nNegative prompt:")
    found = {"Prompt": prompt.strip(), "Negative prompt": negative.strip()}
    for name, value in settings:
        if sides := re.fullmatch(r"(\d+)x(\d+)", value):
            found |= {f"{name}-1": sides[1], f"{name}-2": sides[2]}
        else:
            found[name] = value
            with suppress(ValueError):
                found[name] = json.loads(value) if value.startswith('"') else value
    return found


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if re.search("[,:\n]", text) else text
