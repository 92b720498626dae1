"""Explaining why a device plug-in failed to import. This file must not import torch, which then fails as well."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from diffloom.errors import DiffloomError, describe

ASCEND_REMEDY = (
    "torch_npu needs Huawei's driver and CANN toolkit, the toolkit's set_env.sh sourced in this shell, "
    "and the version of torch that it was built for"
)


@contextmanager
def explaining_broken_plugins() -> Iterator[None]:
    """Replace an error from importing a broken `torch_npu` in this block by one that says how to fix it."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None and not _was_raised_by_import("torch_npu", cause):
            cause = cause.__cause__
        if cause is None:
            raise
        raise DiffloomError(
            f"torch_npu is installed, but cannot be imported ({describe(cause)}). {ASCEND_REMEDY}. "
            "On a machine without an NPU, run `pip uninstall torch_npu`; TORCH_DEVICE_BACKEND_AUTOLOAD=0 "
            "is not enough, since diffusers imports it too"
        ) from error


def _was_raised_by_import(package: str, error: BaseException) -> bool:
    return any(
        frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == package
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )
