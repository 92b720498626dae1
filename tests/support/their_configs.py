"""Writing and reading the configs of other trainers."""

import json

import yaml

from diffloom.assembly.model import Model
from diffloom.options import ModelChoice
from diffloom.training.adapters import RunAdapters
from diffloom.training.request import read_train_request
from diffloom.training.resolution import resolve
from diffloom.training.trainable import trained_networks

LORA = {"network_module": "networks.lora"}
FLUX = {"network_module": "networks.lora_flux", "model_prediction_type": "raw"}
MUSUBI = {"dit": "model", "network_module": "networks.lora_qwen_image"}


def toml(path, options):
    path.write_text("".join(f"{key} = {json.dumps(value, default=str)}\n" for key, value in options.items()))
    return path


def job(path, **process):
    content = {"job": "extension", "config": {"name": "fox", "process": [{"type": "sd_trainer"} | process]}}
    path.write_text(yaml.safe_dump(json.loads(json.dumps(content, default=str))))
    return path


def order_of(path, **overrides):
    return read_train_request(path, ModelChoice(""), None, None, overrides)


def adapted(path, folder):
    """The rank of each layer that a config adapts in a model."""
    model = Model.open(ModelChoice(str(folder)))
    settings = resolve(order_of(path).settings, model, "fp32", 1)
    RunAdapters(networks := trained_networks(model, settings), model, settings, ["result"])
    parameters = (pair for name, each in networks.items() for pair in each.named_parameters(name))
    return {name.partition(".adapters")[0]: each.shape[1] for name, each in parameters if name.endswith("lora_B")}
