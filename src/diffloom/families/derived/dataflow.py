"""Finding the blocks at which a denoiser can be cut into stages, from the flow of tensors in a trial call.

A stage replaces the other stages' blocks by stand-ins, and receives only those outputs that it needs. That is right
only if a block's effect lies wholly in its outputs, and if the stage knows every block whose output it reads.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from torch import nn

from diffloom.families.derived.recording import ModuleRun, NetworkRun, Recording, Value
from diffloom.spec import Network

_Origins = frozenset[str]


@dataclass(frozen=True)
class BlockFacts:
    """What a trial call has shown of one block."""

    path: str
    outputs: str | tuple[str | None, ...]
    """The key of the argument whose shape its output has, or one for each of several outputs."""
    readers: tuple[str, ...] = ()
    """The later blocks whose inputs depend on its output."""


def find_blocks(recording: Recording, name: str, network: Network) -> list[BlockFacts]:
    """Return a denoiser's blocks in running order, or nothing if cutting it into stages could change its results."""
    calls = [run for run in recording.network_runs if run.name == name]
    runs: dict[str, list[ModuleRun]] = defaultdict(list)
    for run in recording.module_runs:
        if run.network == name:
            runs[run.path].append(run)

    def is_block(path: str) -> bool:
        return _runs_once_in_each(calls, runs[path]) and _is_self_contained(recording, name, path, runs[path])

    paths = sorted(_outermost(network, "", is_block), key=lambda path: runs[path][0].start)
    readers = _readers(recording, calls, [run for path in paths for run in runs[path]], paths[-1]) if paths else None
    if readers is None:
        return []
    position = {path: index for index, path in enumerate(paths)}
    if any(position[reader] < position[path] for path in paths for reader in readers[path]):
        return []
    return [
        BlockFacts(
            path, _output_keys(runs[path]) or "", tuple(sorted(readers[path] - {path}, key=position.__getitem__))
        )
        for path in paths
    ]


def has_like_outputs(recording: Recording, name: str) -> bool:
    """Return whether any of a network's modules has returned two tensors of one shape, which cannot be told apart."""
    runs = (run for run in recording.module_runs if run.network == name)
    shapes = ([output.shape for output in _outputs_of(run) if output] for run in runs)
    return any(len(set(of_run)) < len(of_run) for of_run in shapes)


def _outermost(module: nn.Module, prefix: str, is_block: Callable[[str], bool]) -> Iterator[str]:
    """Yield the paths of the outermost members of module lists that are blocks. A single layer is no block."""
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList | nn.ModuleDict) and any(child.children()) and is_block(prefix + name):
            yield prefix + name
        else:
            yield from _outermost(child, f"{prefix}{name}.", is_block)


def _runs_once_in_each(calls: Sequence[NetworkRun], runs: Sequence[ModuleRun]) -> bool:
    pairs = zip(calls, runs, strict=False)
    return len(runs) == len(calls) and all(call.start <= run.start < run.stop <= call.stop for call, run in pairs)


def _is_self_contained(recording: Recording, name: str, path: str, runs: Sequence[ModuleRun]) -> bool:
    """Return whether only a module itself uses its weights, and it returns tensors like its inputs, left unchanged."""
    users = (
        user
        for (network, owner), users in recording.used_by.items()
        if network == name and _is_within(owner, path)
        for user in users
    )
    if not all(_is_within(user, path) for user in users) or _output_keys(runs) is None:
        return False
    inner_runs = (run for run in recording.module_runs if run.network == name and run.path.startswith(f"{path}."))
    if not all(any(run.start <= inner.start <= run.stop for run in runs) for inner in inner_runs):
        return False
    for run in runs:
        written = {number for operation in recording.operations[run.start : run.stop] for number in operation.writes}
        if any(value.storage in written for value in run.inputs.values()):
            return False
    return True


def _is_within(path: str, block: str) -> bool:
    return f"{path}.".startswith(f"{block}.")


def _outputs_of(run: ModuleRun) -> list[Value | None]:
    return [run.outputs] if isinstance(run.outputs, Value) else run.outputs or []


def _output_keys(runs: Sequence[ModuleRun]) -> str | tuple[str | None, ...] | None:
    """Match each of a module's outputs with an argument that had its shape in every run, or return None."""
    if any(not any(_outputs_of(run)) or len(_outputs_of(run)) != len(_outputs_of(runs[0])) for run in runs):
        return None
    keys: list[str | None] = []
    for outputs in zip(*map(_outputs_of, runs), strict=True):
        matching = [
            key
            for key in runs[0].inputs
            if key not in keys and all(map(_same_shape, (run.inputs.get(key) for run in runs), outputs))
        ]
        if any(outputs) and not matching:
            return None
        keys.append(matching[0] if matching else None)
    return keys[0] if isinstance(runs[0].outputs, Value) else tuple(keys)


def _same_shape(first: Value | None, second: Value | None) -> bool:
    return first is not None and second is not None and first.shape == second.shape


def _readers(
    recording: Recording, calls: Sequence[NetworkRun], runs: Sequence[ModuleRun], last: str
) -> dict[str, set[str]] | None:
    """Return the blocks that read each block's output, directly or through the code between blocks.

    The last block also counts as the reader of what the prediction depends on. Return None if anything else leaves a
    block: an inner tensor, a value that the code between blocks branches on, or a tensor that the pipeline reads.
    """
    readers: dict[str, set[str]] = defaultdict(set)
    origins: dict[int, _Origins] = defaultdict(frozenset)
    inside: dict[int, str] = {}
    """The block that made each storage which is not among its outputs."""
    starts = {run.start: run for run in runs}
    calls_by_stop = {call.stop: call for call in calls}
    in_denoiser = {index for call in calls for index in range(call.start, call.stop)}
    block = None
    for index, operation in enumerate(recording.operations):
        block = block or starts.get(index)
        if any(inside.get(number, block and block.path) != (block and block.path) for number in operation.reads):
            return None
        read = frozenset().union(*(origins[number] for number in operation.reads))
        if block:
            for origin in read:
                readers[origin].add(block.path)
            inside |= dict.fromkeys(operation.writes, block.path)
        elif read and not (operation.writes and index in in_denoiser):
            return None
        else:
            origins |= dict.fromkeys(operation.writes, read)
        if block and block.stop == index + 1:
            for output in filter(None, _outputs_of(block)):
                inside.pop(output.storage, None)
                for origin in origins[output.storage]:  # An input may pass through untouched.
                    readers[origin].add(block.path)
                origins[output.storage] |= {block.path}
            block = None
        if call := calls_by_stop.get(index + 1):
            for number in call.output_storages:
                if number in inside:
                    return None
                for origin in origins.pop(number, ()):
                    readers[origin].add(last)
    return readers
