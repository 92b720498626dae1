"""The `--like` option: reading from an image's metadata the options that generate it again. This imports no torch."""

import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from diffloom.data.lora_folder import AdapterFolder, UnknownAdapterError
from diffloom.errors import InputError, field_named
from diffloom.generation.request import PIPELINE_OPTIONS, GenerationRequest
from diffloom.interop.a1111.prompt_syntax import lora_tags
from diffloom.interop.a1111.samplers import OWN_STEPS, parse_scheduler
from diffloom.io.logs import log
from diffloom.io.storage import remembered_sha256
from diffloom.loras.choice import AdapterChoice, Portion
from diffloom.loras.saved import ADAPTER_NAME, is_run, saved_adapters
from diffloom.media.encoding import read_record
from diffloom.media.records import DAMAGE, Record, changed_files, exists, expanded, with_folders
from diffloom.media.videos import is_video_file
from diffloom.options import InputFiles, LoadOptions, ModelChoice, parse_size, recorded_fields
from diffloom.schema import options_of

# The device, split and engine are not among these. They belong to a machine, and change an image by rounding only.
_REPEATED = "model", *recorded_fields(ModelChoice), *recorded_fields(LoadOptions), *recorded_fields(GenerationRequest)
_VIDEO_GUIDANCE = {name for name, option in PIPELINE_OPTIONS.items() if option.is_video}
_INPUTS = [str(option.keyword) for option in options_of(InputFiles).values()]
_OPTION_BY_FILE_ROLE = {"LoRA": "lora", "embedding": "embedding"} | {role: role for role in _INPUTS}


def is_server_address(model: str | None) -> bool:
    """Return whether a model is given as the address of a `diffloom serve`."""
    return bool(model and model.startswith(("http://", "https://")))


@dataclass(frozen=True)
class ImageMetadata:
    """The record of an image that is to be generated again, and the options with which the user overrides it."""

    path: str
    record: Record
    """The record, with the full paths of those files that this machine knows."""
    given: Mapping[str, Any]
    """The user's own options, by keyword."""

    @classmethod
    def read(cls, path: str, given: Mapping[str, Any]) -> "ImageMetadata":
        """Read the record of an image or video, and find the files that it names."""
        file = Path(path)
        if not (file.is_file() or (file.is_dir() and is_video_file(file))):
            raise InputError(f"the image {path} does not exist; give an image or a video that diffloom generated")
        record = read_record(file)
        if record is None:
            raise InputError.about(
                "{path} has no record of how diffloom generated it; "
                "editors, websites and $no_metadata drop the record, so give the original file",
                path=path,
            )
        located = with_folders(record)
        if is_server_address(given.get("model")) and "adapters" in record:  # A server knows its LoRAs by name.
            located["adapters"] = record["adapters"]
        return cls(path, located, given)

    def damaged(self) -> InputError:
        """Return the error for a record whose values cannot be used."""
        return InputError(f"the record in {self.path} is damaged; give the image's settings as options")

    @property
    def _is_remote(self) -> bool:
        return is_server_address(self.given.get("model"))

    def _gives(self, *names: str) -> bool:
        return not self.given.keys().isdisjoint(names)

    def _gives_or_varies(self, name: str) -> bool:
        return name in self.given or any(word.partition("=")[0].strip() == name for word in self.given.get("vary", ()))

    @property
    def _is_prompt_recorded(self) -> bool:
        """Whether both the prompt and its LoRAs come from the image's metadata, so that its tags need no lookup."""
        if self._is_remote or self._gives("prompts", "prompt_file"):
            return False
        return self.record.get("prompt_syntax") != "a1111" or not self._gives_or_varies("lora")

    def options(self) -> dict[str, Any]:
        """Return the recorded settings that the user has not given, by keyword."""
        try:
            found = self._settings() | self._input_files() | self._lora_options()
            overruled = self._overruled(found)
        except DAMAGE:
            raise self.damaged() from None
        model = str(found["model"] or "")
        is_known = (model and exists(model)) or re.fullmatch(r"starter(-video)?|[\w.-]+/[\w.-]+", model)
        if not (is_known or self._gives("model")):
            raise InputError.about(
                "{path} does not name a model that is on this machine ({model!r}); give $model",
                path=self.path,
                model=model,
            )
        return {
            name: value
            for name, value in found.items()
            if name not in overruled and value is not None and value is not False and value != []
        }

    def _settings(self) -> dict[str, Any]:
        """Return the recorded settings as a user would give them, apart from the input files and the LoRAs."""
        record = self.record
        found = {name: record.get(name) for name in _REPEATED}
        found["prompts"] = [record["prompt"]]
        found["size"] = record.get("asked_size", "{width}x{height}".format(**record) if "width" in record else None)
        if hires := record.get("hires"):
            steps = f":{hires['steps']}" if hires["steps"] != record["steps"] else ""
            found["hires"] = "{scale}:{strength}".format(**hires) + steps
            found["hires_lora"] = ["{path}:{scale}".format(**lora) for lora in hires.get("adapters", ())]
        if variation := record.get("variation"):
            found["variation"] = "{seed}:{strength:f}".format(**variation)
        found["only_masked"] = "padding" in record
        found["part"] = record.get("parts") or None
        found["embedding"] = [f"{file}:{word}" if word else file for file, word in record.get("embeddings", ())]
        return found | {name: record.get(f"{name}s") for name in ("controlnet", "control_scale", "control_mode")}

    def _input_files(self) -> dict[str, Any]:
        """Return the recorded input images, or refuse one that is gone and that the user has not replaced."""
        found: dict[str, Any] = {}
        for role in _INPUTS:
            paths = [file["path"] for file in self.record.get("inputs", ()) if file["role"] == role]
            missing = [path for path in paths if not exists(path)]
            if missing and not self._gives(role):
                is_upload = re.fullmatch(r"(last )?image|mask|(image|control) \d+", missing[0])
                raise InputError.about(
                    "{path} was generated from {origin}; give that file as {field}",
                    path=self.path,
                    origin="a file that was sent to a server" if is_upload else f"{missing[0]}, which is not there",
                    field=field_named(role),
                )
            found[role] = paths if role in ("reference", "control") else next(iter(paths), None)
        return found

    def _overruled(self, recorded: Mapping[str, Any]) -> set[str]:
        """Return the names of the recorded settings that the user's options replace, or that no longer suit them."""
        names = set(self.given)
        if self._gives_or_varies("guidance"):  # A video's further kinds of guidance then follow it.
            names |= _VIDEO_GUIDANCE
        if parse_scheduler(self.given.get("scheduler", ""))[0] in OWN_STEPS:
            names.add("spacing")
        if self._gives("prompts", "prompt_file"):
            names |= {"prompts", "truncate"}
        if self.given.get("model", recorded["model"]) != recorded["model"]:
            names |= {"revision", "variant", "base"}
        if self._gives(*_INPUTS):  # Another task's pipeline may not take the settings that were off.
            names |= {"hires", "hires_lora", "opaque"}
            names |= {name for name, option in PIPELINE_OPTIONS.items() if not option.is_on(recorded[name])}
        return names

    def _tagged_loras(self) -> list[Any]:
        """Return the recorded LoRAs that the prompt's `<lora:…>` tags will load again."""
        if self.record.get("prompt_syntax") != "a1111" or self._is_prompt_recorded:
            return []
        return [lora for lora in self.record.get("adapters", ()) if lora.get("in_prompt")]

    def _listed_loras(self) -> dict[int, Any]:
        """Return the recorded LoRAs that become the `lora` option, by their index in the record."""
        if self._gives_or_varies("lora"):
            return {}
        tagged = self._tagged_loras()
        return {index: lora for index, lora in enumerate(self.record.get("adapters", ())) if lora not in tagged}

    def _lora_options(self) -> dict[str, Any]:
        """Return the `lora` option, and the `loras` folder in which tags find the recorded LoRAs."""
        listed = self._listed_loras()
        if step := self.record.get("training_step"):  # A training sample lies in its run's folder.
            run = os.path.normpath(Path(self.path, "..", ".."))
            return {"lora": [f"{run}@{step}"] if listed else []}
        if self._is_remote and any(lora.keys() & {"networks", "rank"} for lora in listed.values()):
            raise InputError(f"{self.path} used only part of a LoRA; give the same <lora:...> tag in the prompt")
        digests = dict(enumerate(self.record.get("identities", {}).get("adapters", ())))
        words = [f"{self._file_of(lora['path'], digests.get(index))}:{lora['scale']}" for index, lora in listed.items()]

        tagged = self._tagged_loras()
        tags = {tag.path for tag in lora_tags(self.record["prompt"])} if tagged else set()
        # A new prompt may name the same LoRAs.
        named = tagged or [lora for lora in listed.values() if lora.get("in_prompt")]
        paths = [expanded(lora["path"]) for lora in named]
        folders = [path.absolute().parents[_depth(path, tags)] for path in paths if path.exists()]
        return {"lora": words, "loras": os.path.commonpath(folders) if folders else None}

    def as_recorded(self, adapters: Sequence[AdapterChoice]) -> tuple[AdapterChoice, ...]:
        """Return the LoRAs with the details from the image's metadata that `FILE:SCALE` cannot express.

        These are the part of the LoRA that was used, whether a tag chose it, and its version.
        """
        restored = []
        for choice, recorded in zip(adapters, self._listed_loras().values(), strict=True):
            try:
                portion = TypeAdapter(Portion).validate_python(recorded)
            except ValueError:
                raise self.damaged() from None
            version = 1 if recorded.get("version") == 1 else None
            restored.append(
                replace(choice, portion=portion, in_prompt=bool(recorded.get("in_prompt")), version=version)
            )
        return tuple(restored)

    def _file_of(self, recorded: str, digest: str | None) -> str:
        """Find the file of a LoRA that a record names. If its run has trained further, find the saved step."""
        if self._is_remote:
            return recorded
        path = expanded(recorded)
        if not path.exists() and self.given.get("loras"):
            with suppress(UnknownAdapterError):  # It may be a Hub id.
                path = AdapterFolder(self.given["loras"]).find(recorded)[1]
        if not path.exists() and "/" not in recorded:
            raise InputError.about(
                "{path} was generated with the LoRA {name!r}; give a folder that has it with $loras",
                path=self.path,
                name=recorded,
            )
        if run := next(filter(is_run, (path, path.parent, path.parent.parent)), None):
            latest = path / ADAPTER_NAME if path.is_dir() else path
            candidates = [latest, *reversed(saved_adapters(run).values())]
            same = next((file for file in candidates if file.is_file() and remembered_sha256(file) == digest), latest)
            if same != latest:
                return str(same)
        return str(path) if path.exists() else recorded

    @property
    def switched_adapters(self) -> int:
        """The number of LoRAs, at the end of the recorded list, that were not merged into the weights for this image.

        Repeating the image needs this, since merged LoRAs round differently.
        """
        count = self.record.get("switched_adapters")
        return count if isinstance(count, int) and not self._gives("lora", "vary") else 0

    def request_fields(self) -> dict[str, Any]:
        """Return the internal `GenerationRequest` fields, such as `crop`, needed to repeat the image exactly."""
        hires = self.record.get("hires")
        # A server may have cropped the result of the second pass.
        is_cropped = isinstance(hires, dict) and hires.get("cropped") and not self._gives("size", "hires", *_INPUTS)
        return {
            "crop": parse_size(f"{self.record.get('width')}x{self.record.get('height')}") if is_cropped else None,
            "keeps_switchable": bool(self.switched_adapters),
            "is_prompt_recorded": self._is_prompt_recorded,
        }

    def under_preset(
        self, settings: Mapping[str, object], options: LoadOptions, request: GenerationRequest
    ) -> tuple[LoadOptions, GenerationRequest]:
        """Drop the recorded steps, guidance and scheduler if the user's model or LoRA has another few-step preset."""
        is_sample = self.record.get("training_step") is not None  # A sample records no preset.
        is_same = json.loads(json.dumps(settings)) == self.record.get("preset_settings", {})
        if (is_sample and not self._gives("lora")) or options.preset or is_same:
            return options, request
        of_options: Any = dict.fromkeys({"scheduler", "spacing", "shift"} - self.given.keys())
        of_request: Any = dict.fromkeys({"steps", "guidance", *_VIDEO_GUIDANCE} - self.given.keys())
        return replace(options, **of_options), replace(request, **of_request)

    def require_same_files(self, record: Mapping[str, object]) -> None:
        """Refuse a file whose content has changed since the image was generated, unless the user has named it."""
        for file in changed_files(self.record, record):
            option = _OPTION_BY_FILE_ROLE.get(file.split()[1], "model")
            if option == "model" and self._gives("model", "vae", "part", "controlnet"):
                log.warning("%s has changed since %s was generated, so this image will differ", file, self.path)
            elif not self._gives(option):
                raise InputError.about(
                    "{file} has changed since {path} was generated; to use it as it is, give it as {field}",
                    file=file,
                    path=self.path,
                    field=field_named(option),
                )


def _depth(path: Path, tags: Collection[str]) -> int:
    """Return how many subfolders a `<lora:…>` tag names before this LoRA file: 1 for `<lora:faces/ink>`."""
    stem = path.as_posix().removesuffix(".safetensors")
    return max((name.count("/") for name in tags if stem.endswith(f"/{name}")), default=0)
