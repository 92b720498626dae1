"""The quantization formats in which a layer can hold its weight. Each module of this package defines one.

`IN_FILES` lists those that are read from safetensors files. `options.QUANTIZATIONS` lists those for `quantize`.
"""

from diffloom.layers.formats.base import WeightFormat
from diffloom.layers.formats.fp8 import Fp8
from diffloom.layers.formats.microscaled import Microscaled
from diffloom.layers.formats.nf4 import Nf4
from diffloom.layers.formats.scaled import Scaled

IN_FILES: tuple[type[WeightFormat], ...] = (Nf4, Microscaled, Scaled, Fp8)
