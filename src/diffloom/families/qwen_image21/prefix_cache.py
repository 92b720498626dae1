"""Keeping the prefix's keys and values from step to step. They do not depend on the time or on the noisy image.

The pipeline's own cache holds one batch as a whole. This one follows the batch as it is divided among ranks, run entry
by entry, or joined with other requests by a server.
"""

from diffusers.models.transformers.transformer_qwenimage21 import QwenImage21KVCache
from torch import Tensor

from diffloom.families.qwen_image21.layout import Layout
from diffloom.families.shared.joint import without_padding
from diffloom.optimize.replay import HeldByCall
from diffloom.runtime import calls
from diffloom.spec import Forward, Inputs

MASK = "encoder_hidden_states_mask"


class PrefixCache(HeldByCall):
    """The layout, and the keys and values of this rank's blocks, for one guidance branch of one batch."""

    def __init__(self, text: Tensor, layout: Layout) -> None:
        self.text = text
        self.layout = layout
        self.is_filled = False
        self._by_rows: dict[range | None, QwenImage21KVCache] = {}

    def __repr__(self) -> str:
        """Return what tells CUDA graphs apart."""
        return f"PrefixCache({id(self)}, is_filled={self.is_filled})"

    def of_running_rows(self, blocks: int) -> QwenImage21KVCache:
        """Return the keys and values for the batch entries that this rank is computing."""
        rows = (calls.current() or calls.Call()).rows
        if rows not in self._by_rows:
            self._by_rows[rows] = QwenImage21KVCache(blocks)
        return self._by_rows[rows]

    def finish_step(self) -> None:
        """Note whether the keys and values are there now. They are not if the step cache has skipped the blocks."""
        self.is_filled = any(layer.k is not None for each in self._by_rows.values() for layer in each.layer_caches)


def keep_prefix(forward: Forward, inputs: Inputs) -> Tensor:
    """Run the denoiser without the text's padding, and with a cache of the prefix if it runs in a denoising loop."""
    text = inputs["encoder_hidden_states"]
    call = calls.current() or calls.Call()
    may_cache = call.is_declared or bool(call.owners) or inputs.get("kv_cache") is not None
    own: Inputs = without_padding(inputs, MASK) | dict.fromkeys(("img_mask", "kv_cache", "kv_cache_mode"))

    def layout() -> Layout:
        return Layout.of_mask(own["encoder_hidden_states"].shape[1], inputs["img_shapes"][0], inputs["img_mask"][0])

    if call.loop is None or not may_cache:
        return forward(own | {"layout": layout()})
    by_branch = _caches_of(call)
    if call.turn not in by_branch or by_branch[call.turn].text is not text:
        by_branch[call.turn] = PrefixCache(text, layout())
    cache = by_branch[call.turn]
    prediction = forward(own | {"layout": cache.layout, "prefix_cache": cache})
    cache.finish_step()
    return prediction


def _caches_of(call: calls.Call) -> dict[int, PrefixCache]:
    """Return a call's caches. A server's batch keeps them with its first request, so that they end when that does."""
    holder, *others = [owner for owner, _ in call.owners] or [call]
    for other in others:
        if other is not holder:
            other.caches.pop(PrefixCache, None)
    return holder.caches.setdefault(PrefixCache, {})
