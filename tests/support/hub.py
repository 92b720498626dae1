"""The few tests that need a published model download it, or say why they cannot."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


def download(name, files, size):
    """Return the folder of these files, or without any, of the model as diffloom fetches a captioner."""
    by_name = f"import huggingface_hub as hub\nfor each in {files}: print(hub.hf_hub_download({name!r}, each))"
    whole = f"from diffloom.io import hub; print(hub.fetch_language_model({name!r}) / 'config.json')"
    program = by_name if files else whole
    online = {key: value for key, value in os.environ.items() if key != "HF_HUB_OFFLINE"}
    done = subprocess.run([sys.executable, "-c", program], env=online, capture_output=True, text=True)
    if done.returncode:
        leave = pytest.fail if os.environ.get("DIFFLOOM_TESTS_NEED_HUB") else pytest.skip
        leave(f"{name} ({size}) could not be downloaded: {done.stderr.strip().splitlines()[-1][:200]}")
    return Path(done.stdout.splitlines()[-1]).parent
