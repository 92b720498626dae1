"""These tests compute the Triton kernels' values on the CPU, in Triton's interpreter. `make cuda` runs them."""

import os

import numpy as np
import pytest
import torch

assert os.environ.get("TRITON_INTERPRET") == "1", "Triton reads this variable when it is imported"
_TYPES = {"fp32": torch.float32, "fp16": torch.float16, "fp8e4nv": torch.float8_e4m3fn}


@pytest.fixture(autouse=True)
def _rounding_as_on_a_gpu(monkeypatch):
    """The interpreter drops the carry when it rounds up to a power of two in fp8, and knows no NaN there."""

    from triton.runtime.interpreter import _convert_float

    def convert(values, source, target, rounding):
        if "fp8e4nv" not in (source.name, target.name):
            return _convert_float(values, source, target, rounding)
        tensor = torch.from_numpy(np.array(values).reshape(-1)).view(_TYPES[source.name]).to(_TYPES[target.name])
        return tensor.view(torch.uint8 if tensor.itemsize == 1 else tensor.dtype).numpy().reshape(values.shape)

    monkeypatch.setattr("triton.runtime.interpreter._convert_float", convert)
