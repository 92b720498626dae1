"""`--like`: the options that draw an image again, from its record. This imports no torch."""

import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from diffloom.data.adapter_folder import AdapterFolder, UnknownAdapterError
from diffloom.errors import InputError
from diffloom.generation.request import Request
from diffloom.interop.a1111.prompt_syntax import lora_tags
from diffloom.interop.a1111.samplers import OWN_STEPS, parse_scheduler
from diffloom.io.adapter_choice import AdapterChoice, Portion
from diffloom.io.logs import log
from diffloom.io.saved_adapters import ADAPTER_NAME, adapter_name, is_run, saved_adapters
from diffloom.io.storage import remembered_sha256
from diffloom.media.encoding import read_record
from diffloom.media.records import RECORD_VERSION, changed_files, with_folders
from diffloom.media.videos import is_video_file
from diffloom.options import LoadOptions, parse_size

# The device, split and engine belong to a machine, and change an image by rounding only.
_SAME_NAMES = (
    *("model", "revision", "variant", "base", "vae", "dtype", "quantize", "quantize_text", "step_cache", "vae_tiling"),
    *("seed", "negative", "steps", "guidance", "true_cfg", "guidance_rescale", "strength", "opaque"),
    *("scheduler", "spacing", "shift", "preset", "clip_skip", "prompt_syntax", "truncate"),
    *("frames", "fps", "guidance_2"),
)
_OF_ONE_MODEL = "revision", "variant", "base"
_INPUTS = "image", "mask", "reference", "control", "last_image"
_OPTIONS_OF_FILES = {"adapter": "lora", "embedding": "embedding"} | {role: role for role in _INPUTS}


@dataclass(frozen=True)
class ImageMetadata:
    path: str
    record: dict[str, Any]
    """With the paths of those files that this machine knows."""
    given: Mapping[str, Any]
    """The user's own options, by their parameters' names. They beat the record."""

    @classmethod
    def read(cls, path: str, given: Mapping[str, Any]) -> "ImageMetadata":
        if not (Path(path).is_file() or is_video_file(Path(path))) or not Path(path).exists():
            raise InputError(f"the image {path} does not exist; give an image or a clip that diffloom drew")
        if (record := read_record(Path(path))) is None:
            raise InputError(
                f"{path} has no record of how diffloom drew it; "
                "editors, websites and --no-metadata drop the record, so give the original file"
            )
        if record.get("version") != RECORD_VERSION:
            raise InputError(f"{path} has a record of version {record.get('version')}; upgrade diffloom")
        named = cls(path, record, given)
        located = with_folders(record)
        if named._is_remote and "adapters" in record:  # A server knows its adapters by name.
            located["adapters"] = record["adapters"]
        return replace(named, record=located)

    @property
    def _is_remote(self) -> bool:
        return self.given.get("model", "").startswith(("http://", "https://"))

    @property
    def _changed(self) -> set[str]:
        """The names of the settings that the user gives or varies."""
        return {*self.given, *(word.partition("=")[0].strip() for word in self.given.get("vary", ()))}

    @property
    def _keeps_prompt(self) -> bool:
        return self.given.keys().isdisjoint({"prompts", "prompt_file"})

    @property
    def has_settled_tags(self) -> bool:
        """Whether the record's list of LoRAs is all that the prompt's tags chose, so that none is looked up."""
        if not self._keeps_prompt or self._is_remote:
            return False
        return self.record.get("prompt_syntax") != "a1111" or "lora" not in self._changed

    def options(self) -> dict[str, Any]:
        """Return the recorded settings that are not given, by the command's parameters' names."""
        try:
            found = self._options()
        except (TypeError, KeyError, ValueError, AttributeError):
            raise InputError(f"the record in {self.path} is damaged; give the image's settings as options") from None
        model = str(found.get("model", ""))
        is_local = model and os.path.exists(os.path.expanduser(model))  # noqa: PTH110, PTH111
        if "model" not in self.given and not (is_local or re.fullmatch(r"starter(-video)?|[\w.-]+/[\w.-]+", model)):
            raise InputError(f"{self.path} does not name a model that is on this machine ({model!r}); give MODEL")
        return {name: value for name, value in found.items() if name not in self.given}

    def _options(self) -> dict[str, Any]:
        record, given = self.record, self.given
        found = {name: record.get(name) for name in _SAME_NAMES}
        found["size"] = record.get("asked_size", "{width}x{height}".format(**record) if "width" in record else None)
        if hires := record.get("hires"):
            steps = f":{hires['steps']}" if hires["steps"] != record["steps"] else ""
            found["hires"] = None if given.keys() & _INPUTS else "{scale}:{strength}".format(**hires) + steps
        found["variation"] = record.get("variation") and "{seed}:{strength:f}".format(**record["variation"])
        found |= {"only_masked": "padding" in record, "padding": record.get("padding")}
        found["part"] = [f"{name}={file}" for name, file in record.get("parts", {}).items()]
        found["embedding"] = [f"{file}:{word}" if word else file for file, word in record.get("embeddings", ())]
        found |= {name: record.get(f"{name}s") for name in ("controlnet", "control_scale", "control_mode")}
        for role in _INPUTS:
            paths = [each["path"] for each in record.get("inputs", ()) if each["role"] == role]
            missing = [each for each in paths if not os.path.exists(os.path.expanduser(each))]  # noqa: PTH110, PTH111
            if missing and role not in given:
                is_upload = re.fullmatch(r"(last )?image|mask|(image|control) \d+", missing[0])
                origin = "a file that was sent to a server" if is_upload else f"{missing[0]}, which is not there"
                raise InputError(f"{self.path} was drawn from {origin}; give that file as --{role.replace('_', '-')}")
            found[role] = paths if role in ("reference", "control") else next(iter(paths), None)
        found |= self._adapters()
        if "guidance" in self._changed:  # The second expert's follows it, unless that is given too.
            found["guidance_2"] = None
        if parse_scheduler(given.get("scheduler", ""))[0] in OWN_STEPS:
            found["spacing"] = None
        if "prompt_file" not in given:
            found["prompts"] = [record["prompt"]]
        if not self._keeps_prompt:
            found["truncate"] = None
        if given.get("model", found["model"]) != found["model"]:
            found |= dict.fromkeys(_OF_ONE_MODEL)
        if given.keys() & _INPUTS:  # Another task's pipeline may lack these, and they were off.
            found |= {name: None for name, off in (("guidance_rescale", 0), ("true_cfg", 1)) if found[name] == off}
            found["opaque"] = None
        return {
            name: value for name, value in found.items() if value is not None and value is not False and value != []
        }

    def _divided_adapters(self) -> tuple[dict[int, Any], list[Any]]:
        """Return the LoRAs to give as `--lora`, by their place in the record, and those left to the prompt's tags."""
        record = self.record
        adapters = record.get("adapters", ())
        is_read = record.get("prompt_syntax") == "a1111" and not self.has_settled_tags
        tags = {mark.path for mark in lora_tags(record["prompt"])} if is_read else set()
        # Older records do not say which LoRAs a tag chose.
        tagged = [
            each
            for each in adapters
            if tags and (each.get("in_prompt") or tags & {adapter_name(each["path"]), Path(each["path"]).stem})
        ]
        own = {index: each for index, each in enumerate(adapters) if each not in tagged}
        return {} if "lora" in self._changed else own, tagged

    def _adapters(self) -> dict[str, Any]:
        record = self.record
        if step := record.get("training_step"):
            run = os.path.normpath(Path(self.path, "..", ".."))
            has_lora = record.get("adapters", True) and "lora" not in self._changed
            return {"lora": [f"{run}@{step}"] if has_lora else []}
        own, tagged = self._divided_adapters()
        if self._is_remote and any(each.keys() & {"networks", "rank"} for each in own.values()):
            raise InputError(f"{self.path} used only part of an adapter; give the same <lora:...> tag in the prompt")
        digests = dict(enumerate(record.get("identities", {}).get("adapters", ())))
        chosen = [f"{self._file_of(each['path'], digests.get(index))}:{each['scale']}" for index, each in own.items()]
        # A new prompt may name the same LoRAs.
        named = tagged or [each for each in own.values() if each.get("in_prompt")]
        tags = {mark.path for mark in lora_tags(record["prompt"])} if tagged else set()
        paths = [Path(os.path.expanduser(each["path"])) for each in named]  # noqa: PTH111
        folders = [path.absolute().parents[_depth(path, tags)] for path in paths if path.exists()]
        return {"lora": chosen, "loras": os.path.commonpath(folders) if folders else None}

    def as_recorded(self, adapters: Sequence[AdapterChoice]) -> tuple[AdapterChoice, ...]:
        """Add to the LoRAs of `options` what their words leave out: which part of each was used, and how."""
        from pydantic import TypeAdapter

        if self._is_remote or self.record.get("training_step"):
            return tuple(self._with_version(each, {}) for each in adapters)
        restored = []
        for choice, recorded in zip(adapters, self._divided_adapters()[0].values(), strict=True):
            try:
                portion = TypeAdapter(Portion).validate_python(
                    {name: recorded.get(name) for name in vars(choice.portion)}
                )
            except ValueError:
                raise InputError(f"the record in {self.path} is damaged; give its adapters with --lora") from None
            choice = replace(choice, portion=portion, in_prompt=bool(recorded.get("in_prompt")))
            restored.append(self._with_version(choice, recorded))
        return tuple(restored)

    def _with_version(self, choice: AdapterChoice, recorded: Mapping[str, object]) -> AdapterChoice:
        is_first = recorded.get("version") == 1 or not self.record["minor_version"]
        return replace(choice, version=1) if is_first else choice

    def _file_of(self, recorded: str, digest: str | None) -> str:
        """Find the adapter that a record names. The cache may not know it, and a run may have gone on since."""
        if self._is_remote:
            return recorded
        path = Path(os.path.expanduser(recorded))  # noqa: PTH111
        if not path.exists() and self.given.get("loras"):
            with suppress(UnknownAdapterError):  # It may be a Hub id.
                path = AdapterFolder(self.given["loras"]).find(recorded)[1]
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

    @property
    def switched_adapters(self) -> int | None:
        """Count the last `--lora`s that ran beside the layers, which rounds otherwise than folding them in."""
        count = self.record.get("switched_adapters")
        return count if isinstance(count, int) and self.given.keys().isdisjoint({"lora", "vary"}) else None

    @property
    def crop(self) -> tuple[int, int] | None:
        """The size to which a server cut the image after its second pass, unless the user changes that pass."""
        hires, size = self.record.get("hires"), (self.record.get("width"), self.record.get("height"))
        is_cropped = (
            isinstance(hires, dict)
            and hires.get("cropped")
            and self.given.keys().isdisjoint({"size", "hires", *_INPUTS})
        )
        return parse_size("{}x{}".format(*size)) if is_cropped else None

    def under_preset(
        self, settings: Mapping[str, object], options: LoadOptions, request: Request
    ) -> tuple[LoadOptions, Request]:
        """Drop the recorded steps, guidance and scheduler if the user's model or LoRA has another preset."""
        if self.record.get("training_step") is not None and "lora" not in self.given:  # A sample records no preset.
            return options, request
        if options.preset or json.loads(json.dumps(settings)) == self.record.get("preset_settings", {}):
            return options, request
        of_options: Any = dict.fromkeys({"scheduler", "spacing", "shift"} - self.given.keys())
        of_request: Any = dict.fromkeys({"steps", "guidance", "guidance_2"} - self.given.keys())
        return replace(options, **of_options), replace(request, **of_request)

    def require_same_files(self, record: Mapping[str, object]) -> None:
        """Refuse a file that has changed since, unless the user has named it."""
        for change in changed_files(self.record, record):
            option = _OPTIONS_OF_FILES.get(change.split()[1], "model")
            if option == "model" and self.given.keys() & {"model", "vae", "part", "controlnet"}:
                log.warning("%s has changed since %s was drawn, so this image will differ", change, self.path)
            elif option not in self.given:
                place = "MODEL" if option == "model" else f"--{option.replace('_', '-')}"
                raise InputError(
                    f"{change} has changed since {self.path} was drawn; to use it as it is, give it as {place}"
                )


def _depth(path: Path, marked: Collection[str]) -> int:
    """Count the folders in the name by which a prompt chose this file, such as one in `faces/ink`."""
    place = path.as_posix().removesuffix(".safetensors")
    return max((name.count("/") for name in marked if place.endswith(f"/{name}")), default=0)
