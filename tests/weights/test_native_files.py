"""`--fast` on fp8, int8, MXFP8 and NVFP4 files, against comfy-kitchen's quantizing and stock diffusers."""

import json

import pytest
import torch
from comfy_kitchen import tensor as kitchen
from safetensors.torch import save_file
from torch import nn

from diffloom.io.slicing import Slice
from diffloom.kernels import low_precision
from diffloom.layers.adapters.lora import LowRank
from diffloom.layers.layer import as_layer
from diffloom.weights.loose import LooseFile
from support.marks import matrix
from support.native import STORES, generate_fast, write_flux
from support.npu import on_npus
from support.stock import difference, draw, write_stock_adapter

BOUNDS = {"int8": 0.02, "fp8": 0.04, "mxfp8": 0.04, "nvfp4": 0.13}


def error(ours, truth):
    return ((ours - truth).norm() / truth.norm()).item()


def stored(name, folder, more=None):
    """Return a file with one weight whose rows differ in size, and the values that it stands for."""
    torch.manual_seed(0)
    held, meant = STORES[name][1]("a.weight", torch.randn(160, 768) * torch.rand(160, 1).add(0.2))
    save_file({key: each.contiguous() for key, each in (held | (more or {})).items()}, folder / "a.safetensors")
    return LooseFile(folder / "a.safetensors"), meant


@pytest.mark.parametrize("name", STORES)
@torch.no_grad()
def test_a_ranks_share_keeps_its_values_and_multiplies_with_a_lora_beside_it(name, tmp_path):
    file, meant = stored(name, tmp_path)
    kind, rows, columns = STORES[name][0], Slice(0, ((16, 160),)), Slice(1, ((256, 768),))
    assert file.native_formats(["a.weight"]) == {"a.weight": kind}
    packed, meant = file.read_packed("a.weight", rows).shard(columns), columns.of(rows.of(meant))
    layer, states = as_layer(nn.Linear(512, 144)), torch.randn(2, 9, 512)
    states[0] *= 1000
    layer.stored = native = packed.as_native()
    native.data = native.repack(packed.data)
    torch.testing.assert_close(native.rows(), meant, rtol=1e-5, atol=1e-4)
    native.updates = [lora := LowRank(torch.randn(4, 512), torch.randn(144, 4) / 8)]
    truth = states @ (meant + lora.delta()).T + layer.bias
    assert all(1e-3 < error(layer(states)[entry], truth[entry]) < BOUNDS[kind] for entry in range(2))


@pytest.mark.parametrize("name", ["rotated int8", "nvfp4", "fp8"])
def test_a_share_that_cuts_a_block_stays_unpacked(name, tmp_path):
    packed = stored(name, tmp_path)[0].read_packed("a.weight", None)
    assert packed.shard(Slice(1, ((8, 300),))).as_native() is None


def test_a_layer_that_the_file_marks_keeps_its_inputs_wide(tmp_path):
    mark = json.dumps({"format": "nvfp4", "full_precision_matrix_mult": True}).encode()
    file, _ = stored("nvfp4", tmp_path, {"a.comfy_quant": torch.tensor(list(mark), dtype=torch.uint8)})
    assert file.native_formats(["a.weight"]) == {}


@pytest.mark.parametrize("kind", low_precision.BLOCKS)
def test_inputs_are_laid_out_as_comfy_kitchen_reads_them(kind):
    """That library hands the same layout to cuBLAS."""
    rows = torch.randn(160, 256, generator=torch.manual_seed(0)) * torch.rand(160, 16).repeat_interleave(16, 1)
    layout = {"nvfp4": kitchen.TensorCoreNVFP4Layout, "mxfp8": kitchen.TensorCoreMXFP8Layout}[kind]
    their_codes, parameters = layout.quantize(rows)
    theirs = layout.state_dict_tensors(their_codes, parameters)
    codes, scales, *row_scales = low_precision.quantize_blocks(kind, rows)
    their_codes.view(torch.uint8).copy_(codes)
    theirs["_scale"].view(torch.uint8).view(-1).copy_(scales)
    factor = row_scales[0] / theirs["_scale_2"] if row_scales else 1
    assert error(layout.dequantize(their_codes, parameters) * factor, rows) < BOUNDS[kind]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("fp8", {}),
        ("nvfp4", {"offload": True}),
        *matrix(("mxfp8", {}), ("rotated int8", {"offload": True}), ("int8", {})),
    ],
)
def test_fast_multiplies_natively_where_the_device_can(name, options, tiny, tmp_path):
    path, base, stock = write_flux(tiny("flux"), tmp_path, STORES[name][1])
    lora = write_stock_adapter(base, tmp_path / "lora")
    stock.load_lora_weights(lora.parent)
    expected, kind = draw(stock, max_sequence_length=16), STORES[name][0]
    ((image, layers),) = on_npus(1, generate_fast, path, base, lora=lora, traits={"products": (kind,)}, **options)
    assert layers == {kind: 2 * 14 + 2 * 6}
    assert 0 < difference(image, expected) <= (32 if kind == "nvfp4" else 12)
    ((image, layers),) = on_npus(1, generate_fast, path, base, lora=lora, **options)
    assert not layers
    assert difference(image, expected) <= 1
