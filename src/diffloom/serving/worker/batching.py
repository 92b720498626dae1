"""Where the denoiser calls of several stock pipelines meet, and run as one.

Each pipeline call runs in a greenlet. It stops at the denoiser, and goes on when it has its rows of the result.
Greenlets take their turns in a fixed order, so all ranks of a split make the same collectives.
"""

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
from diffloom.runtime.interface import DenoiserInterface, Forward, Inputs


@dataclass(eq=False)
class Turn:
    """One pipeline's request to run the denoiser."""

    denoiser: str
    forward: Forward
    inputs: Inputs
    call: calls.Call
    kind: Hashable = None
    """Turns may share a run if these are equal, and so are their inputs' shapes."""
    max_batch: int = 1
    batch: int = 1
    result: Tensor | Exception | None = None


def meet(denoiser: str, forward: Forward, inputs: Inputs) -> Tensor:
    """Stop this pipeline at the named denoiser, until the engine has run that for all who are waiting."""
    parent, call = greenlet.getcurrent().parent, calls.current()
    assert parent is not None
    assert call is not None
    return parent.switch(Turn(denoiser, forward, inputs, call))


class _Batch:
    """Some turns' rows as those of one call. It lasts while the same pipelines meet, and so does its cached text."""

    def __init__(self, interface: DenoiserInterface, turns: Sequence[Turn], *, by_branch: bool) -> None:
        rows = [range(turn.call.all_rows) for turn in turns]
        self._interface, self._parts = interface, list(enumerate(rows))
        if by_branch:  # A branch then stays on its rank, where the step cache has its features.
            self._parts = [(index, own[row : row + 1]) for row in range(len(rows[0])) for index, own in self._parts]
        owners = [(turns[index].call, row) for index, part in self._parts for row in part]
        names = dict.fromkeys(name for call, _ in owners for name in call.adapters or ())
        scales = {name: [(call.adapters or {}).get(name, [0.0])[0] for call, _ in owners] for name in names}
        self._call = calls.Call(
            adapters=scales, loop=turns[0].call.loop, rows=range(len(owners)), all_rows=len(owners), owners=owners
        )
        self._texts: list[tuple[list[Any], Inputs]] = []
        """The joined texts with the tensors that they came from. Guidance branches that take turns have one each."""

    def run(self, turns: Sequence[Turn]) -> list[Tensor]:
        with calls.continuing(self._call):
            prediction = turns[0].forward(self._join([turn.inputs for turn in turns]))
        pieces = defaultdict(list)
        for (index, _), piece in zip(
            self._parts, prediction.split([len(part) for _, part in self._parts]), strict=True
        ):
            pieces[index].append(piece)
        return [torch.cat(pieces[index]) for index in range(len(turns))]

    def _join(self, given: Sequence[Inputs]) -> Inputs:
        interface = self._interface
        constant = [name for name in (interface.text, *interface.exact) if any(name in each for each in given)]
        sources = [each.get(name) for each in given for name in constant]
        known = [[*map(id, earlier)] for earlier, _ in self._texts]
        if (identity := [*map(id, sources)]) not in known:
            self._texts = [*self._texts[-1:], (sources, self._rows_of(_padded(interface, given), constant))]
            known = [*known[-1:], identity]
        self._call.turn = known.index(identity)
        changing = [
            name for name in (*interface.activations, interface.time, *interface.listed) if name not in constant
        ]
        return given[0] | self._texts[self._call.turn][1] | self._rows_of(given, changing)

    def _rows_of(self, given: Sequence[Inputs], names: Sequence[str]) -> Inputs:
        interface, joined = self._interface, {}
        counts, device = [interface.rows(each) for each in given], given[0][interface.latents][0].device

        def join(*leaves: Any) -> Any:
            if not isinstance(leaves[0], Tensor):
                return leaves[0]
            # A time or condition may be one value for all rows.
            whole = [
                upload(each, device).expand(count, *each.shape[1:]) for each, count in zip(leaves, counts, strict=True)
            ]
            return torch.cat([whole[index][part.start : part.stop] for index, part in self._parts])

        for name in (name for name in {*names, interface.text_mask if interface.text in names else None} if name):
            values = [each.get(name) for each in given]
            if values[0] is not None and name in interface.lists:
                joined[name] = [values[index][row] for index, part in self._parts for row in part]  # type: ignore[index]
            elif values[0] is not None:
                joined[name] = tree_map(join, *values)
        return joined


def _padded(interface: DenoiserInterface, given: Sequence[Inputs]) -> Sequence[Inputs]:
    """Pad the texts to one length, with a mask for each if any needs one."""
    if (mask_name := interface.text_mask) is None:
        return given
    lengths = {each[interface.text].shape[1] for each in given}
    if len(lengths) == 1 and all(each.get(mask_name) is None for each in given):
        return given

    def padded(inputs: Inputs) -> Inputs:
        text, mask = inputs[interface.text], inputs.get(mask_name)
        mask, more = text.new_ones(text.shape[:2]) if mask is None else mask, max(lengths) - text.shape[1]
        return inputs | {interface.text: F.pad(text, (0, 0, 0, more)), mask_name: F.pad(mask.bool(), (0, more))}

    return list(map(padded, given))


def _shapes_of(interface: DenoiserInterface, inputs: Inputs) -> Iterator[Hashable]:
    free = {interface.time, *interface.lists, *((interface.text, interface.text_mask) if interface.text_mask else ())}
    by_row = {*interface.activations, *interface.exact}
    for name, value in inputs.items():
        if name not in free and value is not None:
            leaves, _ = tree_flatten(value)
            yield name, *(each.shape[name in by_row :] if isinstance(each, Tensor) else repr(each) for each in leaves)


class Batcher:
    """Gives each turn its result or its error.

    Args:
        by_branch: Whether ranks divide the guidance branches of a run between them.
        after_failure: Called when a run has raised, before anything else is run.
    """

    def __init__(
        self, interface: DenoiserInterface, *, by_branch: bool, after_failure: Callable[[Exception], None]
    ) -> None:
        self._interface, self._by_branch, self._after_failure = interface, by_branch, after_failure
        self._batches: dict[Hashable, _Batch] = {}

    def run(self, turns: Sequence[Turn]) -> None:
        alike: dict[Hashable, list[Turn]] = defaultdict(list)
        for turn in turns:
            shapes = frozenset(_shapes_of(self._interface, turn.inputs)) if len(turns) > 1 else None
            alike[turn.kind, turn.call.is_reusing, shapes].append(turn)
        earlier, self._batches = self._batches, {}
        for members in alike.values():
            most = min(each.max_batch for each in members)
            for group in (members[start : start + most] for start in range(0, len(members), most)):
                if len(group) == 1 or not self._run_together(group, earlier):
                    for turn in group:
                        self._run_alone(turn)

    def _run_together(self, turns: Sequence[Turn], earlier: dict[Hashable, _Batch]) -> bool:
        """If that fails, running them apart shows whose fault it was."""
        key = tuple((id(turn.call), turn.call.all_rows) for turn in turns)
        batch = self._batches[key] = earlier.get(key) or _Batch(self._interface, turns, by_branch=self._by_branch)
        try:
            results = batch.run(turns)
        except Exception as error:
            log.warning("%d images could not share a step, so they take it one by one: %r", len(turns), error)
            self._after_failure(error)
            return False
        for turn, result in zip(turns, results, strict=True):
            turn.result, turn.batch = result, len(turns)
        return True

    def _run_alone(self, turn: Turn) -> None:
        try:
            with calls.continuing(turn.call):
                turn.result = turn.forward(turn.inputs)
        except Exception as error:
            self._after_failure(error)
            turn.result = error
