"""A finished run's `README.md`, as a model card for the Hugging Face Hub."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import yaml

from diffloom.io.logs import printable
from diffloom.io.storage import write_text
from diffloom.loras.saved import ADAPTER_NAME, COMFYUI_NAME, validation_losses
from diffloom.runtime.pipelines import is_modular
from diffloom.training.events import best_step_in
from diffloom.training.run.folder import RunFolder
from diffloom.training.run.publishing import Publication, shared_settings
from diffloom.training.samples import SamplePrompt, Sampler
from diffloom.training.settings import as_typed
from diffloom.training.stored_runs import RunRecord
from diffloom.training.video import needs_first_frames, sound_autoencoder

_KINDS = {
    "lora": "LoRA",
    "dora": "DoRA",
    "lokr": "LoKr",
    "loha": "LoHa",
    "full": "fine-tune",
    "scratch": "model from scratch",
}
_ALWAYS_SHOWN = "method", "steps", "lr", "batch_size", "seed", "optimizer.name"
_VARIABLE = "BASE_MODEL"


def write_model_card(run: RunFolder, about: Publication, sampler: Sampler, record: RunRecord, step: int) -> None:
    """Write the run's `README.md`, describing the weights of `step`. `record` comes from the last checkpoint."""
    samples = {run.sample_path(step, index): prompt.text for index, prompt in enumerate(sampler.prompts)}
    gallery = {f"samples/{path.name}": printable(prompt) for path, prompt in samples.items() if path.exists()}
    origin = f"[{about.hub_id}](https://huggingface.co/{about.hub_id})" if about.hub_id else _code(about.base)
    paragraphs = [
        f"---\n{yaml.safe_dump(_front_matter(about, gallery), sort_keys=False, allow_unicode=True)}---",
        f"# {_plain(about.title)}",
        f"A {about.model.family.title} {_KINDS[about.settings.method]} of {origin}, trained with diffloom on "
        f"{about.examples} {about.noun}. The base model's licence applies.",
        _few_steps(about, sampler),
        "It includes the LoRAs that its teacher had, so use it alone." if about.settings.merged_adapters else "",
        "<Gallery />" if gallery else "",
        f"## Trigger words\n\nPut {_code(about.trigger)} in the prompt." if about.trigger else "",
        "## Use",
        _files(run, about),
        *_usage(about, _example(about.trigger or "", sampler), sampler),
        "## Training",
        "![The losses, and samples by step](summary.png)",
        *_training(run, about, record, step),
    ]
    write_text(run.path / "README.md", "\n\n".join(filter(None, paragraphs)) + "\n")


def _front_matter(about: Publication, gallery: Mapping[str, str]) -> dict[str, Any]:
    settings = about.settings
    task = "image-to-image" if settings.data.references else "text-to-image"
    if settings.data.frames:
        task = "image-to-video" if needs_first_frames(about.model) else "text-to-video"
    values = {
        "library_name": "diffusers",
        "pipeline_tag": task,
        "tags": ["diffloom", task, *(["lora", "template:diffusion-lora"] if settings.trains_adapter else [])],
        "base_model": settings.method != "scratch" and about.hub_id,
        "instance_prompt": about.trigger and printable(about.trigger),
        "widget": [{"text": prompt, "output": {"url": url}} for url, prompt in gallery.items()],
    }
    return {key: value for key, value in values.items() if value}


def _files(run: RunFolder, about: Publication) -> str:
    """Return the paragraph that says which file is for which program."""
    settings = about.settings
    if pair := sorted(path.name for path in run.path.glob(COMFYUI_NAME.replace(".", "_*_noise."))):
        return f"Use `{ADAPTER_NAME}` with diffloom. For ComfyUI, `{'` and `'.join(pair)}` have one expert each."
    if not (run.path / COMFYUI_NAME).exists():
        return ""
    if settings.data.frames:
        expert = f" It is for the expert for {settings.lora.expert} noise." if settings.lora.expert else ""
        return f"Use `{ADAPTER_NAME}` with diffloom, and `{COMFYUI_NAME}` with ComfyUI.{expert}"
    others = (
        "ComfyUI and Forge. A1111 misreads this kind of DoRA."
        if settings.method == "dora"
        else "ComfyUI, Forge and A1111."
    )
    return f"Use `{ADAPTER_NAME}` with diffusers and diffloom, and `{COMFYUI_NAME}` with {others}"


def _example(trigger: str, sampler: Sampler) -> SamplePrompt:
    """Return the first sample that has the trigger words, or else a prompt that has them."""
    for prompt in sampler.prompts:
        if trigger.casefold() in prompt.text.casefold():
            return prompt
    words = filter(None, [trigger, *(prompt.text for prompt in sampler.prompts[:1])])
    return replace(sampler.usual, text=", ".join(words) or "your prompt")


def _usage(about: Publication, example: SamplePrompt, sampler: Sampler) -> list[str]:
    """Return the paragraphs with a command and a program that generate the same image."""
    is_adapter = about.settings.trains_adapter
    model = (about.hub_id or about.bundled_name) if is_adapter else "model"
    base = "" if model else f", with the path of your copy of {_code(about.base)} in `{_VARIABLE}`"
    replaced = ", ".join(about.model.source.choice.replaced)
    return [
        f"In the folder that holds these files{base}:",
        _block("sh", _command(about, example, model)),
        # Only the command writes a video together with its sound.
        "" if sound_autoencoder(about.model) else _block("python", _program(about, example, sampler, model)),
        f"It was trained with other weights for the base model's {replaced}." if replaced and is_adapter else "",
    ]


def _command(about: Publication, example: SamplePrompt, model: str | None) -> str:
    """Return a `diffloom generate` command. Without a `model`, it reads the base model's path from a variable."""
    sampling = example.sampling
    flags = {
        "seed": example.seed,
        "steps": sampling.steps,
        "guidance": sampling.guidance,
        "clip-skip": about.settings.clip_skip,
        "size": f"{sampling.width}x{sampling.height}",
        "reference": "photo.png" if about.settings.data.references else None,
        "negative": printable(example.negative) or None,
        "frames": sampling.frames or None,
        "image": "photo.png" if sampling.task == "animate" else None,
    }
    lora = ["--lora", "."] if about.settings.trains_adapter else []
    words = [
        printable(example.text),
        *lora,
        *(f"--{name}={value}" for name, value in flags.items() if value is not None),
    ]
    named = model or f'"${_VARIABLE}"'
    return f"diffloom generate {named} {shlex.join(words)} -o images"


def _program(about: Publication, example: SamplePrompt, sampler: Sampler, model: str | None) -> str:
    """Return a Python program. It uses stock diffusers where that gives the same image, and otherwise diffloom."""
    settings = about.settings
    takes_image = bool(settings.data.references) or example.sampling.task == "animate"
    named = json.dumps(model) if model else f'os.environ["{_VARIABLE}"]'
    needs_diffloom = (
        model != (about.hub_id or "model")
        or settings.method in ("lokr", "loha")
        or settings.clip_skip
        or settings.lora.expert
        or sampler.windows.max_tokens
        or takes_image
        or is_modular(about.model.pipeline_class())
    )
    if needs_diffloom:
        options = {
            "clip_skip": settings.clip_skip,
            "lora": "." if settings.trains_adapter else None,
            "task": "edit" if settings.data.references else None,
        }
        imports = [None if model else "os", "diffloom", "PIL.Image" if takes_image else None]
        lines = [f"pipeline = diffloom.load({', '.join([named, *_keywords(_given(options))])})"]
    else:
        imports = ["diffusers"]
        lines = [f'pipeline = diffusers.DiffusionPipeline.from_pretrained({named})  # add .to("cuda") for a GPU']
        if settings.trains_adapter:
            lines.append(f'pipeline.load_lora_weights(".", weight_name="{ADAPTER_NAME}")')
        if sampler.preset.given.keys() & {"scheduler", "spacing", "shift"}:
            lines.append(_scheduler_line(about, sampler))

    arguments = _keywords(_call_arguments(about, example))
    if takes_image:
        arguments.append('image=PIL.Image.open("photo.png")')
    call = _call("pipeline", [*arguments, f"generator=torch.Generator().manual_seed({example.seed})"])
    if example.sampling.fps:
        options_for_webp = f"save_all=True, append_images=frames[1:], duration={1000 // example.sampling.fps}"
        lines += [f"frames = {call}.frames[0]", f'frames[0].save("video.webp", {options_for_webp})']
    else:
        lines += [f"image = {call}.images[0]", 'image.save("image.png")']
    return "\n".join([*(f"import {name}" for name in (*imports, "torch") if name), "", *lines])


def _call_arguments(about: Publication, example: SamplePrompt) -> dict[str, object]:
    """Return the pipeline's keyword arguments for a sample, under the family's names."""
    pipelines = about.model.family.pipelines
    sampling = example.sampling
    for_video = [name for name in ("frames", "guidance_2") if sampling.frames and getattr(sampling, name)]
    arguments = {
        "prompt": printable(example.text),
        "negative_prompt": printable(example.negative) or None,
        "width": sampling.width,
        "height": sampling.height,
        **{pipelines.call_names[name]: getattr(sampling, name) for name in ("steps", "guidance", *for_video)},
        "output_type": "pil" if sampling.frames else None,
    }
    return {**_given(arguments), **pipelines.fixed_arguments}


def _scheduler_line(about: Publication, sampler: Sampler) -> str:
    """Return the statement that gives a stock pipeline the samples' scheduler."""
    scheduler = sampler.scheduler()
    usual = type(scheduler).from_config(about.model.source.load_helper("scheduler").config).config
    changes = {key: value for key, value in scheduler.config.items() if key[0] != "_" and value != usual.get(key)}
    constructor = f"diffusers.{type(scheduler).__name__}.from_config"
    return f"pipeline.scheduler = {_call(constructor, ['pipeline.scheduler.config', *_keywords(changes)])}"


def _few_steps(about: Publication, sampler: Sampler) -> str:
    """Return the paragraph on the settings that a few-step result needs, or an empty text for any other."""
    needed = sampler.needed
    if not needed.steps:
        return ""
    shifted = f"`simple`, after a ModelSamplingAuraFlow node with a shift of {needed.shift}"
    embeds_guidance = "true_cfg" in about.model.family.pipelines.call_names
    return (
        f"It is distilled to generate in {needed.steps} step(s), with no guidance branch. diffloom reads those "
        f"settings from the file. In ComfyUI, use {needed.steps} step(s), a cfg of 1, the sampler `euler` and the "
        f"scheduler {shifted if needed.shift else '`sgm_uniform`'}."
        + (f" Set the embedded guidance to {needed.guidance}." if embeds_guidance else "")
    )


def _given(values: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in values.items() if value is not None}


def _keywords(values: Mapping[str, object]) -> list[str]:
    """Format values as Python's keyword arguments."""
    return [
        f"{name}={json.dumps(value, ensure_ascii=False) if isinstance(value, str) else value}"
        for name, value in values.items()
    ]


def _call(function: str, arguments: Sequence[str]) -> str:
    """Format a Python call, with one argument on each line."""
    return f"{function}(\n" + "".join(f"    {argument},\n" for argument in arguments) + ")"


def _training(run: RunFolder, about: Publication, record: RunRecord, step: int) -> list[str]:
    """Return the paragraphs on the run's settings, and on how they changed when it resumed."""
    defaults = about.settings.defaults()
    settings = [
        printable(f"{key}={as_typed(value)}")
        for key, value in shared_settings(about.settings.flat()).items()
        if key in _ALWAYS_SHOWN or value != defaults[key]
    ]
    paragraphs = [f"These are the weights of step {step}.", _block("text", "\n".join(settings))]
    losses = validation_losses(run.path)
    if best := best_step_in(losses):
        paragraphs[0] += f" The validation loss was lowest at step {best}, with {losses[best]:.4g}."
    if lines := [line for entry in record.history for line in _changes_in(entry)]:
        paragraphs += ["Those are the settings at the end. Before that:", "\n".join(f"- {line}" for line in lines)]
    return paragraphs


def _changes_in(entry: Mapping[str, Any]) -> Sequence[str]:
    """Return a sentence for each published setting that changed when the run resumed."""
    if "changes" not in entry:
        return [f"Any changes before step {entry['step']} were not recorded."]
    before = shared_settings({key: old for key, (old, _) in entry["changes"].items()})
    after = shared_settings({key: new for key, (_, new) in entry["changes"].items()})
    return [
        f"After step {entry['step']}, `{key}` changed from {_code(as_typed(before[key]))} to {_code(as_typed(value))}."
        for key, value in after.items()
    ]


def _ticks(text: str, least: int) -> str:
    """Return more backticks than the text has in a row, so that it cannot end its own quoting."""
    return "`" * max(least, 1 + max(map(len, re.findall("`+", text)), default=0))


def _block(language: str, text: str) -> str:
    return f"{_ticks(text, 3)}{language}\n{text}\n{_ticks(text, 3)}"


def _code(text: str) -> str:
    """Format any text as Markdown's inline code."""
    text = " ".join(printable(text).split())
    return f"{_ticks(text, 1)} {text} {_ticks(text, 1)}" if "`" in text else f"`{text}`"


def _plain(text: str) -> str:
    """Escape a text, so that Markdown shows it as it is, on one line."""
    return re.sub(r"[\\`*<>\[\]#]", r"\\\g<0>", " ".join(text.split()))
