"""3×3 convolutions with a quarter of the multiplications (Lavin and Gray 2016, F(4×4, 3×3)).

Only for fp32: the transforms magnify rounding some tenfold, which a half type cannot afford.
"""

import math
import threading

import torch
from torch import Tensor

# With less, the transforms cost more than they save.
_FEWEST_TILES = 32
_FEWEST_CHANNELS = 64
# Tiles and transformed weights are used in pieces that stay in the cache and add little to memory.
_TILES_AT_ONCE = 256
_WEIGHT_PAIRS_AT_ONCE = 1 << 19

_workspace = threading.local()


def _in_two_dimensions(rows: list[list[float]]) -> Tensor:
    matrix = torch.tensor(rows, dtype=torch.float64, device="cpu")
    return torch.kron(matrix, matrix).float()


# From interpolation at 0, ±1, ±2 and infinity.
_POINTS = (0, 1, -1, 2, -2)
_OF_PIXELS = _in_two_dimensions(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_OF_WEIGHTS = _in_two_dimensions(
    [[p**power / math.prod(p - q for q in _POINTS if q != p) for power in range(3)] for p in _POINTS] + [[0, 0, 1]]
)
_OF_PRODUCTS = _in_two_dimensions([[*(p**power for p in _POINTS), power == 3] for power in range(4)])


def pays(image: Tensor, weight: Tensor) -> bool:
    tiles = len(image) * (image.shape[2] // 4) * (image.shape[3] // 4)
    return tiles >= _FEWEST_TILES and min(weight.shape[:2]) >= _FEWEST_CHANNELS


def convolve(image: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve with stride 1 and padding 1, in fp32. The result has the image's dtype, with channels last."""
    batch, channels, height, width = image.shape
    pixels, output = image.movedim(1, -1), image.new_empty(batch, height, width, len(weight))
    columns = -(-width // 4)
    rows = min(-(-height // 4), max(1, _TILES_AT_ONCE // columns))
    images = max(1, _TILES_AT_ONCE // (rows * columns))
    pieces = -(-weight.shape[:2].numel() // _WEIGHT_PAIRS_AT_ONCE)
    for kernels, offsets, outputs in zip(
        weight.chunk(pieces),
        (weight.new_zeros(len(weight)) if bias is None else bias).chunk(pieces),
        output.chunk(pieces, -1),
        strict=True,
    ):
        taps = kernels.movedim(1, -1)
        if taps.dtype != torch.float32 or not taps.is_contiguous():
            taps = _scratch("tiles", *taps.shape).copy_(taps)
        transformed = _transform(_OF_WEIGHTS, taps.flatten(1, 2), "weights").permute(1, 2, 0)
        for first in range(0, batch, images):
            for top in range(0, height, 4 * rows):
                target = outputs[first : first + images, top : top + 4 * rows]
                tiles = _tiles(pixels[first : first + images], top, -(-target.shape[1] // 4), columns)
                spectra = _transform(_OF_PIXELS, tiles.view(-1, 36, channels), "spectra").transpose(0, 1)
                products = torch.bmm(spectra, transformed, out=_scratch("tiles", 36, spectra.shape[1], len(kernels)))
                squares = _transform(_OF_PRODUCTS, products.transpose(0, 1), "spectra")
                _store(squares.view(*tiles.shape[:3], 4, 4, -1).transpose(2, 3), offsets, target)
    return output.movedim(-1, 1)


def _scratch(name: str, *shape: int) -> Tensor:
    """Memory that is kept between calls: the first touch of fresh pages would take as long as the products."""
    size, kept = math.prod(shape), vars(_workspace)
    if len(kept.get(name, ())) < size:
        with torch.inference_mode(False):
            kept[name] = torch.empty(size, dtype=torch.float32, device="cpu")
    return kept[name][:size].view(shape)


def _transform(matrix: Tensor, values: Tensor, scratch: str) -> Tensor:
    """Transform [tiles, points, channels]. Many small products stay in the cache, where one wide one would not."""
    output = _scratch(scratch, len(values), len(matrix), values.shape[2])
    return torch.bmm(matrix.expand(len(values), -1, -1), values, out=output)


def _tiles(pixels: Tensor, top: int, rows: int, columns: int) -> Tensor:
    """Overlapping 6×6 tiles of a band, as [images, rows, columns, 6, 6, channels]."""
    band = _scratch("spectra", len(pixels), 4 * rows + 2, 4 * columns + 2, pixels.shape[-1]).zero_()
    seen, above = pixels[:, max(top - 1, 0) : top + 4 * rows + 1], int(top == 0)
    band[:, above : above + seen.shape[1], 1 : 1 + seen.shape[2]] = seen
    tiles = band.unfold(1, 6, 4).unfold(2, 6, 4).movedim(3, -1)
    return _scratch("tiles", *tiles.shape).copy_(tiles)


def _store(squares: Tensor, bias: Tensor, target: Tensor) -> None:
    """`squares` is [images, rows, 4, columns, 4, channels], and may overhang the target."""
    height, width = target.shape[1:3]
    if height % 4 == width % 4 == 0:
        torch.add(squares, bias, out=target.view(squares.shape))
    else:
        torch.add(squares.flatten(3, 4).flatten(1, 2)[:, :height, :width], bias, out=target)
