"""Detecting whether a single-file checkpoint needs v-prediction or a zero terminal SNR."""

import re
from pathlib import Path
from typing import Any

from diffloom.errors import InputError
from diffloom.io.storage import read_json
from diffloom.io.text import read_text
from diffloom.weights.loose import LooseFile

EPSILON = "epsilon"
V_PREDICTION = "v_prediction"
_TYPE = "prediction_type"
_ZERO_SNR = "rescale_betas_zero_snr"
# Trainers flag each of these scheduler settings with an empty tensor of this name.
_FLAG_TENSORS: dict[str, tuple[str, Any]] = {"v_pred": (_TYPE, V_PREDICTION), "ztsnr": (_ZERO_SNR, True)}
# The header keys of Stability AI's model spec, ComfyUI and kohya. The first that is present decides.
_HEADER_KEYS = "modelspec.prediction_type", "modelspec.predict_key", "ss_v_parameterization"
_IN_HEADERS = {
    **dict.fromkeys(("v", "v_prediction", "v-prediction", "v_pred", "true"), V_PREDICTION),
    **dict.fromkeys(("epsilon", "eps", "false"), EPSILON),
}
_ARCHITECTURES = {"-768-v": V_PREDICTION, "-v2-512": EPSILON}
# Patterns in the original code's YAML configs, in order. That code predicts epsilon unless told otherwise.
_IN_YAML = {
    r"parameterization\s*:\s*[\"']?v\b|\.VScaling\b": V_PREDICTION,
    r"parameterization\s*:\s*[\"']?eps\b|\.EpsScaling\b|\.LatentDiffusion\b": EPSILON,
}
_LONGEST_YAML = 1 << 20


def declared_prediction(file: LooseFile) -> str | None:
    """Return the prediction type that a checkpoint declares: by its keys, a YAML file beside it, or else its header."""
    if "v_pred" in file.shapes:
        return V_PREDICTION
    config = _config_beside(file.path)
    header = file.header.metadata
    architecture = header.get("modelspec.architecture", "")
    found = [
        *(kind for pattern, kind in _IN_YAML.items() if re.search(pattern, config)),
        *(_IN_HEADERS.get(header.get(key, "").lower()) for key in _HEADER_KEYS),
        *(kind for ending, kind in _ARCHITECTURES.items() if architecture.endswith(ending)),
    ]
    return next(filter(None, found), None)


def _config_beside(path: Path) -> str:
    """Return the text of the YAML config that A1111 would read for a checkpoint, without its comments."""
    for config in (path.with_suffix(".yaml"), path.with_suffix(".yml")):
        if config.is_file():
            return re.sub(r"#.*", "", read_text(config, _LONGEST_YAML))
    return ""


def scheduler_changes(file: LooseFile, scheduler_config: Path) -> dict[str, Any]:
    """Return the changes to the base model's scheduler config that a checkpoint's keys or header call for."""
    if any(key.startswith("edm_vpred.") for key in file.shapes):
        raise InputError(f"{file.path} has a continuous EDM schedule, which diffloom lacks; use another checkpoint")
    changes = dict(change for flag, change in _FLAG_TENSORS.items() if flag in file.shapes)
    config = read_json(scheduler_config) if scheduler_config.is_file() else {}
    usual = config.get(_TYPE, EPSILON)
    if "beta_start" not in config or usual not in (EPSILON, V_PREDICTION):  # A flow model's header may say anything.
        return changes
    declared = declared_prediction(file)
    if declared not in (None, usual):
        changes[_TYPE] = declared
    if file.header.metadata.get("ss_zero_terminal_snr", "").lower() == "true" and declared == V_PREDICTION:
        changes[_ZERO_SNR] = True
    return changes
