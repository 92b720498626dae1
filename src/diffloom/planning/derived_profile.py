"""The sizes and operation counts of a model that has no family, found by a trial call at the job's size."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from diffloom.assembly.arguments import runs_both_branches, with_defaults
from diffloom.assembly.model import Model
from diffloom.errors import InputError, describe
from diffloom.families.derived.outputs import STEPS
from diffloom.families.derived.spec import DerivedSpec
from diffloom.families.derived.trial import HollowModel, StopTrial
from diffloom.planning.profile import ModelProfile
from diffloom.planning.tracing import Trace, count
from diffloom.runtime.wrapping import wrapped
from diffloom.spec import Network, Sampling


def profile_of(model: Model, given: Mapping[str, object] | None = None) -> ModelProfile:
    """Return the profile of a model, with or without a family."""
    return DerivedProfile(model, given) if model.family.is_derived else ModelProfile(model, given)


class DerivedProfile(ModelProfile):
    """A profile that traces each network as the stock pipeline calls it."""

    family: DerivedSpec

    def __init__(self, model: Model, given: Mapping[str, object] | None = None) -> None:
        super().__init__(model, given)
        self._traces = functools.cache(self._trace_call)
        self._encodings: dict[str, Trace] = {}

    def _trace_call(self, size: tuple[int, int], frames: int | None, in_tiles: bool) -> dict[str, Trace]:
        """Trace the first run of each network in a call of this size."""
        hollow = self.family.hollow()
        if in_tiles:  # Tiling stays on, so it gets a model of its own.
            hollow = HollowModel(self.model.source, self.model.pipeline_class())
            self.model.require_tiling()
            hollow.networks[self.vae].enable_tiling()
        traces: dict[str, Trace] = {}

        def watch(name: str, method: str, run: Callable[[], Any], *_: object) -> Any:
            if name in traces or method == "encode":
                return run()
            if name == self.vae:
                traces[name] = _count_decoding(hollow.networks[name], run)
                raise StopTrial
            traces[name], result = count(hollow.networks[name], run)
            return result

        try:
            with suppress(StopTrial):
                hollow.call(hollow.arguments(self.family.facts.conventions, size, frames, STEPS), watch)
        except (ValueError, RuntimeError) as error:
            raise InputError.about(
                "{title} cannot generate at {size[0]}x{size[1]} ({cause}); give another $size",
                title=self.family.title,
                size=size,
                cause=describe(error)[:200],
            ) from None
        self._encodings = traces
        return traces

    def encoding(self, name: str) -> Trace:
        """Return the text encoder's counts from any call, since they do not depend on the size."""
        return self._encodings.get(name, Trace())

    def denoising(
        self, width: int, height: int, references: tuple[tuple[int, int], ...] = (), frames: int | None = None
    ) -> Trace:
        traced = self._traces((width, height), frames, False)[self.family.denoiser.name]
        usual = with_defaults(self.model, Sampling(width, height, frames=frames, fps=self.model.latent_space.fps))
        if self.family.denoiser.interface.branches == "calls" or not runs_both_branches(self.model, usual):
            return traced
        # The planner multiplies by the batch entries, of which that call had two.
        halves: Any = {name: _halved(value) for name, value in vars(traced).items()}
        return replace(traced, **halves)

    def decoding(self, width: int, height: int, in_tiles: bool, frames: int | None = None) -> Trace:
        return self._traces((width, height), frames, in_tiles).get(self.vae, Trace())

    def decoding_work(self, width: int, height: int, frames: int | None) -> float:
        return self.decoding(width, height, False, frames).total_work


def _count_decoding(vae: Network, run: Callable[[], Any]) -> Trace:
    """Trace a decoding. A decoder that runs on hundreds of tiles is traced only once for each shape of tile."""
    tiles: dict[torch.Size, tuple[Trace, Any]] = {}
    repeats: list[Trace] = []

    def decode_tile(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1:  # It may keep state between its calls.
            return forward(*args, **kwargs)
        if args[0].shape not in tiles:
            tile, result = count(vae.decoder, functools.partial(forward, *args))
            tiles[args[0].shape] = tile, result
            return result
        tile, result = tiles[args[0].shape]
        repeats.append(tile)
        return tree_map_only(Tensor, torch.empty_like, result)

    with wrapped(vae.decoder, "forward", decode_tile) if hasattr(vae, "decoder") else nullcontext():
        whole, _ = count(vae, run)
    whole.attention_work += sum(tile.total_work for tile in repeats)
    whole.peak += max((tile.peak for tile in repeats), default=0)
    return whole


def _halved(value: int | Counter[str]) -> int | Counter[str]:
    return value // 2 if isinstance(value, int) else Counter({key: count // 2 for key, count in value.items()})
