"""The private names of other libraries that the source relies on. A release of theirs may move any of them."""

import ast
import functools
import importlib
import inspect
from pathlib import Path

import pytest
import torch

import diffloom

LAYER = torch.nn.Conv2d(1, 1, 1)
# Each with the object that has it, or the module whose source sets it on instances.
OWNERS = {
    **dict.fromkeys(("_conv_forward", "_forward_hooks", "_forward_pre_hooks", "_modules", "_parameters"), LAYER),
    **dict.fromkeys(("_C", "_dynamo", "_foreach_lerp_", "_foreach_mul_", "_int_mm", "_scaled_mm"), "torch"),
    **dict.fromkeys(("_current_graph_task_id", "_disabled_torch_function_impl", "_DisableTorchDispatch"), "torch._C"),
    "_buffers": LAYER,
    "_make_wrapper_subclass": torch.Tensor,
    "_schema": torch.ops.aten.add.Tensor,
    "TorchDispatchMode": "torch.utils._python_dispatch",
    "_sleep": "torch.cuda",
    "_cuda_clearCublasWorkspaces": "torch._inductor.cudagraph_trees",  # Only CUDA builds have it in `torch._C`.
    **dict.fromkeys(
        ("tree_flatten", "tree_leaves", "tree_map", "tree_map_only", "tree_unflatten"), "torch.utils._pytree"
    ),
    **dict.fromkeys(("_execution_device", "_get_signature_keys"), "diffusers.pipelines.pipeline_utils"),
    "_keep_in_fp32_modules": "diffusers.models.modeling_utils",
    "_lora_loadable_modules": "diffusers.loaders.lora_base",
    **dict.fromkeys(("_hf_peft_config_loaded", "_prepare_lora_hotswap_kwargs"), "diffusers.loaders.peft"),
    "_compatibles": "diffusers.schedulers.scheduling_utils",
    "_diffusers_hook": "diffusers.hooks.hooks",
    "_is_group_offload_enabled": "diffusers.hooks.group_offloading",
    "_enabled": "diffusers.guiders.guider_utils",
    "_padding": "diffusers.models.autoencoders.autoencoder_kl_qwenimage21",
    "_get_qwen3_vl_prompt_embeds": "diffusers.modular_pipelines.flux3.encoders",
    **dict.fromkeys(
        ("_get_canvas_height_width", "_resize_if_canvas_exceeds_area", "_resize_if_exceeds_area"),
        "diffusers.modular_pipelines.flux3.image_processor",
    ),
    **dict.fromkeys(
        ("_normalize_latents", "_pack_audio_latents", "_pack_latents", "_unpack_audio_latents", "_unpack_latents"),
        "diffusers.pipelines.ltx2.pipeline_ltx2",
    ),
    "_keep_in_fp32_modules_strict": "transformers.modeling_utils",
    "_encode_plus": "transformers.tokenization_utils_base",
    "_tied_weights_keys": "transformers.modeling_utils",
    "_lazy_init_hp_params_optimizer_state": "deepspeed.runtime.zero.stage_1_and_2",
    "_linear_pointwise": torch.ops.mkldnn,
    "_exit": "os",
}


@functools.cache
def uses():
    """Map each private name that the source takes from elsewhere to the files that use it."""
    found, own = {}, set()
    for path in Path(diffloom.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            names = []
            if isinstance(node, ast.FunctionDef):
                own.add(node.name)
            elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self":
                names = [node.attr] * node.attr.startswith("_")
            elif isinstance(node, ast.ImportFrom) and not node.module.startswith("diffloom"):
                names = [each.name for each in node.names if "._" in f"{node.module}.{each.name}"]
            elif isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("getattr", "hasattr", "wrap"):
                names = [each.value for each in node.args[1:2] if str(getattr(each, "value", "")).startswith("_")]
            elif isinstance(node, ast.Call) and getattr(node.func, "id", None) == "wrap_present":
                names = [
                    each.value
                    for each in getattr(node.args[1], "elts", ())
                    if str(getattr(each, "value", "")).startswith("_")
                ]
            for name in names:
                found.setdefault(name, set()).add(path.name)
    return {name: files for name, files in found.items() if name not in own and not name.startswith("__")}


def names_in_code(source):
    """The names that a module's code defines or uses. Comments and docstrings do not count."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        names |= {getattr(node, field, None) for field in ("id", "attr", "name")}
    return names


def test_a_name_in_a_comment_or_a_docstring_does_not_count():
    source = '"""_in_docstring"""\nself._kept_longer = 1  # _in_comment\n'
    assert names_in_code(source) - {None} == {"self", "_kept_longer"}


def test_every_private_name_is_listed():
    assert uses().keys() == OWNERS.keys()


@pytest.mark.parametrize("name", OWNERS)
def test_a_private_name_is_still_there(name):
    owner = importlib.import_module(OWNERS[name]) if isinstance(OWNERS[name], str) else OWNERS[name]
    is_there = hasattr(owner, name) or (inspect.ismodule(owner) and name in names_in_code(inspect.getsource(owner)))
    assert is_there, f"{name} has left {OWNERS[name]}; see what replaces it for {sorted(uses()[name])}"
