import ast
import re
import subprocess
import sys
from pathlib import Path

import diffloom
from diffloom.families import FAMILIES

PACKAGE = Path(diffloom.__file__).parent
# From the top down. Packages on one level do not import each other.
LEVELS = [
    {"__main__"},
    {"cli"},
    {"__init__"},
    {"api", "doctor", "benchmarking"},
    {"commands", "results"},
    {"training", "serving", "captioning"},
    {"generation"},
    {"evaluation", "baseline"},
    {"planning"},
    {"assembly"},
    {"onnx"},
    {"families"},
    {"spec"},
    {"optimize"},
    {"launch"},
    {"split", "weights", "data"},
    {"layers"},
    {"kernels"},
    {"device", "options"},
    {"runtime"},
    {"media"},
    {"interop.a1111"},
    {"io"},
    {"errors"},
]


def part_of(names):
    if names[0] == "interop":
        return "interop.a1111" if "a1111" in names else "data"
    return names[0].removesuffix(".py")


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module == "diffloom":
            yield from (name.name if (PACKAGE / f"{name.name}.py").exists() else "__init__" for name in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("diffloom."):
            yield part_of(node.module.split(".")[1:])


def test_imports_point_down():
    level = {name: depth for depth, names in enumerate(LEVELS) for name in names}
    for path in PACKAGE.rglob("*.py"):
        own = part_of(path.relative_to(PACKAGE).parts)
        for other in imported_parts(path):
            assert other == own or level[other] > level[own], f"{path} imports {other}"


def test_help_imports_no_torch():
    program = "import sys, diffloom.cli as c; c.main(['train', '--help'], standalone_mode=False); "
    program += "sys.exit('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "lora.rank" in done.stdout


def words_in_code(path):
    """Names and strings, without docstrings and comments."""
    tree = ast.parse(path.read_text())
    docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and id(node) not in docstrings:
            yield "string", node.value
        for field in ("id", "attr", "arg", "name", "module"):
            if isinstance(name := getattr(node, field, None), str):
                yield "name", name


def test_only_families_know_a_model():
    models = re.compile(
        r"flux|sana|sdxl|stable.?diffusion|unet|gemma|(^|_)(t5|wan|clip_[lg]|clip_text)(_|$)|lora_te|text_model|safety_c",
        re.I,
    )
    layers = {"to_q", "to_k", "to_v", "to_out", "q_proj", "attn1", "attn2", "x_embedder", "down_blocks"}
    declared = {"latent_channels", "in_channels"}
    for family in FAMILIES.values():
        interface = family.denoiser.interface
        declared |= {*interface.activations, *interface.exact, interface.time}
        declared |= {each.name for each in family.components} - {"controlnet"}
        declared |= {name for encoder in family.text_encoders for name in (encoder.name, encoder.tokenizer)}
    # Our own settings and sizes have these names too. The last is an attribute of torch's convolution.
    declared -= {"sample", "guidance", "x", "t", "in_channels"}
    takes_the_option = (
        "options",
        "api",
        "metadata",
        "records",
        "pictures",
        "routes",
        "request",
        "config",
    )  # `vae` is one too.
    found = set()
    for path in PACKAGE.rglob("*.py"):
        place = path.relative_to(PACKAGE)
        for kind, word in words_in_code(path) if place.parts[0] not in ("families", "spec") else ():
            # These read other programs' words.
            if place.stem in ("other_trainers", "trainer_files", "prompt_syntax") or "trainers" in place.parts:
                continue
            if word == "vae" and (place.parts[0] in ("cli", "commands") or place.stem in takes_the_option):
                continue
            if word == "text_encoder" and place.stem in ("conflicts", "request"):  # The setting of that name.
                continue
            is_help = (place.parts[0] == "cli" or place.stem in ("sections", "settings", "config")) and " " in word
            is_ours = word == "flux" and place.stem in ("sections", "noise")  # A value of timesteps.shift.
            if (
                (models.search(word) and not (is_help or is_ours))
                or word in layers
                or (kind == "string" and word in declared)
            ):
                found.add(f"{place}: {word}")
    assert not found, sorted(found)
