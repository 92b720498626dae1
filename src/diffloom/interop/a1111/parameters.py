"""The `parameters` text of a PNG, which A1111 and Civitai read. It names files without their folders."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from diffloom.interop.a1111.samplers import A1111_AUTOMATIC, SAMPLERS, SCHEDULES, parse_scheduler
from diffloom.io.saved_adapters import adapter_name

_SETTING = re.compile(r'\s*(\w[\w /-]{1,100}):\s*("(?:\\.|[^\\"])*"|[^,]*)(?:,|$)')
_HASH_LENGTH = 10  # What Civitai calls AutoV2.


def escaped(text: str) -> str:
    """Write plain text in A1111's syntax, with its brackets made harmless."""
    return re.sub(r"[\\()\[\]]", r"\\\g<0>", text)


def parameters_of(record: Mapping[str, Any]) -> str:
    identities, is_marked = record.get("identities", {}), record.get("prompt_syntax") == "a1111"
    prompt, negative = (
        text if is_marked else escaped(text) for text in (record["prompt"], record.get("negative") or "")
    )
    # A server's name for an adapter may need its folder.
    names = [
        each["path"]
        if each.get("in_prompt") and not is_marked
        else re.sub(r'[<>:,"\s]', "_", adapter_name(each["path"]))
        for each in record.get("adapters", ())
    ]
    for name, adapter in zip(names, record.get("adapters", ()), strict=True):
        if not (is_marked and adapter.get("in_prompt")):
            scales = {"text": "{:g}:0", "denoiser": "0:{:g}"}.get(adapter.get("networks"), "{:g}").format(
                adapter["scale"]
            )
            prompt += f" <lora:{name}:{scales}{':dyn={rank}'.format(**adapter) if 'rank' in adapter else ''}>"
    hashes = [
        f"{name}: {digest[:_HASH_LENGTH]}" for name, digest in zip(names, identities.get("adapters", ()), strict=False)
    ]
    scheduler, guidance = record.get("scheduler") or "", record.get("a1111", {"cfg_scale": record.get("guidance")})
    sampler, schedule = parse_scheduler(scheduler)
    # Without a schedule type, A1111 would give some samplers another than the model's.
    plain = "Uniform" if sampler in A1111_AUTOMATIC else None
    hires, variation = record.get("hires", {}), record.get("variation", {})
    values = {
        "Steps": record["steps"],
        "Sampler": SAMPLERS.get(sampler) or re.sub("(Discrete|Multistep)?Scheduler$", "", scheduler),
        "Schedule type": SCHEDULES[schedule]
        if schedule
        else "SGM Uniform"
        if record.get("spacing") == "trailing"
        else plain,
        "CFG scale": guidance["cfg_scale"],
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
    return "\n".join([prompt, *[f"Negative prompt: {negative}"] * bool(negative.strip()), last])


def parse_parameters(text: str) -> dict[str, str]:
    """Read A1111's `parameters` text, whoever wrote it, into the keys that its `png-info` answers with."""
    prompts, _, last = text.strip().rpartition("\n")
    if len(settings := _SETTING.findall(last)) < 3:
        prompts, settings = text.strip(), []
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
