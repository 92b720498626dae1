"""Flags that reproduce the small, hard-coded ways in which other trainers, such as kohya's, compute differently."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """Flags that reproduce one trainer's numerical details, such as how it warms up. The defaults are diffloom's."""

    warms_up_from_zero: bool = False
    """Whether the first step of a warm-up has a rate of 0."""
    snr_ignores_rescaling: bool = False
    """Whether weights by the SNR come from the schedule as it was before `noise.zero_terminal_snr`."""
    min_snr_ignores_target: bool = False
    """Whether the Min-SNR weight is that for ε, also when the model predicts v."""
    has_fixed_windows: bool = False
    """Whether every caption, an empty one too, gets all of `data.max_tokens`, cut into windows regardless of commas."""
    size_condition: Literal["crop", "fit", "bucket"] = "crop"
    """What a size-conditioned model is told of an original image: its size and the crop, its size and the margin
    with which it would fit into its bucket, or only the bucket's size."""
    last_step: Literal["short", "light", "filled"] = "short"
    """How an epoch's incomplete last step is treated: its batches weigh more, keep their weight, or are repeated."""
    clips_each_network: bool = False
    """Whether the text encoders' gradients and the denoiser's are clipped separately."""
    resizes_start: bool = False
    """Whether a starting LoRA of another rank is cut or padded with zeros, rather than refused."""
    ignores_stray_patterns: bool = False
    """Whether a pattern that chooses layers may match none."""
    has_plain_trigger: bool = False
    """Whether the trigger goes before a caption without a comma, and commas get one more space."""


_OF_KOHYA = Conventions(
    warms_up_from_zero=True, snr_ignores_rescaling=True, has_fixed_windows=True, size_condition="fit", last_step="light"
)
CONVENTIONS = {
    "diffloom": Conventions(),
    "kohya": _OF_KOHYA,
    "musubi": _OF_KOHYA,
    "ai-toolkit": Conventions(
        warms_up_from_zero=True,
        min_snr_ignores_target=True,
        has_fixed_windows=True,
        size_condition="bucket",
        last_step="filled",
        clips_each_network=True,
        resizes_start=True,
        ignores_stray_patterns=True,
        has_plain_trigger=True,
    ),
}
