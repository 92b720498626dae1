"""Joining the denoiser calls of several stock pipelines into one batch.

Each pipeline runs in a greenlet, which stops when it calls the denoiser and resumes with its part of the batch's
result. The greenlets run in a fixed order, so all ranks of a split make the same collectives.
"""

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import greenlet
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map

from diffloom.device.streams import upload
from diffloom.io.logs import log
from diffloom.runtime import calls
from diffloom.runtime.interface import DenoiserInterface, Forward, Inputs, Prediction, join_predictions


@dataclass(frozen=True, kw_only=True)
class BatchKey:
    """The settings that images must share to be batched. Their denoiser inputs must also have the same shapes."""

    width: int
    height: int
    frames: int | None
    reference_sizes: tuple[tuple[int, int], ...]
    extra: tuple[tuple[str, Any], ...]
    """The request's other pipeline settings. Their effect on the denoiser is unknown, so they must be equal."""
    adapter_order: tuple[str, ...]
    """The image's adapters if their order affects the result, as it does when one is a DoRA. Otherwise empty."""
    unbatched_job: int | None
    """The job's number if it must run alone."""


@dataclass(eq=False)
class DenoiserCall:
    """One pipeline's pending call of the denoiser, and later its result or error."""

    denoiser: str
    forward: Forward
    inputs: Inputs
    pipeline_call: calls.Call
    key: BatchKey | None = None
    max_batch: int = 1
    batch_size: int = 1
    """The number of images in the batch in which the call ran."""
    result: Any = None


def wait_for_batch(denoiser: str, forward: Forward, inputs: Inputs) -> Tensor:
    """Suspend this pipeline until the engine has run its denoiser call in a batch, and return the result."""
    pipeline_call = calls.current()
    assert pipeline_call is not None
    pending = DenoiserCall(denoiser, forward, inputs, pipeline_call)
    greenlet.getcurrent().parent.switch(pending)
    if isinstance(pending.result, Exception):
        raise pending.result
    return pending.result


class _Batch:
    """Several pipelines' denoiser calls joined into one. It is reused, with its text caches, while they stay together.

    With `by_branch`, the batch entries are ordered by guidance branch and not by image. Each branch then stays on one
    rank of the cfg axis, which holds its step cache.
    """

    def __init__(self, interface: DenoiserInterface, members: Sequence[DenoiserCall], *, by_branch: bool) -> None:
        self._interface = interface
        self._slices = [(index, range(member.pipeline_call.all_rows)) for index, member in enumerate(members)]
        """The parts of the batch in order. Each is a member's index, and a range of that member's batch entries."""
        if by_branch:
            branches = range(members[0].pipeline_call.all_rows)
            self._slices = [(index, part[branch : branch + 1]) for branch in branches for index, part in self._slices]
        owners = [(members[index].pipeline_call, entry) for index, part in self._slices for entry in part]
        names = dict.fromkeys(name for call, _ in owners for name in call.adapters or ())
        self._call = calls.Call(
            adapters={name: [(call.adapters or {}).get(name, [0.0])[0] for call, _ in owners] for name in names},
            loop=members[0].pipeline_call.loop,
            rows=range(len(owners)),
            all_rows=len(owners),
            owners=owners,
        )
        self._texts: list[tuple[list[Any], Inputs]] = []
        """The last two joined text inputs, with their source tensors. Branches that run separately have one each."""

    def run(self, members: Sequence[DenoiserCall]) -> list[Prediction]:
        """Run the denoiser once, and return each member's part of the prediction."""
        with calls.continuing(self._call):
            prediction = members[0].forward(self._join([member.inputs for member in members]))
        stops = list(itertools.accumulate((len(part) for _, part in self._slices), initial=0))
        pieces = [tree_map(operator.itemgetter(slice(*span)), prediction) for span in itertools.pairwise(stops)]
        # The slices go round the members in order, once or else once for each branch.
        return [join_predictions(pieces[index :: len(members)]) for index in range(len(members))]

    def _join(self, all_inputs: Sequence[Inputs]) -> Inputs:
        """Concatenate the members' inputs. Those that stay the same from step to step are concatenated only once."""
        interface = self._interface
        constant = [name for name in (interface.text, *interface.exact) if any(name in inputs for inputs in all_inputs)]
        sources = [inputs.get(name) for inputs in all_inputs for name in constant]
        source_ids = list(map(id, sources))
        cached_ids = [list(map(id, cached)) for cached, _ in self._texts]
        if source_ids not in cached_ids:
            self._texts = [*self._texts[-1:], (sources, self._concatenate(_padded(interface, all_inputs), constant))]
            cached_ids = [*cached_ids[-1:], source_ids]
        self._call.turn = cached_ids.index(source_ids)
        changing = [
            name for name in (*interface.activations, interface.time, *interface.listed) if name not in constant
        ]
        return all_inputs[0] | self._texts[self._call.turn][1] | self._concatenate(all_inputs, changing)

    def _concatenate(self, all_inputs: Sequence[Inputs], names: Sequence[str]) -> Inputs:
        """Concatenate the named arguments of several denoiser calls along the batch dimension.

        If `names` includes the text embeddings, their attention mask is concatenated too.
        """
        interface = self._interface
        device = all_inputs[0][interface.latents][0].device

        def concatenate(*leaves: Any) -> Any:
            if not isinstance(leaves[0], Tensor):
                return leaves[0]
            # A timestep or a condition may be one value for the whole batch.
            expanded = [
                upload(leaf, device).expand(interface.rows(inputs), *leaf.shape[1:])
                for leaf, inputs in zip(leaves, all_inputs, strict=True)
            ]
            return torch.cat([expanded[index][part.start : part.stop] for index, part in self._slices])

        joined = {}
        for name in filter(None, {*names, interface.text_mask if interface.text in names else None}):
            values: list[Any] = [inputs.get(name) for inputs in all_inputs]
            if values[0] is not None and name in interface.lists:
                joined[name] = [values[index][entry] for index, part in self._slices for entry in part]
            elif values[0] is not None:
                joined[name] = tree_map(concatenate, *values)
        return joined


def _padded(interface: DenoiserInterface, all_inputs: Sequence[Inputs]) -> Sequence[Inputs]:
    """Pad the text embeddings to one length. If any of them needs an attention mask, all get one."""
    if (mask_name := interface.text_mask) is None:
        return all_inputs
    lengths = {inputs[interface.text].shape[1] for inputs in all_inputs}
    if len(lengths) == 1 and all(inputs.get(mask_name) is None for inputs in all_inputs):
        return all_inputs
    padded = []
    for inputs in all_inputs:
        text = inputs[interface.text]
        mask = text.new_ones(text.shape[:2]) if inputs.get(mask_name) is None else inputs[mask_name]
        missing = max(lengths) - text.shape[1]
        padded.append(
            inputs | {interface.text: F.pad(text, (0, 0, 0, missing)), mask_name: F.pad(mask.bool(), (0, missing))}
        )
    return padded


def _signature(interface: DenoiserInterface, inputs: Inputs) -> Iterator[Hashable]:
    """Yield what must match for two calls to be batched: the shapes of their tensors, and their other arguments."""
    may_differ = {interface.time, *interface.lists}
    if interface.text_mask:
        may_differ |= {interface.text, interface.text_mask}
    for name, value in inputs.items():
        if name not in may_differ and value is not None:
            first_axis = 1 if name in interface.activations or name in interface.exact else 0
            leaves, _ = tree_flatten(value)
            yield name, *(leaf.shape[first_axis:] if isinstance(leaf, Tensor) else repr(leaf) for leaf in leaves)


class Batcher:
    """Run one model's pending denoiser calls, and batch those that are compatible.

    Args:
        by_branch: Whether the guidance branches are split across ranks.
        after_failure: Called when the denoiser has raised, before anything else runs.
    """

    def __init__(
        self, interface: DenoiserInterface, *, by_branch: bool, after_failure: Callable[[Exception], None]
    ) -> None:
        self._interface = interface
        self._by_branch = by_branch
        self._after_failure = after_failure
        self._batches: dict[Hashable, _Batch] = {}

    def run(self, pending: Sequence[DenoiserCall]) -> None:
        """Run the calls, and set each one's `result` to its prediction or its error."""
        groups: dict[Hashable, list[DenoiserCall]] = defaultdict(list)
        for call in pending:
            signature = frozenset(_signature(self._interface, call.inputs)) if len(pending) > 1 else None
            groups[call.key, call.denoiser, call.pipeline_call.is_reusing, signature].append(call)
        previous = self._batches
        self._batches = {}
        for group in groups.values():
            limit = min(call.max_batch for call in group)
            for start in range(0, len(group), limit):
                members = group[start : start + limit]
                if len(members) == 1 or not self._try_together(members, previous):
                    self._run_separately(members)

    def _try_together(self, members: Sequence[DenoiserCall], previous: dict[Hashable, _Batch]) -> bool:
        """Run several denoiser calls as one batch, and return whether that worked.

        After a failure, the caller runs them one by one to find the call that caused it.
        """
        ids = tuple((id(member.pipeline_call), member.pipeline_call.all_rows) for member in members)
        batch = self._batches[ids] = previous.get(ids) or _Batch(self._interface, members, by_branch=self._by_branch)
        try:
            results = batch.run(members)
        except Exception as error:
            log.warning("a batch of %d images failed, so they run this step one by one: %r", len(members), error)
            self._after_failure(error)
            return False
        for member, result in zip(members, results, strict=True):
            member.result = result
            member.batch_size = len(members)
        return True

    def _run_separately(self, members: Sequence[DenoiserCall]) -> None:
        for member in members:
            try:
                with calls.continuing(member.pipeline_call):
                    member.result = member.forward(member.inputs)
            except Exception as error:
                self._after_failure(error)
                member.result = error
