"""Fetching from the Hugging Face Hub, with one message for each way in which that fails."""

import os
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from diffloom.errors import DiffloomError, InputError, some_of
from diffloom.io.logs import log

STARTER = Path(__file__).parents[1] / "starter"
BUNDLED = {"starter": STARTER / "model", "starter-video": STARTER / "video"}


def local_model(name: str) -> Path | None:
    """Return `local_path`, except that the name of a bundled model means that model unless a path has that name."""
    return BUNDLED[name] if name in BUNDLED and not Path(name).exists() else local_path(name)


def local_path(name: str) -> Path | None:
    """The path that `name` means, or None if it can only be a Hub id."""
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


@contextmanager
def explaining_failures(repository: str) -> Iterator[None]:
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
        raise InputError(f"{repository} has no such revision on the Hub; check --revision") from None
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        raise InputError(
            f"{subject} the Hub has no such repository; check the spelling, or set HF_TOKEN if it is private"
        ) from None
    except (hub_errors.LocalEntryNotFoundError, hub_errors.OfflineModeIsEnabled) as error:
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
        raise InputError(f"{repository} could not be fetched: {reason}; check --variant and --revision") from None


def _refused(subject: str, error: hub_errors.HfHubHTTPError) -> InputError:
    return InputError(f"{subject} the Hub answered {error.response.status_code}; check the spelling and HF_TOKEN")


def fetch_file(repository: str, name: str, revision: str | None) -> Path:
    with explaining_failures(repository):
        return Path(hub.hf_hub_download(repository, name, revision=revision))


def fetch_pipeline(
    repository: str, revision: str | None, variants: Sequence[str | None], without: Collection[str]
) -> tuple[Path, str | None]:
    """Fetch a model in the first of the variants that the cache holds, or else that the repository has."""
    from diffusers import DiffusionPipeline

    with explaining_failures(repository):
        variant = variants[0] if len(variants) == 1 else _choose_variant(repository, revision, variants)
        options = {"revision": revision, "variant": variant, "use_safetensors": True}
        return Path(DiffusionPipeline.download(repository, **options, **dict.fromkeys(without))), variant


def _choose_variant(repository: str, revision: str | None, variants: Sequence[str | None]) -> str | None:
    def first_among(names: list[str]) -> list[str | None]:
        # Only diffusers' components count: a text encoder often has no variant where they do.
        found = {
            match[1]
            for name in names
            if (match := re.search(r"/diffusion_pytorch_model(?:\.([^.-]+))?[-\w]*\.safetensors$", name))
        }
        return [variant for variant in variants if variant in found]

    snapshot = fetch_file(repository, "model_index.json", revision).parent
    known = first_among([path.as_posix() for path in snapshot.glob("*/*")])
    if not known and not hub.constants.HF_HUB_OFFLINE:
        known = first_among(hub.list_repo_files(repository, revision=revision))
    return next(iter(known), None)


def fetch_configs(repository: str, revision: str | None = None) -> Path:
    """Fetch a model without its weights."""
    with explaining_failures(repository):
        patterns = ["*.json", "*.txt", "*.model", "*.jinja"]
        return Path(hub.snapshot_download(repository, revision=revision, allow_patterns=patterns))


def _connection_errors() -> tuple[type[Exception], ...]:
    """Return the errors of an unreachable Hub. Its client is httpx before version 2, and httpx2 from then on."""
    clients = filter(None, map(sys.modules.get, ("httpx", "httpx2")))
    return OSError, *(client.TransportError for client in clients)


def fetch_adapter(name: str, usual_name: str) -> Path:
    """Fetch an adapter from `owner/repository`, with a file's name unless it has the usual one or only one."""
    owner, repository, *file = name.split("/", 2)
    repository = f"{owner}/{repository}"
    with explaining_failures(repository):
        try:
            names, is_offline = hub.list_repo_files(repository), False
        except _connection_errors() as error:
            if isinstance(error, hub_errors.HfHubHTTPError) and error.response.status_code < 500:
                raise
            folder = Path(hub.snapshot_download(repository, allow_patterns=[], local_files_only=True))
            names, is_offline = [path.relative_to(folder).as_posix() for path in folder.rglob("*")], True
            if not hub.constants.HF_HUB_OFFLINE:
                log.warning("the Hub cannot be reached, so the cached copy of %s is used", repository)
        found = [each for each in names if each.endswith(".safetensors")]
        chosen = file or ([usual_name] if usual_name in found else found)
        if len(chosen) != 1 or chosen[0] not in found:
            raise InputError(
                f"{repository} holds {some_of(found, 9) or 'no adapter'}; name one, as in {repository}/FILE"
            )
        if "adapter_config.json" in names:
            hub.hf_hub_download(repository, "adapter_config.json", local_files_only=is_offline)
        return Path(hub.hf_hub_download(repository, chosen[0], local_files_only=is_offline))


def fetch_dataset(repository: str) -> Path:
    with explaining_failures(repository):
        return Path(hub.snapshot_download(repository, repo_type="dataset"))


def fetch_language_model(repository: str) -> Path:
    with explaining_failures(repository):
        patterns = ["*.json", "*.jinja", "*.txt", "*.model", "model*.safetensors"]
        return Path(hub.snapshot_download(repository, allow_patterns=patterns))


def fetch_component(repository: str, stem: str = "diffusion_pytorch_model") -> Path:
    with explaining_failures(repository):
        patterns = ["config.json", "preprocessor_config.json", f"{stem}*.safetensors*"]
        return Path(hub.snapshot_download(repository, allow_patterns=patterns))
