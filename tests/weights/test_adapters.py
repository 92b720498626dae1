import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import diffloom
from support.stock import difference, draw, load_stock

ATTENTION = ("to_q.", "to_k.", "to_v.", "to_out.0.", "_proj.")


def kohya(key):
    layer, _, matrix = key.partition(".lora_")
    layer = layer.replace("text_encoder.", "te.text_model.").replace(".", "_")
    return f"lora_{layer}.lora_{'down' if matrix[0] == 'A' else 'up'}.weight"


def old_diffusers(key):
    infix = ".lora." if key.startswith("unet") else ".lora_linear_layer."
    return key.replace(".lora_A.", f"{infix}down.").replace(".lora_B.", f"{infix}up.")


@pytest.mark.parametrize("spelling", [kohya, old_diffusers])
def test_other_spellings_equal_stock(spelling, tiny, adapter, tmp_path):
    tensors = load_file(adapter("sd"))
    tensors = {
        spelling(key): value
        for key, value in tensors.items()
        if ("attn" in key) and any(part in key for part in ATTENTION)
    }
    if spelling is kohya:
        tensors |= {f"{key.partition('.')[0]}.alpha": torch.tensor(6.0) for key in tensors}
    save_file(tensors, path := tmp_path / "adapter.safetensors")
    image = draw(diffloom.load(tiny("sd"), lora=path, dtype="fp32"))
    assert difference(image, draw(load_stock(tiny("sd"), [(path, 1.0)]))) <= 1
    assert difference(image, draw(load_stock(tiny("sd")))) > 4


def test_a_peft_folder_with_exceptions_and_rank_stabilisation(tiny, tmp_path):
    stock = load_stock(tiny("sd"))
    patterns = {"rank_pattern": {"to_v": 2}, "alpha_pattern": {"attn2.to_v": 9}}
    config = peft.LoraConfig(
        r=4, lora_alpha=3, target_modules=["to_q", "to_v"], init_lora_weights=False, use_rslora=True, **patterns
    )
    peft.get_peft_model(stock.unet, config).save_pretrained(tmp_path / "peft")
    assert difference(draw(diffloom.load(tiny("sd"), lora=tmp_path / "peft", dtype="fp32")), draw(stock)) <= 1
