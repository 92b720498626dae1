"""Writing a published architecture as a diffusers folder that has everything but weights."""

import re
from pathlib import Path

import torch
import transformers
from accelerate import init_empty_weights

from diffloom.families import FAMILIES
from diffloom.families.published.architectures import ARCHITECTURES, INDEX_CHANGES, Networks
from diffloom.families.sana.instruction import usual_instruction
from diffloom.families.shared.seeded import save_tiny_pipeline
from diffloom.io.storage import remove
from diffloom.spec import Network
from diffloom.weights.index import index_in, write_index
from diffloom.weights.networks import tied_keys
from diffloom.weights.seeded import declare_seeded


def save_configs(name: str, folder: Path, networks: Networks | None = None) -> Networks:
    """Write a published architecture as a diffusers folder of configs, and return its networks without weights.

    If `networks` are given, their configs are written in place of the architecture's.
    The tokenizers and the scheduler are those of the family's tiny pipeline.
    """
    family = name.partition("-")[0]
    save_tiny_pipeline(FAMILIES[family], folder)
    index = index_in(folder) | INDEX_CHANGES.get(name, {})
    index.pop("text_encoder_select_layers", None)  # The pipeline's default is the published choice.
    write_index(folder, index)
    if family == "sana":
        _teach_instruction(folder / "tokenizer")
    with init_empty_weights():
        networks = networks or ARCHITECTURES[name]()
    for component, network in networks.items():
        remove(folder / component)
        if hasattr(network, "save_config"):
            network.save_config(folder / component)
        else:
            network.config.save_pretrained(folder / component)
    return networks


def save_seeded(name: str, folder: Path, device: torch.device) -> None:
    """Write an architecture as a model folder whose random weights are generated on `device` when they are loaded."""
    for component, network in save_configs(name, folder).items():
        declare_seeded(folder / component, stored_tensors(network), device)


def stored_tensors(network: Network) -> dict[str, torch.Tensor]:
    """Return the tensors that a network's file would hold."""
    tied = tied_keys(network)
    return {key: tensor for key, tensor in network.state_dict().items() if key not in tied}


def _teach_instruction(folder: Path) -> None:
    """Add the words of Sana's instruction to the tiny tokenizer, so that the instruction has about its real length."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(sorted({*re.findall(r" ?[A-Za-z]+", usual_instruction())}))
    tokenizer.save_pretrained(folder)
