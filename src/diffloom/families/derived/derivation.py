"""Deriving the facts about a model from trial calls of its stock pipeline."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from diffloom.errors import InputError
from diffloom.families.derived.dataflow import find_blocks, has_like_outputs
from diffloom.families.derived.facts import DenoiserFacts, Facts, NetworkFacts, TextFacts
from diffloom.families.derived.interface import named_inputs, stock_interface
from diffloom.families.derived.outputs import FPS_ARGUMENTS, STEPS, Trial, decoding_of, first_trial, output_facts
from diffloom.families.derived.recording import NetworkRun, Recording
from diffloom.families.derived.trial import FOR_TWO_STEPS, PROMPT, HollowModel, StopTrial
from diffloom.runtime.wrapping import wrapped
from diffloom.spec import Inputs, Network
from diffloom.weights.networks import shapes_of, tied_keys
from diffloom.weights.processors import tokenizer_in

_USUAL_DENOISERS = "transformer", "unet"
_SETTINGS = (
    "num_inference_steps",
    "num_frames",
    "guidance_scale",
    "true_cfg_scale",
    "guidance_scale_2",
    "guidance_rescale",
    "negative_prompt",
    FOR_TWO_STEPS,
    *FPS_ARGUMENTS,
)


def derive(model: HollowModel) -> Facts:
    """Derive all facts about a model. Any exception means that its pipeline cannot generate from a prompt alone."""
    trial = first_trial(model)
    denoiser = _denoiser_name(model, trial.recording)
    output, steps = output_facts(model, trial, denoiser)
    defaults = {name: model.defaults[name] for name in _SETTINGS if name in model.defaults}
    numbers = {name: value if isinstance(value, int | float) else None for name, value in defaults.items()}
    decoding = decoding_of(trial)
    return Facts(
        conventions=trial.conventions,
        defaults=numbers,
        steps=steps,
        per_step_arguments=tuple(model.per_step_arguments),
        networks={name: _network_facts(trial.recording, name, network) for name, network in model.networks.items()},
        text_encoders=_text_facts(model, trial, denoiser),
        autoencoder=decoding.name if decoding else None,
        denoiser=_denoiser_facts(model, trial, denoiser),
        output=output,
    )


def _is_from_transformers(network: Network) -> bool:
    return hasattr(network, "config_class")


def _denoiser_name(model: HollowModel, recording: Recording) -> str:
    """Return the network that runs at every step. Of several, it is the usually named one, or else the last."""
    runs = [run.name for run in recording.network_runs if run.method == "forward"]
    counts = Counter(runs)
    repeated = [name for name in runs if counts[name] >= STEPS - 1 and not _is_from_transformers(model.networks[name])]
    usual = [name for name in _USUAL_DENOISERS if name in repeated]
    every_step = [name for name in repeated if counts[name] >= STEPS]
    if not (usual or every_step):
        raise InputError("none of its networks runs at every step")
    return usual[0] if usual else every_step[-1]


def _network_facts(recording: Recording, name: str, network: Network) -> NetworkFacts:
    used = set(recording.used[name])
    tied = {key.removesuffix(".weight"): shared.removesuffix(".weight") for key, shared in tied_keys(network).items()}
    used |= {tied[path] for path in used & tied.keys()}

    def unread(module: nn.Module, prefix: str) -> Iterator[str]:
        """Yield the unused parts of a network, such as a vision tower. Lists hold experts, of which any may run."""
        for child_name, child in module.named_children():
            path = prefix + child_name
            if not any(f"{other}.".startswith(f"{path}.") for other in used):
                yield from [path] if any(True for _ in child.parameters()) else []
            elif not isinstance(child, nn.ModuleList):
                yield from unread(child, f"{path}.")

    return NetworkFacts(
        runs_through_entries=name not in recording.used_outside_entries,
        read_directly=tuple(sorted(recording.read_directly[name])),
        unread=tuple(unread(network, "")) if _is_from_transformers(network) and used else (),
    )


def _text_facts(model: HollowModel, trial: Trial, denoiser: str) -> dict[str, TextFacts]:
    """Find each text encoder's tokenizer, as the one that last read the prompt before the encoder ran."""
    encoders = [
        name
        for name, network in model.networks.items()
        if trial.recording.used[name] and getattr(network, "main_input_name", None) == "input_ids"
    ]
    readings: list[TextFacts] = []
    found: dict[str, TextFacts] = {}

    def latest() -> TextFacts:
        # A pipeline may tokenize the prompt again without a limit, to warn of what it has cut off.
        limited = [facts for facts in readings if facts.room and facts.tokenizer == readings[-1].tokenizer]
        return (limited or readings)[-1]

    def watch(name: str, method: str, run: Callable[[], Any], *_: object) -> Any:
        if readings and name in encoders:
            found.setdefault(name, latest())
        if name == denoiser:
            raise StopTrial
        return run()

    with _reading_prompts(model, readings.append), suppress(StopTrial):
        model.call(model.arguments(trial.conventions, trial.size, trial.asked_frames, STEPS), watch)
    if not (encoders and readings):
        raise InputError("none of its networks encodes the prompt")
    return {name: found.get(name) or latest() for name in encoders}  # A pipeline may run an encoder layer by layer.


@contextmanager
def _reading_prompts(model: HollowModel, report: Callable[[TextFacts], None]) -> Iterator[None]:
    """Report each tokenizer that reads the trial's prompt within this context, with the room that it leaves for it."""

    def encode(name: str, tokenizer: Any, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        texts = tree_leaves(args[0] if args else kwargs.get("text"))
        if text := next((text for text in texts if isinstance(text, str) and PROMPT in text), None):
            is_cut = kwargs.get("max_length") and "do_not" not in str(kwargs.get("truncation_strategy")).lower()
            whole = len(stock(text, add_special_tokens=kwargs.get("add_special_tokens", True))["input_ids"])
            around = whole - len(stock(PROMPT, add_special_tokens=False)["input_ids"])
            report(TextFacts(name, kwargs["max_length"] - around if is_cut else None))
        return stock(*args, **kwargs)

    with ExitStack() as stack:
        for name, helper in model.helpers.items():
            if hasattr(tokenizer := tokenizer_in(helper), "_encode_plus"):
                stack.enter_context(wrapped(tokenizer, "_encode_plus", functools.partial(encode, name, tokenizer)))
        yield


def _denoiser_facts(model: HollowModel, trial: Trial, name: str) -> DenoiserFacts:
    network = model.networks[name]
    runs = [run for run in trial.recording.network_runs if run.name == name]
    inputs = named_inputs(network, runs[0].args, runs[0].kwargs)
    latents = next(key for key, value in inputs.items() if any(map(torch.is_tensor, tree_leaves(value))))
    recording = _with_second_size(model, trial) if has_like_outputs(trial.recording, name) else trial.recording
    blocks = find_blocks(recording, name, network)
    # A network that is built alike, such as a second expert, is a denoiser too, unless it is seen to be used otherwise.
    twins = [
        other
        for other, twin in model.networks.items()
        if other != name and type(twin) is type(network) and shapes_of(twin) == shapes_of(network)
        if not trial.recording.used[other] or find_blocks(recording, other, twin) == blocks
    ]
    calls = sum(run.name in (name, *twins) for run in trial.recording.network_runs)
    return DenoiserFacts(
        names=(name, *twins),
        latents=latents,
        branches="calls" if calls >= 2 * STEPS else "batch",
        by_entry=_arguments_by_entry(model, trial, runs[0], latents),
        blocks=tuple(blocks),
    )


def _with_second_size(model: HollowModel, trial: Trial) -> Recording:
    """Record the trial call and a wider one, since the text may happen to have as many tokens as the image in one."""
    recording = Recording(model.networks)
    width, height = trial.size
    try:
        with recording.watching():
            for size in ((width, height), (2 * width, height)):
                model.call(model.arguments(trial.conventions, size, trial.asked_frames, STEPS), recording.watch)
    except Exception:
        return trial.recording
    return recording


def _arguments_by_entry(
    model: HollowModel, trial: Trial, single: NetworkRun, latents: str
) -> tuple[tuple[str, ...], tuple[str, ...]] | None:
    """Find the denoiser's arguments that double with a second prompt. Return None if a batch cannot be divided."""
    denoiser = model.networks[single.name]
    one = named_inputs(denoiser, single.args, single.kwargs)
    found = []

    def watch(name: str, method: str, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        if name != single.name:
            return run()
        two = named_inputs(denoiser, args, kwargs)
        by_entry = _doubled(one, two, latents)
        by_rows = stock_interface(latents, "batch", by_entry).predict_row_by_row(lambda part: denoiser(**part), two)
        if _shapes_in(by_rows) == _shapes_in(run()):
            found.append(by_entry)
        raise StopTrial

    arguments = model.arguments(trial.conventions, trial.size, trial.asked_frames, STEPS)
    with suppress(Exception, StopTrial):
        model.call(arguments | {"prompt": [PROMPT] * 2}, watch)
    return found[0] if found else None


def _shapes_in(value: object) -> list[Any]:
    return tree_leaves(tree_map_only(Tensor, lambda tensor: str(tuple(tensor.shape)), value))


def _doubled(one: Inputs, two: Inputs, latents: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the tensors and the lists that have an item for each batch entry. Raise if any other argument differs."""
    rows = len(one[latents])
    tensors = []
    lists = []
    for name, value in one.items():
        twice = tree_map_only(
            Tensor,
            lambda tensor: (
                tensor.new_empty(2 * len(tensor), *tensor.shape[1:]) if tensor.shape[:1] == (rows,) else tensor
            ),
            value,
        )
        if _shapes_in(value) == _shapes_in(two[name]):
            continue
        if isinstance(value, list) and len(value) == rows and len(two[name]) == 2 * rows:
            lists.append(name)
        elif _shapes_in(twice) == _shapes_in(two[name]):
            tensors.append(name)
        else:
            raise ValueError(f"{name} changes with the batch in another way")
    if latents not in tensors:
        raise ValueError("the latents are not a batch")
    return tuple(tensors), tuple(lists)
