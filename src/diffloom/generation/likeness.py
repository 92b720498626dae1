"""`--like`: the options that draw a picture again, from its record. This imports no torch."""

import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffloom.data.adapter_folder import AdapterFolder, UnknownAdapterError
from diffloom.data.prompt_syntax import adapter_marks
from diffloom.errors import InputError
from diffloom.io.clips import is_clip
from diffloom.io.logs import log
from diffloom.io.pictures import RECORD_VERSION, changed_files, read_record
from diffloom.io.saved_adapters import ADAPTER_NAME, adapter_name, is_run, saved_adapters
from diffloom.io.storage import remembered_sha256

# The device, split and engine belong to a machine, and change a picture by rounding only.
_SAME_NAMES = (
    *("model", "revision", "variant", "base", "vae", "dtype", "quantize", "quantize_text", "step_cache", "vae_tiling"),
    *("seed", "negative", "steps", "guidance", "true_cfg", "guidance_rescale", "strength"),
    *("scheduler", "spacing", "shift", "clip_skip", "prompt_syntax", "frames", "fps", "guidance_2"),
)
_OF_ONE_MODEL = "revision", "variant", "base"
_INPUTS = "image", "mask", "reference", "control", "last_image"


@dataclass(frozen=True)
class Likeness:
    path: str
    record: dict[str, Any]

    @classmethod
    def read(cls, path: str) -> "Likeness":
        if not (Path(path).is_file() or is_clip(Path(path))) or not Path(path).exists():
            raise InputError(f"the picture {path} does not exist; give a picture or a clip that diffloom drew")
        if (record := read_record(Path(path))) is None:
            raise InputError(
                f"{path} has no record of how diffloom drew it; "
                "editors and websites drop the record, so give the original file"
            )
        if record.get("version") != RECORD_VERSION:
            raise InputError(f"{path} has a record of version {record.get('version')}; upgrade diffloom")
        return cls(path, record)

    def options(self, given: Mapping[str, object]) -> dict[str, Any]:
        """Return the recorded settings that are not `given` on the command line, by its parameters' names."""
        try:
            found = self._options(given)
        except (TypeError, KeyError, ValueError, AttributeError):
            raise InputError(f"the record in {self.path} is damaged; give the picture's settings as options") from None
        model = str(found.get("model", ""))
        is_local = model and os.path.exists(os.path.expanduser(model))  # noqa: PTH110, PTH111
        if "model" not in given and not (is_local or re.fullmatch(r"starter(-video)?|[\w.-]+/[\w.-]+", model)):
            raise InputError(f"{self.path} does not name a model that is on this machine ({model!r}); give MODEL")
        return {name: value for name, value in found.items() if name not in given}

    def _options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        record = self.record
        found = {name: record.get(name) for name in _SAME_NAMES}
        found["size"] = record.get("asked_size", "{width}x{height}".format(**record) if "width" in record else None)
        if hires := record.get("hires"):
            if hires.get("cropped"):
                log.warning("%s was cropped after it was drawn, and this picture will be whole", self.path)
            steps = f":{hires['steps']}" * (hires["steps"] != record["steps"])
            found["hires"] = None if given.keys() & _INPUTS else "{scale}:{strength}".format(**hires) + steps
        found["variation"] = record.get("variation") and "{seed}:{strength:f}".format(**record["variation"])
        found |= {"only_masked": "padding" in record, "padding": record.get("padding")}
        found["part"] = [f"{name}={file}" for name, file in record.get("parts", {}).items()]
        found["embedding"] = [f"{file}:{word}" if word else file for file, word in record.get("embeddings", ())]
        found |= {name: record.get(f"{name}s") for name in ("controlnet", "control_scale", "control_mode")}
        for role in _INPUTS:
            paths = [each["path"] for each in record.get("inputs", ()) if each["role"] == role]
            if role not in given and any(
                re.fullmatch(r"(last )?image|mask|(image|control) \d+", each) and not Path(each).exists()
                for each in paths
            ):
                raise InputError(
                    f"{self.path} was drawn from a file that was sent to a server; "
                    f"give that file as --{role.replace('_', '-')}"
                )
            found[role] = paths if role in ("reference", "control") else next(iter(paths), None)
        varied = {word.partition("=")[0].strip() for word in given.get("vary", ())}
        found |= self._adapters(given) | ({"lora": []} if "lora" in varied else {})
        if "guidance" in {*given, *varied}:  # The second expert's follows it, unless that is given too.
            found["guidance_2"] = None
        found |= {} if "prompt_file" in given else {"prompts": [record["prompt"]]}
        if given.get("model", found["model"]) != found["model"]:
            found |= dict.fromkeys(_OF_ONE_MODEL)
        if given.keys() & _INPUTS:  # Another task's pipeline may lack these, and they were off.
            found |= {name: None for name, off in (("guidance_rescale", 0), ("true_cfg", 1)) if found[name] == off}
        return {
            name: value for name, value in found.items() if value is not None and value is not False and value != []
        }

    def _adapters(self, given: Mapping[str, object]) -> dict[str, Any]:
        record = self.record
        if step := record.get("training_step"):
            return {
                "lora": [f"{os.path.normpath(Path(self.path, '..', '..'))}@{step}"] * bool(record.get("adapters", True))
            }
        marks = adapter_marks(record["prompt"]) if record.get("prompt_syntax") == "a1111" else ()
        marked, adapters = {mark.path for mark in marks}, record.get("adapters", ())
        # Those that the prompt names would otherwise count twice. Older records do not say which they are.
        named = [
            each
            for each in adapters
            if each.get("in_prompt") or (marked & {adapter_name(each["path"]), Path(each["path"]).stem})
        ]
        named = named if marks else []
        if any(each.keys() & {"networks", "rank"} for each in adapters if each not in named):
            raise InputError(
                f"{self.path} used only part of an adapter; "
                "give the same <lora:...> mark in the prompt, with --prompt-syntax a1111"
            )
        digests = dict(enumerate(record.get("identities", {}).get("adapters", ())))
        chosen = [
            f"{self._file_of(each['path'], digests.get(index), given)}:{each['scale']}"
            + (f"@{each['expert']}" if "expert" in each else "")
            for index, each in enumerate(adapters)
            if each not in named and "lora" not in given
        ]
        paths = [Path(os.path.expanduser(each["path"])) for each in named]  # noqa: PTH111
        folders = [path.parents[_depth(path, marked)] for path in paths if path.exists()]
        return {"lora": chosen, "loras": os.path.commonpath(folders) or "." if folders else None}

    def _file_of(self, recorded: str, digest: str | None, given: Mapping[str, Any]) -> str:
        """Find the adapter that a record names. A server records only its name, and a run may have gone on since."""
        if given.get("model", "").startswith(("http://", "https://")):
            return recorded
        path = Path(os.path.expanduser(recorded))  # noqa: PTH111
        if not path.exists() and given.get("loras"):
            with suppress(UnknownAdapterError):  # It may be a Hub id.
                path = AdapterFolder(given["loras"]).find(recorded)[1]
        if not path.exists() and "/" not in recorded:
            raise InputError(
                f"{self.path} was drawn with the adapter {recorded!r}; give a folder that has it with --loras"
            )
        if run := next(filter(is_run, (path, path.parent, path.parent.parent)), None):
            saved = [path / ADAPTER_NAME if path.is_dir() else path, *reversed(saved_adapters(run).values())]
            same = (each for each in saved if each.is_file() and remembered_sha256(each) == digest)
            if (found := next(same, saved[0])) != saved[0]:
                return str(found)
        return str(path) if path.exists() else recorded

    def switched_adapters(self, given: Collection[str]) -> int | None:
        """Count the last `--lora`s that ran beside the layers, which rounds otherwise than folding them in."""
        count = self.record.get("switched_adapters")
        return count if isinstance(count, int) and not {"lora", "vary"} & {*given} else None

    def warn_of_changes(self, record: Mapping[str, object]) -> None:
        for change in changed_files(self.record, record):
            log.warning("%s has changed since %s was drawn, so this picture will differ", change, self.path)


def _depth(path: Path, marked: Collection[str]) -> int:
    """Count the folders in the name by which a prompt chose this file, such as one in `faces/ink`."""
    place = path.as_posix().removesuffix(".safetensors")
    return max((name.count("/") for name in marked if place.endswith(f"/{name}")), default=0)
