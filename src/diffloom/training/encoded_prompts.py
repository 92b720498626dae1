"""Giving a stock pipeline that has no text encoder the prompts that a run has encoded already."""

import copy
from collections.abc import Callable, Collection, Sequence
from typing import Any

from diffloom.runtime.pipelines import call_defaults, is_modular
from diffloom.runtime.stock import Pipeline
from diffloom.spec import Condition, ModelSpec
from diffloom.training.inputs.examples import Text


def prompt_arguments(
    family: ModelSpec, pipeline: Pipeline, texts: Sequence[Text], encode: Callable[[Sequence[Text]], Condition]
) -> dict[str, Any]:
    """Prepare a pipeline for one call with a prompt and a negative prompt, and return its arguments for them.

    `encode` returns the text encoders' outputs for a batch.
    """
    if is_modular(pipeline):
        pipeline._blocks = copy.deepcopy(pipeline._blocks)  # Some blocks are attributes of diffusers' classes.
        names = {name for encoder in family.text_encoders for name in (encoder.name, *encoder.companions)}
        _remove_blocks(pipeline._blocks, names)
    if hand_over := family.text_encoders[0].hand_over:
        return dict(hand_over(pipeline, *(encode([text]) for text in texts)))
    if is_modular(pipeline):  # Its guider runs the branches apart, so neither is padded to the other's length.
        positive, negative = (family.pipelines.embeds(encode([text])) for text in texts)
    else:
        pairs = family.pipelines.embeds(encode(texts))
        positive = {name: pair[:1] for name, pair in pairs.items()}
        negative = {name: pair[1:] for name, pair in pairs.items()}
    taken = call_defaults(pipeline)
    negatives = {f"negative_{name}": value for name, value in negative.items() if f"negative_{name}" in taken}
    return {**positive, **negatives}


def _remove_blocks(blocks: Any, components: Collection[str]) -> None:
    """Remove the steps of a modular pipeline that use these components. What they computed becomes its input."""
    is_choice = hasattr(blocks, "select_block")
    for name, block in list(blocks.sub_blocks.items()):
        if block.sub_blocks:
            _remove_blocks(block, components)
        elif not is_choice and any(expected.name in components for expected in block.expected_components):
            del blocks.sub_blocks[name]
