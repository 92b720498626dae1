"""The number formats that a layer's weight can have. Each is one file.

One that safetensors files hold is listed here. One that `quantize` can choose is listed in `options.QUANTIZATIONS`.
"""

from diffloom.layers.formats.base import WeightFormat
from diffloom.layers.formats.fp8 import Fp8
from diffloom.layers.formats.microscaled import Microscaled
from diffloom.layers.formats.nf4 import Nf4
from diffloom.layers.formats.scaled import Scaled

IN_FILES: tuple[type[WeightFormat], ...] = (Nf4, Microscaled, Scaled, Fp8)
