"""Fill listings of published files' keys and shapes with seeded values, and check that each loads and takes effect.

    python tools/real_keys.py FOLDER [PATTERN]

FOLDER holds one JSON file of {"key": [shape]} for each published file, named as below. The models have their published
widths. SD and SDXL have their depths too, and the rest one block of each kind.
An adapter is also read for the whole model.
It takes some 20 GB of memory and 30 GB of temporary files.
"""

import fnmatch
import functools
import gc
import json
import logging
import re
import shutil
import sys
import tempfile
import time
import zlib
from pathlib import Path
from unittest import mock

import torch
from accelerate import init_empty_weights
from diffusers.loaders.single_file_utils import convert_flux2_transformer_checkpoint_to_diffusers as convert_flux2
from diffusers.loaders.single_file_utils import convert_flux_transformer_checkpoint_to_diffusers
from diffusers.loaders.single_file_utils import convert_z_image_transformer_checkpoint_to_diffusers as convert_z_image
from PIL import Image
from safetensors.torch import load_file, save_file

import diffloom
from diffloom.assembly.model import Model
from diffloom.families.file_kinds import base_of
from diffloom.families.published.architectures import ARCHITECTURES, klein
from diffloom.io import logs
from diffloom.options import ModelChoice
from diffloom.weights.adapter_parsing import parse_adapter
from diffloom.weights.networks import empty_network, shapes_of

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))
import published

LATER_BLOCKS = re.compile(
    r"(?:(?:double|single|transformer)_blocks|encoder[._]block)[._][1-9]|(?:\b(?<!encoder\.)|_unet_)(?:blocks|layers|noise_refiner|context_refiner)[._][1-9]"
)
ADAPTERS = {"sd": "sd15-lo*", "sdxl": "sdxl-lo*", "flux": "flux1-[ld]o[rk]*"}
ADAPTERS |= {
    "zimage": "z-image-lora*",
    "klein": "flux2-klein-4b-lora*",
    "qwen": "qwen-image-lora*",
    "krea": "krea2-lora*",
}
ONE_BLOCK = {
    "zimage": {"n_layers": 1},
    "klein": {"num_single_layers": 1},
    "klein-9b": {"num_layers": 1, "num_single_layers": 1},
    "qwen": {"num_layers": 1},
    "qwen-encoder": {"num_layers": 1},
    "krea": {"num_layers": 1},
}


def _one_block_of(name):
    with init_empty_weights():
        networks = klein(32, width=4096) if name == "klein-9b" else ARCHITECTURES[name.partition("-")[0]]()
        denoiser, encoder = networks["transformer"], networks["text_encoder"]
        networks["transformer"] = type(denoiser).from_config(denoiser.config, **ONE_BLOCK[name])
        if name == "qwen-encoder":
            encoder.config.text_config.update({"intermediate_size": 18944, "vocab_size": 152064})
            networks["text_encoder"] = type(encoder)(encoder.config)
    return networks


def seeded(shapes, dtype=torch.float16):
    tensors = {}
    for key, shape in shapes.items():
        values = torch.rand(shape, generator=torch.Generator().manual_seed(zlib.crc32(key.encode()))).mul_(2).sub_(1)
        if key.endswith("position_ids"):
            tensors[key] = torch.arange(shape[-1]).view(shape)
        elif key.endswith(("alpha", "_scale", "scale_weight", "scale_input", "running_var")):
            tensors[key] = (0.6 + 0.1 * values).to(torch.float32) * (16 if key.endswith("alpha") else 1)
        elif key.endswith(("scaled_fp8", "num_batches_tracked", "__")):
            tensors[key] = torch.zeros(shape)
        elif len(shape) > 1:
            tensors[key] = values.mul_(
                values[0].numel() ** -0.5 * (3 if "cond_embedding" in key or "hint" in key else 1)
            ).to(dtype)
        else:
            tensors[key] = (0.02 * values + key.endswith(("weight", "scale"))).to(dtype)
    return tensors


class Checks:
    def __init__(self, listings, scratch):
        self.listings, self.scratch, self.models = listings, scratch, {}

    def shapes(self, name, is_whole=False):
        listed = json.loads((self.listings / f"{name}.json").read_text())
        is_cut = not (is_whole or name.startswith(("sd", "clip", "flux2-vae")) or "controlnet" in name)
        return {key: shape for key, shape in listed.items() if not (is_cut and LATER_BLOCKS.search(key))}

    def write(self, name, tensors):
        save_file(tensors, path := self.scratch / f"{name}.safetensors")
        return path

    def base(self, name):
        """Configs without weights, or for the newer families a seeded model."""
        if not (folder := self.scratch / name).exists() and name in ONE_BLOCK:
            published.save(name, folder, networks=_one_block_of(name))
        elif name.endswith("-full") and not folder.exists():
            published.save(name, folder, weights=False)
        elif not folder.exists():
            published.save("flux-full" if name == "flux" else name, folder, weights=False)
            changes = {"text_encoder": {"num_hidden_layers": 12}}
            if name == "sdxl":
                changes["text_encoder_2"] = {"num_hidden_layers": 32}
            if name == "flux":
                changes |= {
                    "text_encoder_2": {"num_layers": 1},
                    "transformer": {"num_layers": 1, "num_single_layers": 1},
                }
            for component, values in changes.items():
                path = folder / component / "config.json"
                path.write_text(json.dumps(json.loads(path.read_text()) | values))
        return folder

    def checkpoint(self, family):
        """The model that the family's adapters are tried on."""
        if family in ONE_BLOCK:
            return self.base(family)
        name = {"sd": "sd15-checkpoint-ldm", "sdxl": "sdxl-checkpoint-sgm", "flux": "flux1-dev-checkpoint-all-in-one"}[
            family
        ]
        if family not in self.models:
            self.models[family] = self.write(name, seeded(self.shapes(name)))
        return self.models[family]

    def image(self, family, model=None, prepare=None, call=(), **options):
        gc.collect()
        model = model or self.checkpoint(family)
        pipeline = diffloom.load(model, base=self.base(family) if model.is_file() else None, dtype="fp32", **options)
        pipeline.set_progress_bar_config(disable=True)
        if prepare:
            prepare(pipeline)
        steps = 2 if family in ONE_BLOCK else 1
        call = {
            "width": 64,
            "height": 64,
            "num_inference_steps": steps,
            "generator": torch.manual_seed(0),
            **dict(call),
        }
        image = torch.from_numpy(pipeline(prompt="a EasyNegative fox", output_type="np", **call).images)
        assert image.isfinite().all()
        assert image.std() > 0
        return image

    def whole_checkpoint(self, family, expected_base):
        assert expected_base in base_of(self.checkpoint(family), None)
        self.plain(family)
        return "generated"

    def plain(self, family):
        if (family, "plain") not in self.models:
            self.models[family, "plain"] = self.image(family)
        return self.models[family, "plain"]

    def adapter(self, family, name):
        layers = ""
        if family == "flux" or family in ONE_BLOCK:
            target = Model.open(ModelChoice(str(self.base(f"{family}-full"))), weights=False).adapter_target()
            whole = parse_adapter(name, seeded(self.shapes(name, is_whole=True)), {}, target)
            layers = f"{sum(map(len, whole.values()))} layers of the whole model; "
        path = self.write(name, seeded(self.shapes(name)))
        merged = self.image(family, lora=path)
        switched = self.image(family, prepare=lambda pipeline: pipeline.load_lora_weights(path))
        effect, gap = ((merged - other).abs().max() * 255 for other in (self.plain(family), switched))
        assert gap < min(0.05 * effect, 2), (gap, effect)
        return f"{layers}moves the image by {effect:.2f}/255, merged and switchable agree within {gap:.3f}"

    def embedding(self):
        path = self.write("EasyNegative", seeded(self.shapes("sd15-embedding-easynegative")))
        effect = (self.image("sd", embedding=path) - self.plain("sd")).abs().max() * 255
        assert effect > 0.01
        return f"moves the image by {effect:.2f}/255"

    def loose_parts(self, denoiser):
        """The other networks come out of the all-in-one file, as their own files have them."""
        whole, parts = load_file(self.checkpoint("flux")), {}
        for name, prefix in (("vae", "vae."), ("text_encoder_2", "text_encoders.t5xxl.transformer.")):
            parts[name] = self.write(
                name, {key.removeprefix(prefix): whole[key] for key in whole if key.startswith(prefix)}
            )
        parts["text_encoder"] = self.write("clip_l", seeded(self.shapes("clip-l-text-encoder")))
        return self.image("flux", denoiser, part=parts)

    def denoiser_alone(self):
        self.loose_parts(path := self.write("flux1-dev", seeded(self.shapes("flux1-dev-checkpoint-bfl"))))
        assert base_of(path, None).endswith("FLUX.1-dev")
        return "generated with loose encoders and a loose VAE"

    def scaled_fp8(self):
        stored = seeded(self.shapes("flux1-dev-checkpoint-comfy-fp8-scaled.partial"), torch.float8_e4m3fn)
        plain = {key: each.float() for key, each in stored.items() if key.endswith((".weight", ".bias", ".scale"))}
        for key in filter(lambda key: key.endswith("scale_weight"), stored):
            plain[key.replace("scale_weight", "weight")] *= stored[key]
        converted = self.write(
            "converted",
            {key: each.clone() for key, each in convert_flux_transformer_checkpoint_to_diffusers(plain).items()},
        )
        gap = (self.loose_parts(self.write("fp8", stored)) - self.loose_parts(converted)).abs().max() * 255
        assert gap < 1
        return f"within {gap:.3f}/255 of diffusers' conversion of its values"

    def diffusers_folder(self):
        folder = self.scratch / "juggernaut"
        shutil.copytree(self.base("sdxl"), folder)
        for component in ("unet", "vae", "text_encoder", "text_encoder_2"):
            stem = "model" if "text" in component else "diffusion_pytorch_model"
            tensors = seeded(self.shapes(f"sdxl-juggernaut-v9-diffusers-{component.replace('_', '-')}"))
            save_file(tensors, folder / component / f"{stem}.fp16.safetensors")
        self.image("sdxl", folder)
        shutil.rmtree(folder)
        return "generated"

    def names_only(self):
        source = Model.open(ModelChoice(str(self.base("flux-full"))), weights=False).source
        ours = {name: shapes_of(empty_network(source, name)).keys() for name in ("transformer", "text_encoder_2")}
        listed = {
            name: self.shapes(f"flux1-{name}.names-only", True).keys()
            for name in ("dev-diffusers-transformer", "schnell-diffusers-transformer", "t5xxl")
        }
        assert listed["dev-diffusers-transformer"] == ours["transformer"]
        assert listed["schnell-diffusers-transformer"] == {key for key in ours["transformer"] if "guidance" not in key}
        assert listed["t5xxl"] == ours["text_encoder_2"] - {"encoder.embed_tokens.weight"}
        return "their keys are the networks'"

    def newer_names(self):
        for family, name in (("zimage", "z-image-turbo"), ("qwen", "qwen-image")):
            source = Model.open(ModelChoice(str(self.base(f"{family}-full"))), weights=False).source
            ours = {key: list(shape) for key, shape in shapes_of(empty_network(source, "transformer")).items()}
            assert ours == self.shapes(f"{name}-diffusers-transformer", True)
        return "their keys and shapes are the networks'"

    def newer_denoiser(self, family, name, base, convert):
        shapes = self.shapes(name)
        stored = seeded(shapes, torch.bfloat16)
        plain = {key: each.float() for key, each in stored.items() if not key.endswith("_scale")}
        for key in (key.removesuffix("_scale") for key in shapes if key.endswith("weight_scale")):
            stored[key] = stored[key].to(torch.float8_e4m3fn)
            plain[key] = stored[key].float() * stored[f"{key}_scale"]
        path = self.write(name, stored)
        assert base_of(path, None).endswith(base)
        converted = self.write("converted", {key: each.clone() for key, each in convert(plain).items()})
        del stored, plain
        gap = (self.image(family, path) - self.image(family, converted)).abs().max() * 255
        assert gap < 1
        return f"within {gap:.3f}/255 of diffusers' conversion of its values"

    def part(self, family, component, name):
        stored = seeded(self.shapes(name))
        for key in (key.replace("scale_weight", "weight") for key in stored if key.endswith("scale_weight")):
            stored[key] = stored[key].to(torch.float8_e4m3fn)
        changed = self.image(family, part={component: self.write(name, stored)})
        effect = (changed - self.plain(family)).abs().max() * 255
        assert effect > 0.01
        return f"moves the image by {effect:.2f}/255"

    def rotated_int8(self):
        name = "qwen-image-edit-2511-comfy-int8-convrot.partial"
        stored = seeded(self.shapes(name))
        for key in (key.removesuffix("_scale") for key in stored if key.endswith("weight_scale")):
            stored[key] = stored[key].to(torch.int8)
        try:
            self.image("qwen", self.write(name, stored))
        except diffloom.InputError as error:
            return f"refused: {error}"
        raise AssertionError("it was read")

    def controlled(self, family, name, option, **call):
        """Two control images must give two results."""
        file, argument = self.write(name, seeded(self.shapes(name))), "image" if family == "sd" else "control_image"
        first, second = (
            self.image(family, call={argument: Image.new("RGB", (64, 64), colour), **call}, **{option: file})
            for colour in ("black", "white")
        )
        effect = (first - second).abs().max() * 255
        assert effect > 0.001
        return f"the control image moves the result by {effect:.3f}/255"

    def all(self):
        yield "sd15-checkpoint-ldm", lambda: self.whole_checkpoint("sd", "stable-diffusion-v1-5")
        yield "sd15-embedding-easynegative", self.embedding
        yield "flux1-dev-checkpoint-all-in-one", lambda: self.whole_checkpoint("flux", "FLUX.1-dev")
        yield "flux1-dev-checkpoint-bfl, clip-l-text-encoder", self.denoiser_alone
        yield "flux1-dev-checkpoint-comfy-fp8-scaled", self.scaled_fp8
        yield "flux1-*.names-only", self.names_only
        yield "sdxl-juggernaut-v9-diffusers-*", self.diffusers_folder
        yield "sdxl-checkpoint-sgm", lambda: self.whole_checkpoint("sdxl", "xl-base")
        yield "{z-image-turbo,qwen-image}-diffusers-transformer", self.newer_names
        for check, family, name, *rest in (
            (self.newer_denoiser, "zimage", "z-image-turbo-checkpoint-comfy.partial", "Turbo", convert_z_image),
            (self.newer_denoiser, "klein", "flux2-klein-4b-checkpoint-fp8-scaled.partial", "4B", convert_flux2),
            (self.newer_denoiser, "klein-9b", "flux2-klein-9b-checkpoint-bfl.partial", "9B", convert_flux2),
            (self.controlled, "sd", "sd15-controlnet-canny-diffusers", "controlnet"),
            (self.controlled, "flux", "flux1-controlnet-xlabs-canny", "controlnet"),
            (
                functools.partial(self.controlled, control_mode=2),
                "flux",
                "flux1-controlnet-instantx-union",
                "controlnet",
            ),
            (self.controlled, "flux", "flux1-control-lora-bfl-depth", "lora"),
        ):
            yield name, functools.partial(check, family, name, *rest)
        for family, component, name in (
            ("klein", "vae", "flux2-vae-bfl"),
            ("qwen-encoder", "text_encoder", "qwen-image-text-encoder-comfy-fp8-scaled.partial"),
        ):
            yield name, functools.partial(self.part, family, component, name)
        yield "qwen-image-edit-2511-comfy-int8-convrot", self.rotated_int8
        for family, pattern in ADAPTERS.items():
            for path in sorted(self.listings.glob(f"{pattern}.json")):
                yield path.stem, lambda family=family, path=path: self.adapter(family, path.stem)


def main(listings, pattern="*"):
    logs.configure(logging.WARNING)
    logs.quiet_libraries()
    failed = 0
    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict("os.environ", DIFFLOOM_CACHE=f"{scratch}/cache"):
        for name, check in Checks(Path(listings), Path(scratch)).all():
            if fnmatch.fnmatch(name, pattern):
                started = time.perf_counter()
                try:
                    result = f"ok      {name}: {check()}"
                except Exception as error:
                    result, failed = f"FAILED  {name}: {error!r}", failed + 1
                print(f"{result} ({time.perf_counter() - started:.0f} s)", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(bool(main(*sys.argv[1:])))
