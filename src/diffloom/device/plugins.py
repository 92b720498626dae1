"""Explaining a device plug-in that fails to import. This is apart from `device`, since torch then fails too."""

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
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None and not _arose_in_importing("torch_npu", cause):
            cause = cause.__cause__
        if cause is None:
            raise
        raise DiffloomError(
            f"torch_npu is installed, but cannot be imported ({describe(cause)}). {ASCEND_REMEDY}. "
            "On a machine without an NPU, run `pip uninstall torch_npu`; TORCH_DEVICE_BACKEND_AUTOLOAD=0 "
            "is not enough, since diffusers imports it too"
        ) from error


def _arose_in_importing(package: str, error: BaseException) -> bool:
    return any(
        frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == package
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )
