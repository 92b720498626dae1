"""A finished run's `README.md`, as a model card for the Hugging Face Hub."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import yaml

from diffloom.io.logs import printable
from diffloom.io.saved_adapters import ADAPTER_NAME, COMFYUI_NAME, validation_losses
from diffloom.io.storage import write_text
from diffloom.training.run.folder import RunFolder
from diffloom.training.run.publishing import Publication, shared_settings
from diffloom.training.samples import SamplePrompt, Sampler
from diffloom.training.settings import Settings, as_typed
from diffloom.training.video import needs_first_frames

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


def write_model_card(
    run: RunFolder, about: Publication, sampler: Sampler, state: Mapping[str, object], step: int
) -> None:
    """Write the card for `step`. `state` is the last checkpoint's."""
    settings = about.settings
    samples = {run.sample_path(step, index): each.text for index, each in enumerate(sampler.prompts)}
    gallery = {f"samples/{path.name}": printable(prompt) for path, prompt in samples.items() if path.exists()}
    origin = f"[{about.hub_id}](https://huggingface.co/{about.hub_id})" if about.hub_id else _code(about.base)
    parts = [
        f"---\n{yaml.safe_dump(_front_matter(about, gallery), sort_keys=False, allow_unicode=True)}---",
        f"# {_plain(about.title)}",
        f"A {about.model.family.title} {_KINDS[settings.method]} of {origin}, trained with diffloom on "
        f"{about.images} {'prompts' if settings.distills else 'clips and images' if settings.data.frames else 'images'}"
        ". The base model's licence applies.",
        *_few_steps(about, sampler),
        *["<Gallery />"] * bool(gallery),
        *([f"## Trigger words\n\nPut {_code(about.trigger)} in the prompt."] if about.trigger else ()),
        "## Use",
        *_files(run, about),
        *_usage(about, _example(about.trigger or "", sampler), sampler),
        "## Training",
        "![The losses, and samples by step](summary.png)",
        *_training(run, state, step),
    ]
    write_text(run.path / "README.md", "\n\n".join(parts) + "\n")


def _front_matter(about: Publication, gallery: Mapping[str, str]) -> dict[str, Any]:
    settings = about.settings
    task, has_base = "image-to-image" if settings.data.references else "text-to-image", settings.method != "scratch"
    if settings.data.frames:
        task = "image-to-video" if needs_first_frames(about.model) else "text-to-video"
    values = {
        "library_name": "diffusers",
        "pipeline_tag": task,
        "tags": ["diffloom", task, *["lora", "template:diffusion-lora"] * settings.trains_adapter],
        "base_model": has_base and about.hub_id,
        "instance_prompt": about.trigger and printable(about.trigger),
        "widget": [{"text": prompt, "output": {"url": url}} for url, prompt in gallery.items()],
    }
    return {key: value for key, value in values.items() if value}


def _files(run: RunFolder, about: Publication) -> list[str]:
    if pair := sorted(each.name for each in run.path.glob(COMFYUI_NAME.replace(".", "_*_noise."))):
        return [f"Use `{ADAPTER_NAME}` with diffloom. For ComfyUI, `{'` and `'.join(pair)}` have one expert each."]
    if not (run.path / COMFYUI_NAME).exists():
        return []
    if about.settings.data.frames:
        expert = f" It is for the expert for {about.settings.lora.expert} noise." * bool(about.settings.lora.expert)
        return [f"Use `{ADAPTER_NAME}` with diffloom, and `{COMFYUI_NAME}` with ComfyUI.{expert}"]
    is_dora = about.settings.method == "dora"
    text = f"Use `{ADAPTER_NAME}` with diffusers and diffloom, and `{COMFYUI_NAME}` with "
    return [text + ("ComfyUI and Forge. A1111 misreads this kind of DoRA." if is_dora else "ComfyUI, Forge and A1111.")]


def _example(trigger: str, sampler: Sampler) -> SamplePrompt:
    """Return the first sample that has the trigger words, or else a prompt that has them."""
    for prompt in sampler.prompts:
        if trigger.casefold() in prompt.text.casefold():
            return prompt
    words = filter(None, [trigger, *(each.text for each in sampler.prompts[:1])])
    return replace(sampler.usual, text=", ".join(words) or "your prompt")


def _usage(about: Publication, example: SamplePrompt, sampler: Sampler) -> list[str]:
    """Return a command and a program that draw the same image."""
    settings, family, choice = about.settings, about.model.family, about.model.source.choice
    prompt, seed, sampling = printable(example.text), example.seed, example.sampling
    negative = printable(example.negative)
    is_adapter, is_edit = settings.trains_adapter, bool(settings.data.references)
    model = (about.hub_id or about.bundled_name) if is_adapter else "model"
    options: dict[str, Any] = {"clip_skip": settings.clip_skip} if settings.clip_skip else {}

    flags = {"seed": seed, "steps": sampling.steps, "guidance": sampling.guidance, **options}
    flags |= {"size": f"{sampling.width}x{sampling.height}"} | ({"reference": "photo.png"} if is_edit else {})
    flags |= {"negative": negative} if negative else {}
    animates = sampling.task == "animate"
    flags |= ({"frames": sampling.frames} if sampling.frames else {}) | ({"image": "photo.png"} if animates else {})
    words = [
        prompt,
        *["--lora", "."] * is_adapter,
        *(f"--{name.replace('_', '-')}={each}" for name, each in flags.items()),
    ]
    in_shell = f'"${_VARIABLE}"'
    command = f"diffloom generate {model or in_shell} {shlex.join(words)} -o images"

    named = json.dumps(model) if model else f'os.environ["{_VARIABLE}"]'
    is_stock = (
        model == (about.hub_id or "model")
        and settings.method not in ("lokr", "loha")
        and not (options or is_edit or sampler.windows.max_tokens)
    ) and not (settings.lora.expert or animates)
    if is_stock:
        imports, loading = (
            ["diffusers"],
            [f'pipeline = diffusers.DiffusionPipeline.from_pretrained({named})  # add .to("cuda") for a GPU'],
        )
        loading += [f'pipeline.load_lora_weights(".", weight_name="{ADAPTER_NAME}")'] * is_adapter
        loading += (
            [_scheduler_line(about, sampler)] if sampler.preset.given.keys() & {"scheduler", "spacing", "shift"} else []
        )
    else:
        options |= ({"lora": "."} if is_adapter else {}) | ({"task": "edit"} if is_edit else {})
        imports = [*["os"] * (not model), "diffloom", *["PIL.Image"] * (is_edit or animates)]
        loading = [f"pipeline = diffloom.load({', '.join([named, *_keywords(options)])})"]
    numbers = {family.pipelines.call_names[name]: getattr(sampling, name) for name in ("steps", "guidance")}
    if sampling.frames:
        video = {name: value for name in ("frames", "guidance_2") if (value := getattr(sampling, name))}
        numbers |= {family.pipelines.call_names[name]: each for name, each in video.items()} | {"output_type": "pil"}
    arguments = _keywords(
        {
            "prompt": prompt,
            **({"negative_prompt": negative} if negative else {}),
            "width": sampling.width,
            "height": sampling.height,
            **numbers,
            **family.pipelines.fixed_arguments,
        }
    )
    arguments += ['image=PIL.Image.open("photo.png")'] * (is_edit or animates)
    arguments += [f"generator=torch.Generator().manual_seed({seed})"]
    call = "".join(f"    {each},\n" for each in arguments)
    program = [*(f"import {name}" for name in (*imports, "torch")), "", *loading]
    if sampling.fps:
        saving = (
            f'frames[0].save("clip.webp", save_all=True, append_images=frames[1:], duration={1000 // sampling.fps})'
        )
        program += [f"frames = pipeline(\n{call}).frames[0]", saving]
    else:
        program += [f"image = pipeline(\n{call}).images[0]", 'picture.save("picture.png")']

    where = "In the folder that holds these files"
    where += f", with the path of your copy of {_code(about.base)} in `{_VARIABLE}`" * (not model)
    replaced = choice.replaced
    notes = [f"It was trained with other weights for the base model's {', '.join(replaced)}."] * bool(
        replaced and is_adapter
    )
    return [f"{where}:", _block("sh", command), _block("python", "\n".join(program)), *notes]


def _scheduler_line(about: Publication, sampler: Sampler) -> str:
    cls, wanted = type(scheduler := sampler.scheduler()), scheduler.config
    usual = cls.from_config(about.model.source.load_helper("scheduler").config).config
    changes = {key: each for key, each in wanted.items() if not key.startswith("_") and each != usual.get(key)}
    arguments = "".join(f"    {each},\n" for each in ("pipeline.scheduler.config", *_keywords(changes)))
    return f"pipeline.scheduler = diffusers.{cls.__name__}.from_config(\n{arguments})"


def _few_steps(about: Publication, sampler: Sampler) -> list[str]:
    if not (needed := sampler.needed).steps:
        return []
    schedule = f"`simple`, after a ModelSamplingAuraFlow node with a shift of {needed.shift}"
    embedded = f" Set the embedded guidance to {needed.guidance}." * (
        "true_cfg" in about.model.family.pipelines.call_names
    )
    parts = [
        f"It is distilled to draw in {needed.steps} step(s), with no guidance branch. diffloom reads those settings "
        f"from the file. In ComfyUI, use {needed.steps} step(s), a cfg of 1, the sampler `euler` and the scheduler "
        f"{schedule if needed.shift else '`sgm_uniform`'}.{embedded}",
    ]
    if about.settings.teacher.adapters:
        parts.append("It includes the LoRAs that its teacher had, so use it alone.")
    return parts


def _keywords(values: Mapping[str, object]) -> list[str]:
    return [
        f"{name}={json.dumps(each, ensure_ascii=False) if isinstance(each, str) else each}"
        for name, each in values.items()
    ]


def _training(run: RunFolder, state: Mapping[str, Any], step: int) -> list[str]:
    usual, values = Settings().flat(), shared_settings(Settings.from_stored(state["settings"]).flat())
    shown = {key: value for key, value in values.items() if key in _ALWAYS_SHOWN or value != usual[key]}
    parts = [f"These are the weights of step {step}."]
    if losses := validation_losses(run.path):
        best = min(losses, key=losses.__getitem__)
        parts[0] += f" The validation loss was lowest at step {best}, with {losses[best]:.4g}."
    parts.append(_block("text", "\n".join(printable(f"{key}={as_typed(value)}") for key, value in shown.items())))
    if lines := [line for entry in state.get("history", [{"step": state["step"]}]) for line in _changes_in(entry)]:
        parts += ["Those are the settings at the end. Before that:", "\n".join(f"- {line}" for line in lines)]
    return parts


def _changes_in(entry: Mapping[str, Any]) -> Sequence[str]:
    if "changes" not in entry:
        return [f"Any changes before step {entry['step']} were not recorded."]
    before, after = (shared_settings({key: pair[side] for key, pair in entry["changes"].items()}) for side in (0, 1))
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
    text = " ".join(printable(text).split())
    return f"{_ticks(text, 1)} {text} {_ticks(text, 1)}" if "`" in text else f"`{text}`"


def _plain(text: str) -> str:
    return re.sub(r"[\\`*<>\[\]#]", r"\\\g<0>", " ".join(text.split()))
