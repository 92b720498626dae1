"""Recognising few-step checkpoints and LoRAs, such as Lightning or Turbo, by their file names.

A style LoRA that only shares a word with one, such as `lightning_mcqueen`, must not match.
"""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

from diffloom.loras.saved import adapter_name

_MOST_STEPS = 16
# A trainer's checkpoint, such as `fox_v4-step00001000` or `fox_epoch4_steps_1200`, states no number of sampling steps.
_STEPS = re.compile(
    r"(?<![\d.])(?<![-_ ][ve])(?<!ep)(?<!epoch)(?<!epoch[-_ ])"
    r"(\d{1,2})(?:[-_ ]?steps|step|[-_ ]step(?![-_ ]\d{3}))(?!\d{3}|[a-z])"
)
_WORD_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|(?<=\d)(?=[^\d])|(?<=[^\d])(?=\d)")
_AMBIGUOUS = re.compile(r"\b(lightning|turbo|hyper|flash|lcm|tcd|pcm|rcm|dmd|schnell)\b")
"""The words of presets that can also appear in the name of an ordinary style, or of that style's base model."""
_TECHNICAL = re.compile(
    r"\d+|(?!fx)\w{1,2}|sdxl|ssd|sdv|flux|dev|klein|chroma|image|qwen|edit|krea|wan|base|raw|alpha|beta|preview|seko"
    r"|lora|lyco|rank|dim|weights|model|unet|transformer|diffusers|comfy|comfyui|kohya|pytorch|converted|extracted"
    r"|resized|avg|baked|bakedvae|vae|novae|aio|ema|pruned|scaled|mixed|int|nvfp|mxfp|bnb|bit|gguf|fixed|final|full"
    r"|dpm|dpmpp|sde|dpmsde|karras|euler|heun|cfg|normalcfg|smallcfg|steps?|high|low|noise|inpaint|inpainting"
    r"|lightning|turbo|hyper|flash|lcm|distill|distilled|merged?|sharded|shards|copy|tiny|hd"
    r"|average|comfyv|mix|fix"
)
"""The words that describe a file's version or format, and so are not part of a style's title."""
_UNDISTILLED = (
    "de turbo",
    "non turbo",
    "no turbo",
    "no lightning",
    "de distill",
    "de distilled",
    "undistilled",
    "openflux",
    "libreflux",
)
_STANDARD_NAME = re.compile(r"((high|low)_noise_model|diffusion_pytorch_model|model|unet|transformer)(\.\w+)?")
_HUB_CACHE = re.compile(r"models--[^/]*--([^/]+)/snapshots/[^/]+")


def own_name(place: str) -> str:
    """Return the name of a file, folder or Hub id. A parent folder counts only for a file with a standard name."""
    path = Path(_HUB_CACHE.sub(r"\1", Path(place).as_posix()))
    if path.suffix and _STANDARD_NAME.fullmatch(path.name.removesuffix(".safetensors")):
        path = path.absolute().parent
    return re.sub(r"\.(gguf|sft|ckpt)$", "", adapter_name(str(path)))


@dataclass(frozen=True)
class FileName:
    """The name of a checkpoint or LoRA, split into words for matching with presets."""

    words: str
    """The name's words in lower case, with one space between them."""
    steps: int | None
    """The number of sampling steps that the name states, as in `lightning_4step`."""

    @classmethod
    def of(cls, name: str) -> "FileName":
        words = re.findall(r"[^\W_]+", _WORD_BOUNDARY.sub(" ", name).lower())
        stated = _STEPS.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
        steps = int(stated[1]) if stated and 1 <= int(stated[1]) <= _MOST_STEPS else None
        return cls(" ".join(words), steps)

    @property
    def undoes_distillation(self) -> bool:
        """Whether the name says that the model's distillation has been undone, so that it needs the usual steps."""
        return any(_pattern_of(phrase).search(self.words) for phrase in _UNDISTILLED)

    def has(self, phrase: str, *, is_lora: bool) -> bool:
        """Return whether the file name contains a preset's phrase, such as "lightning", in its few-step sense.

        The phrase does not count as part of a style's title, as in `lightning_mcqueen`.
        """
        text, _, steps = map(str.strip, phrase.partition("+"))
        if steps and (self.steps is None or steps not in ("Nstep", f"{self.steps}step")):
            return False
        if not (match := _pattern_of(text).search(self.words)):
            return False
        if not _AMBIGUOUS.search(text):
            return True
        # A checkpoint's own title comes first, as in `juggernautXL_v9Lightning`. A few-step LoRA has no title.
        others = self.words[match.end() :].split()
        if self.steps:  # With a number of steps, only a title such as `lightning_mcqueen_10steps` is refused.
            others = others[:1] if is_lora else []
        elif is_lora:
            others += " ".join([self.words[: match.start()], *match.groups()]).split()
        return all(_TECHNICAL.fullmatch(word) for word in others)


@functools.cache
def _pattern_of(phrase: str) -> re.Pattern[str]:
    """Compile a preset's phrase to match whole words, with or without spaces between its letters."""
    parts = (" ?".join(part.replace(" ", "")) for part in phrase.split("..."))
    return re.compile(r"\b" + r"\b(.*?)\b".join(parts) + r"\b")
