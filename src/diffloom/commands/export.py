"""`export`: an adapter or a denoiser, written for other programs."""

from pathlib import Path
from typing import Any

from diffloom.commands.keywords import Given, model_choice, take_load_options
from diffloom.errors import InputError, require_choice
from diffloom.io.adapter_choice import AdapterChoice
from diffloom.io.logs import log
from diffloom.io.storage import require_new_file, require_new_folder
from diffloom.options import parse_size


def export_lora(file: str, layout: str, output: str, given: Given) -> dict[str, Any]:
    """`given` has the `model` beside the options."""
    rest = dict(given)
    named, dtype = model_choice(rest), rest.pop("dtype", "fp32")
    require_choice("dtype", dtype, ("fp32", "fp16", "bf16"))
    if rest:
        raise InputError(f"{next(iter(rest))} is for exporting a denoiser to ONNX; leave it out")
    choice = AdapterChoice.parse(file)
    require_new_file(Path(output))

    from diffloom.assembly.model import Model
    from diffloom.assembly.presets import header_with_name
    from diffloom.device.capabilities import TORCH_DTYPES
    from diffloom.training.run.publishing import without_private
    from diffloom.weights.adapter_export import kohya_files, misread_by_a1111, write_diffusers, write_kohya
    from diffloom.weights.adapters import adapter_file, read_adapter
    from diffloom.weights.alphas import read_alpha_scales
    from diffloom.weights.few_step_settings import FewStepSettings
    from diffloom.weights.files import read_header

    model = Model.open(named, weights=False)
    target = model.adapter_target()
    adapter = read_adapter(choice, target)
    # Other keys describe the old layout, or hold a trainer's paths.
    stored = read_header(adapter_file(choice.path)).metadata
    if "diffloom" in stored:
        FewStepSettings.of_header(stored, choice.path)  # It refuses a damaged header.
        header = without_private(stored)
    else:
        header = {key: each for key, each in stored.items() if key.startswith("modelspec.")}
    header.pop("modelspec.hash_sha256", None)
    header |= model.family.adapters.kohya_header(model.source) | header_with_name(model.family, choice.path)
    if layout == "kohya" and misread_by_a1111(adapter):
        log.warning(
            "ComfyUI and Forge can load this DoRA, but A1111 itself scales it along the wrong axis, and no small "
            "file can mend that; for A1111, train with method=lora"
        )
    files = kohya_files(Path(output), adapter, target) if layout == "kohya" else [Path(output)]
    for path in files:
        require_new_file(path)
    scales = read_alpha_scales(adapter_file(choice.path), target)
    if layout == "kohya":
        write_kohya(Path(output), adapter, target, header, TORCH_DTYPES[dtype], scales)
    else:
        header = {key: each for key, each in header.items() if key not in ("ss_network_alpha", "ss_network_args")}
        write_diffusers(Path(output), adapter, target, header | scales.header, TORCH_DTYPES[dtype])
    pair = {"file": str(files[0]), "files": list(map(str, files))} if len(files) > 1 else {"file": output}
    return pair | {"format": layout, "layers": sum(map(len, adapter.values()))}


def export_onnx(output: str, given: Given) -> dict[str, Any]:
    rest = dict(given)
    size, opset = rest.pop("size", None), rest.pop("opset", None)
    choice, options = model_choice(rest), take_load_options(rest | {"engine": "onnx"})
    sides = parse_size(size) if size else None
    require_new_folder(Path(output))

    from diffloom.assembly.model import Model
    from diffloom.assembly.onnx_stages import Graphs

    model = Model.open(choice)
    manifest = Graphs(model, options, opset).export(model.image_size(sides), Path(output))
    return {"folder": output, **manifest}
