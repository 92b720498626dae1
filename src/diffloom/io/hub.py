"""Downloading from the Hugging Face Hub, with a fallback to its cache, and a clear error for each kind of failure."""

import functools
import glob
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from diffloom.errors import DiffloomError, InputError, some_of
from diffloom.io.logs import log

T = TypeVar("T")
_BUSY = 429, *range(500, 600)
_CONFIG_PATTERNS = "*.json", "*.txt", "*.model", "*.jinja"
_WEIGHTS = re.compile(r"\w*model(-\d+-of-\d+)?(\.(?P<variant>[^.-]+))?(-\d+-of-\d+)?\.safetensors")
STARTER = Path(__file__).parents[1] / "starter"
BUNDLED = {"starter": STARTER / "model", "starter-video": STARTER / "video"}


def local_model(name: str) -> Path | None:
    """Return a model's local path, or None if `name` is a Hub id.

    The name `starter` gives the model that is bundled with diffloom, unless a path of that name exists.
    """
    return BUNDLED[name] if name in BUNDLED and not Path(name).exists() else local_path(name)


def local_path(name: str) -> Path | None:
    """Return `name` as a path if that exists, or None if it looks like a Hub id. Refuse anything else."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - Path.expanduser raises on an unknown ~name
    if name and os.path.exists(path):  # noqa: PTH110 - unlike Path.exists, it takes overlong names
        return path
    if (
        not re.fullmatch(r"[\w.-]+/[\w.-]+", name)
        or name.startswith(".")
        or name.endswith((".safetensors", ".zip", ".tar", ".parquet"))
    ):
        raise InputError(f"{name!r} does not exist; give a path, or a Hub id such as owner/name")
    return None


def _with_transport_errors(*others: type[Exception]) -> tuple[type[Exception], ...]:
    """Return the exception types that mean that the Hub is unreachable, together with `others`.

    They come from huggingface_hub's HTTP client, which is httpx or, from version 2.0, httpx2.
    """
    clients = filter(None, map(sys.modules.get, ("httpx", "httpx2")))
    return *others, *(client.TransportError for client in clients)


@contextmanager
def _explaining_failures(repository: str) -> Iterator[None]:
    """Turn the Hub client's exceptions into `InputError`s that name the repository and what to do."""
    subject = f"{repository} is not a local path, and"
    try:
        yield
    except DiffloomError:
        raise
    except hub_errors.GatedRepoError:
        raise InputError(
            f"{repository} is gated; accept its terms on the Hub, then set HF_TOKEN or run `hf auth login`"
        ) from None
    except hub_errors.RevisionNotFoundError:
        raise InputError.about("{name} has no such revision on the Hub; check $revision", name=repository) from None
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        raise InputError(
            f"{subject} the Hub has no such repository; check the spelling, or set HF_TOKEN if it is private"
        ) from None
    except _with_transport_errors(hub_errors.LocalEntryNotFoundError, hub_errors.OfflineModeIsEnabled) as error:
        if hub.constants.HF_HUB_OFFLINE:
            raise InputError(f"{subject} it is not in the Hub cache; unset HF_HUB_OFFLINE to fetch it") from None
        if isinstance(error.__cause__, hub_errors.HfHubHTTPError):
            raise _refused(subject, error.__cause__) from None
        raise InputError(f"{subject} the Hub cannot be reached; check the path and the network") from None
    except hub_errors.EntryNotFoundError:
        raise InputError(
            f"{repository} is not in diffusers' layout; give a repository that has a model_index.json"
        ) from None
    except hub_errors.HfHubHTTPError as error:
        raise _refused(subject, error) from None
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None):
            raise
        reason = "it has no safetensors weights of that variant" if "safetensors" in str(error) else error
        raise InputError.about(
            "{name} could not be fetched: {reason}; check $variant and $revision", name=repository, reason=reason
        ) from None


def _refused(subject: str, error: hub_errors.HfHubHTTPError) -> InputError:
    return InputError(f"{subject} the Hub answered {error.response.status_code}; check the spelling and HF_TOKEN")


def _fetch(repository: str, download: Callable[..., T], *, local_files_only: bool = False) -> T:
    """Run a download from the Hub, and fall back to the cached copy if the Hub is unreachable or busy."""
    with _explaining_failures(repository):
        if local_files_only or hub.constants.HF_HUB_OFFLINE:
            return download(local_files_only=True)
        try:
            return download(local_files_only=False)
        except _with_transport_errors(hub_errors.HfHubHTTPError) as error:
            if isinstance(error, hub_errors.HfHubHTTPError) and error.response.status_code not in _BUSY:
                raise
            found = download(local_files_only=True)
    _warn_of_cached_copy(repository)
    return found


@functools.cache
def _warn_of_cached_copy(repository: str) -> None:
    log.warning("the Hub cannot be reached, so the cached copy of %s is used", repository)


def _fetch_snapshot(repository: str, **options: Any) -> Path:
    return Path(_fetch(repository, functools.partial(hub.snapshot_download, repository, **options)))


def _list_files(repository: str, revision: str | None, token: str | None = None) -> list[str]:
    """Return the names of a Hub repository's files.

    This avoids `list_repo_files`, which retries an unreachable Hub for 23 seconds.
    """
    info = hub.model_info(repository, revision=revision, token=token, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
    return [file.rfilename for file in info.siblings or ()]


def fetch_file(repository: str, name: str, revision: str | None) -> Path:
    """Download one file of a repository, and return its path in the Hub's cache."""
    return Path(_fetch(repository, functools.partial(hub.hf_hub_download, repository, name, revision=revision)))


def fetch_pipeline(
    repository: str, revision: str | None, variants: Sequence[str | None], without: Collection[str]
) -> tuple[Path, str | None]:
    """Download a model without the components in `without`, and return its folder and the variant that was chosen."""
    from diffusers import DiffusionPipeline

    def download(*, local_files_only: bool) -> tuple[Path, str | None]:
        variant = variants[0]
        if len(variants) > 1:
            variant = _choose_variant(repository, revision, variants, local_files_only=local_files_only)
        options = {"revision": revision, "variant": variant, "local_files_only": local_files_only}
        folder = DiffusionPipeline.download(repository, use_safetensors=True, **options, **dict.fromkeys(without))
        return Path(folder), variant

    return _fetch(repository, download)


def _choose_variant(
    repository: str, revision: str | None, variants: Sequence[str | None], *, local_files_only: bool
) -> str | None:
    """Choose which weight variant, such as `fp16`, to download.

    It is the first of `variants` that is already cached, or else the first that the repository has.
    """

    def variants_in(names: list[str]) -> list[str | None]:
        # Only diffusers' components count: a text encoder often has no variant where they do.
        found = {
            match[1]
            for name in names
            if (match := re.search(r"/diffusion_pytorch_model(?:\.([^.-]+))?[-\w]*\.safetensors$", name))
        }
        return [variant for variant in variants if variant in found]

    index = hub.hf_hub_download(repository, "model_index.json", revision=revision, local_files_only=local_files_only)
    known = variants_in([path.as_posix() for path in Path(index).parent.glob("*/*")])
    if not known and not local_files_only:
        known = variants_in(_list_files(repository, revision))
    return next(iter(known), None)


def fetch_configs(repository: str, revision: str | None = None) -> Path:
    """Download a model's configs and tokenizers, without its weights."""
    return _fetch_snapshot(repository, revision=revision, allow_patterns=list(_CONFIG_PATTERNS))


def fetch_subfolders(
    repository: str, revision: str | None, subfolders: Collection[str], variant: str | None, *, weights: bool = True
) -> Path:
    """Download the configs, tokenizers and safetensors weights in some of a repository's folders, and its indexes.

    A folder that lacks the `variant` gives its plain weights.
    """

    def download(*, local_files_only: bool) -> Path:
        fetch = functools.partial(
            hub.snapshot_download, repository, revision=revision, local_files_only=local_files_only
        )
        if local_files_only:
            return Path(fetch(allow_patterns=[]))
        names = [PurePosixPath(name) for name in _list_files(repository, revision)]
        wanted = []
        for subfolder in subfolders:
            files = [name for name in names if name.parent == PurePosixPath(subfolder)]
            wanted += [file for file in files if any(map(file.match, _CONFIG_PATTERNS))]
            wanted += _weights_among(files, variant) if weights else []
        return Path(fetch(allow_patterns=["*model_index.json", *(glob.escape(str(file)) for file in wanted)]))

    return _fetch(repository, download)


def _weights_among(files: Sequence[PurePosixPath], variant: str | None) -> list[PurePosixPath]:
    """Return the weight files of one folder in the `variant`, or else the plain ones, or else those that it has."""
    by_variant: dict[str | None, list[PurePosixPath]] = {}
    for file in files:
        if match := _WEIGHTS.fullmatch(file.name):
            by_variant.setdefault(match["variant"], []).append(file)
    return by_variant.get(variant) or by_variant.get(None) or [file for each in by_variant.values() for file in each]


def fetch_adapter(
    name: str, usual_name: str, *, local_files_only: bool = False, force_download: bool = False, **options: Any
) -> Path:
    """Download a LoRA that is named as `owner/repository[/file]`.

    The file may be left out if the repository has one called `usual_name`, or only one.
    `options` are the Hub client's `revision`, `token` and `cache_dir`.
    """
    owner, repository, *file = name.split("/", 2)
    repository = f"{owner}/{repository}"

    def download(*, local_files_only: bool) -> Path:
        if local_files_only:
            folder = Path(hub.snapshot_download(repository, allow_patterns=[], local_files_only=True, **options))
            names = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
        else:
            names = _list_files(repository, options.get("revision"), options.get("token"))
        found = [path for path in names if path.endswith(".safetensors")]
        chosen = file or ([usual_name] if usual_name in found else found)
        if len(chosen) != 1 or chosen[0] not in found:
            holder = f"the cached copy of {repository}" if local_files_only else repository
            raise InputError(f"{holder} holds {some_of(found, 9) or 'no LoRA'}; name one, as in {repository}/FILE")
        fetch = functools.partial(
            hub.hf_hub_download, repository, local_files_only=local_files_only, force_download=force_download, **options
        )
        config = Path(chosen[0]).with_name("adapter_config.json").as_posix()
        if config in names:
            fetch(config)
        return Path(fetch(chosen[0]))

    return _fetch(repository, download, local_files_only=local_files_only)


def fetch_dataset(repository: str) -> Path:
    return _fetch_snapshot(repository, repo_type="dataset")


def fetch_language_model(repository: str) -> Path:
    """Download a transformers model's configs, tokenizer and safetensors weights."""
    return _fetch_snapshot(repository, allow_patterns=["*.json", "*.jinja", "*.txt", "*.model", "model*.safetensors"])


def fetch_component(repository: str, stem: str = "diffusion_pytorch_model") -> Path:
    """Download the config and the safetensors weights of a repository that holds one network."""
    patterns = ["config.json", "preprocessor_config.json", f"{stem}*.safetensors*"]
    return _fetch_snapshot(repository, allow_patterns=patterns)
