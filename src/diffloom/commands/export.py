"""The `export` command: a LoRA or a denoiser, written for other programs."""

from pathlib import Path
from typing import Annotated, Any

from diffloom.commands.keywords import model_choice
from diffloom.io.logs import log
from diffloom.io.storage import require_new_file, require_new_folder
from diffloom.loras.choice import AdapterChoice
from diffloom.options import AsText, CommaSeparated, LoadOptions, ModelKeywords, parse_size
from diffloom.schema import Option, keywords_of

_DenoiserOptions: Any = keywords_of(LoadOptions, only=["cuts", "lora", "attention_slice"])


class LoraExportKeywords(ModelKeywords):
    """The options of `export lora`."""

    model: str
    dtype: Annotated[
        AsText | None,
        Option("fp16 and bf16 make the file half as large.", choices=("fp32", "fp16", "bf16"), unset="fp32"),
    ] = None


class OnnxExportKeywords(ModelKeywords, _DenoiserOptions):
    """The options of `export onnx`."""

    model: str
    split: Annotated[CommaSeparated | None, Option("How many graphs to write.", metavar="stages=N", unset="one")] = None
    size: Annotated[AsText | None, Option("The image size.", metavar="WxH", unset="the model's native size")] = None
    opset: Annotated[int | None, Option("The ONNX opset, from 11 to 20.", unset="17")] = None
    dtype: Annotated[AsText | None, Option("The graphs' precision.", metavar="fp32|fp16", unset="fp32")] = None


def export_lora(file: str, layout: str, output: str, keywords: LoraExportKeywords) -> dict[str, Any]:
    """Write a LoRA in the `diffusers` or `kohya` layout, and return what `export lora --json` prints."""
    model_files = model_choice(keywords.given())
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

    model = Model.open(model_files, weights=False, raw_prompts=True)
    dtype = TORCH_DTYPES[keywords.dtype or "fp32"]
    target = model.adapter_target()
    adapter = read_adapter(choice, target)
    # Only part of the header is kept. The other keys describe the old layout, or hold a trainer's paths.
    stored = read_header(adapter_file(choice.path)).metadata
    if "diffloom" in stored:
        FewStepSettings.of_header(stored, choice.path)  # It refuses a damaged header.
        header = without_private(stored)
    else:
        header = {key: value for key, value in stored.items() if key.startswith("modelspec.")}
    header.pop("modelspec.hash_sha256", None)
    header |= model.family.adapters.kohya_header(model.source) | header_with_name(model.family, choice.path)
    if layout == "kohya" and misread_by_a1111(adapter):
        log.warning(
            "ComfyUI and Forge can load this DoRA, but A1111 itself scales it along the wrong axis, and no small "
            "file can correct that; for A1111, train with method=lora"
        )
    files = kohya_files(Path(output), adapter, target) if layout == "kohya" else [Path(output)]
    for path in files:
        require_new_file(path)
    scales = read_alpha_scales(adapter_file(choice.path), target)
    if layout == "kohya":
        write_kohya(Path(output), adapter, target, header, dtype, scales)
    else:
        header = {key: value for key, value in header.items() if key not in ("ss_network_alpha", "ss_network_args")}
        write_diffusers(Path(output), adapter, target, header | scales.header, dtype)
    written = {"file": str(files[0]), "files": list(map(str, files))} if len(files) > 1 else {"file": output}
    return written | {"format": layout, "layers": sum(map(len, adapter.values()))}


def export_onnx(output: str, keywords: OnnxExportKeywords) -> dict[str, Any]:
    """Write a model's denoiser as ONNX stages, and return what `export onnx --json` prints."""
    given = keywords.given()
    choice = model_choice(given)
    options = LoadOptions.parse(engine="onnx", **{name: given[name] for name in given.keys() - {"size", "opset"}})
    size = parse_size(keywords.size) if keywords.size else None
    require_new_folder(Path(output))

    from diffloom.assembly.model import Model
    from diffloom.assembly.onnx_stages import Graphs

    model = Model.open(choice)
    manifest = Graphs(model, options, keywords.opset).export(model.image_size(size), Path(output))
    return {"folder": output, **manifest}
