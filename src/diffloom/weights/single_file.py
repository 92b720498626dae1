"""Single-file checkpoints, converted once by diffusers into a stock folder in the cache."""

import shutil
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from safetensors.torch import load_file
from torch import Tensor

from diffloom.core import hub
from diffloom.core.errors import InputError, describe, some_of
from diffloom.core.logs import log
from diffloom.core.storage import atomically, cache_folder, key_of, read_json, remembered_sha256, remove, write_json
from diffloom.weights.files import read_header, stored_variants, write_weights

INDEX_NAME = "model_index.json"


@dataclass(frozen=True)
class SingleFileLayout:
    components: Collection[str]
    """Any other is left out, as it is by diffusers."""
    prefixes: Mapping[str, tuple[str, ...]]
    """How the keys of each component but the denoiser start."""
    settings: Mapping[str, Any]
    """For the pipeline that lacks the others."""


Recognise = Callable[[dict[str, Any]], SingleFileLayout]
"""Given a model's index, it refuses a model that is not supported."""


def converted_folder(path: Path, base: str | None, recognise: Recognise) -> Path:
    """`base` gives the configs, the tokenizers and any component that the file lacks."""
    keys = read_header(path).shapes
    if any("lora" in key for key in keys):
        raise InputError(f"{path} is an adapter, not a model; give it with --lora")
    if any(key.endswith(("scale_weight", "weight_scale", ".absmax")) for key in keys):
        raise InputError(f"{path} holds quantized weights, which diffloom cannot read; use the original model")
    checkpoint = load_file(path)
    base = base or _usual_base(checkpoint)
    try:
        configs = hub.local_path(base) or hub.fetch_configs(base)
    except InputError as error:
        raise InputError(f"{path} needs its base model's configs, but {error}; or name one with --base") from None
    index = read_json(configs / INDEX_NAME)
    layout = recognise(index)
    left_out = [name for name, entry in index.items() if isinstance(entry, list) and name not in layout.components]
    index |= {name: [None, None] for name in left_out} | dict(layout.settings)
    settings = [read_json(each) for each in sorted(configs.glob("*/*config.json"))]
    folder = cache_folder() / "converted-v1" / key_of(remembered_sha256(path), str(configs.resolve()), settings)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not all(each.exists() for each in folder.glob("*/*")):  # A linked file of the base has gone.
            remove(folder)
        if not folder.exists():
            log.info("converting %s, once, with the configs of %s", path, base)
            with atomically(folder) as partial:
                _Conversion(path, checkpoint, base, configs, index, layout).write(partial)
    return folder


def _usual_base(checkpoint: dict[str, Tensor]) -> str:
    from diffusers.loaders.single_file_utils import fetch_diffusers_config

    return fetch_diffusers_config(checkpoint)["pretrained_model_name_or_path"]


@dataclass(repr=False)
class _Conversion:
    _path: Path
    _checkpoint: dict[str, Tensor]
    _base: str
    _configs: Path
    _index: dict[str, Any]
    _layout: SingleFileLayout

    def write(self, folder: Path) -> None:
        write_json(folder / INDEX_NAME, self._index)
        names = [name for name, entry in self._index.items() if isinstance(entry, list) and entry and all(entry)]
        networks = [name for name in names if (self._configs / name / "config.json").exists()]
        for name in names:
            (folder / name).mkdir()
            for file in (self._configs / name).glob("config.json" if name in networks else "[!.]*"):
                shutil.copyfile(file, folder / name / file.name)
        self._mark_objective(folder / "scheduler" / "scheduler_config.json")
        lacking = [name for name in networks if not self._convert(name, folder / name)]
        if lacking:
            log.info("%s has no %s; using that of %s", self._path, ", ".join(lacking), self._base)
            others = [name for name, entry in self._index.items() if isinstance(entry, list) and name not in lacking]
            source = hub.local_path(self._base) or hub.fetch_pipeline(self._base, None, None, others)
            for name in lacking:
                if not stored_variants(source / name):
                    raise InputError(f"neither {self._path} nor {self._base} has a {name}; give a --base that does")
                for file in (source / name).glob("*.safetensors*"):
                    (folder / name / file.name).symlink_to(file.resolve())

    def _mark_objective(self, config: Path) -> None:
        """Trainers mark v-prediction and a zero terminal SNR with empty tensors."""
        marks: dict[str, Any] = {
            "v_pred": {"prediction_type": "v_prediction"},
            "ztsnr": {"rescale_betas_zero_snr": True},
        }
        for key in marks.keys() & self._checkpoint.keys():
            write_json(config, read_json(config) | marks[key])

    def _convert(self, name: str, folder: Path) -> bool:
        from diffusers import pipelines
        from diffusers.loaders.single_file import load_single_file_sub_model
        from diffusers.loaders.single_file_utils import SingleFileComponentError

        own = [
            tensor for key, tensor in self._checkpoint.items() if key.startswith(self._layout.prefixes.get(name, ""))
        ]
        if not own:
            return False
        usual = Counter(tensor.dtype for tensor in own if tensor.is_floating_point()).most_common(1)
        dtype = usual[0][0] if usual and usual[0][0].itemsize > 1 else torch.bfloat16
        library, class_name = self._index[name]
        if library not in ("diffusers", "transformers"):
            raise InputError(f"the {name} of {self._base} is not a stock component; give another --base")
        try:
            network = load_single_file_sub_model(
                library,
                class_name,
                name,
                dict(self._checkpoint),
                pipelines,
                False,
                str(self._configs),
                torch_dtype=dtype,
            )
        except SingleFileComponentError as error:
            if name in self._layout.prefixes:
                return False
            raise self._mismatch(name, "the file has no such weights") from error
        except (KeyError, ValueError, RuntimeError, IndexError) as error:
            raise self._mismatch(name, describe(error)[:300]) from error
        state = network.state_dict()
        if empty := [key for key, tensor in state.items() if tensor.is_meta]:
            raise self._mismatch(name, f"the file lacks {some_of(empty)}")
        write_weights(folder, library, ((key, tensor.clone()) for key, tensor in state.items()))
        return True

    def _mismatch(self, name: str, detail: str) -> InputError:
        return InputError(
            f"{self._path} does not fit the {name} of {self._base} ({detail}); name its base model with --base"
        )
