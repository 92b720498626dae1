"""The jobs that `diffloom benchmark` times when it is given no model."""

from dataclasses import dataclass

_LARGE_ACCELERATOR_BYTES = 70 << 30


@dataclass(frozen=True)
class PublishedJob:
    """The title and settings with which an architecture is benchmarked. None leaves a setting to its pipeline."""

    title: str
    size: str | None = None
    steps: int | None = None
    guidance: float | None = None
    frames: int | None = None


JOBS = {
    "flux-full": PublishedJob("FLUX.1-dev", "1024", 28),
    "zimage-full": PublishedJob("Z-Image Turbo", "1024", 9, 0),
    "qwen-full": PublishedJob("Qwen-Image", "1024"),
    "sdxl-full": PublishedJob("SDXL", "1024", 20),
    "flux3-full": PublishedJob("FLUX.3 Klein base", "1024"),
    "flux3-distilled-full": PublishedJob("FLUX.3 Klein", "1024"),
    "qwen21-full": PublishedJob("Qwen-Image 2.1", "1024"),
    "anima-full": PublishedJob("Anima", "1024"),
    "ltx2-full": PublishedJob("LTX-2.3"),
    "qwen21": PublishedJob("Qwen-Image 2.1 with two blocks", "256", 4),
    "flux3": PublishedJob("FLUX.3 Klein with eight blocks", "256", 4),
    "anima": PublishedJob("Anima with two blocks", "256", 4),
    "ltx2": PublishedJob("LTX-2.3 with two blocks", "256", 4, frames=9),
    "sana": PublishedJob("Sana 600M with one layer of its text encoder", "256", 4),
}


def usual_architectures(part: str, device_kind: str, memory: int) -> tuple[str, ...]:
    """Return the architectures that the benchmark's "generate", "train" or "serve" part runs by default.

    They are the models with published H100 figures if those fit the device's memory, and otherwise a smaller one.
    """
    if device_kind == "cpu":
        return ("sana",)
    if memory < _LARGE_ACCELERATOR_BYTES:
        return ("sdxl-full",)
    by_part = {
        "generate": ("flux-full", "zimage-full"),
        "train": ("sdxl-full", "qwen-full"),
        "serve": ("zimage-full",),
    }
    return by_part[part]
