"""Imports point down and never in a circle, and only the families know a model."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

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
    {"interop.trainers"},
    {"split", "weights", "data"},
    {"layers"},
    {"kernels"},
    {"device", "options"},
    {"runtime"},
    {"media"},
    {"interop.a1111"},
    {"loras"},
    {"io"},
    {"schema"},
    {"errors"},
]


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in PACKAGE.rglob("*.py")}


def imports_of(module):
    """Every module of ours that one imports, also within functions and for type checking."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in MODULES)
        elif isinstance(node, ast.ImportFrom) and node.module in MODULES:
            for alias in node.names:
                yield name if (name := f"{node.module}.{alias.name}") in MODULES else node.module


def package_of(module):
    names = module.split(".")[1:] or ["__init__"]
    return ".".join(names[:2]) if names[0] == "interop" else names[0]


def test_imports_point_down():
    level = {name: depth for depth, names in enumerate(LEVELS) for name in names}
    pairs = [(module, other) for module in MODULES for other in imports_of(module)]
    crossing = [(module, other) for module, other in pairs if package_of(module) != package_of(other)]
    assert [pair for pair in crossing if level[package_of(pair[1])] <= level[package_of(pair[0])]] == []


def test_there_is_no_import_cycle():
    graph = {module: set(imports_of(module)) - {module} for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_help_imports_no_torch():
    program = "import sys, diffloom.cli as c; c.main(['train', '--help'], standalone_mode=False); "
    program += "sys.exit('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "lora.rank" in done.stdout


def words_of(text):
    """Lower-case words between spaces: `ZImagePipeline` and `z_image_pipeline` give ` z image pipeline `."""
    return f" {' '.join(re.findall(r'[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+', text)).lower()} "


FAMILY_NAMES = {
    *(words_of(name.rstrip("0123456789")) for name in FAMILIES),
    *(words_of(re.match(r"[A-Za-z -]+", family.title)[0]) for family in FAMILIES.values()),
}
NETWORK_NAMES = {*map(words_of, ["unet", "UNet", "gemma", "mistral", "t5", "clip_l", "clip_g", "clip_text", "lora_te"])}
NETWORK_NAMES |= {*map(words_of, ["text_model", "safety_checker"])}
TITLES = {family.title for family in FAMILIES.values()}
LAYER_NAMES = {"to_q", "to_k", "to_v", "to_out", "q_proj", "attn1", "attn2", "x_embedder", "down_blocks"}
# The text_encoder and vae options have the names of components. A1111's routes and tags, and kohya's metadata, have
# their own words. A shift can follow a family's published formula, and captioning names its default model.
ALLOWED = {
    "vae": ("api.py", "options.py", "commands/serve.py", "generation/metadata.py", "media/records.py", "training/"),
    "text_encoder": ("training/conflicts.py", "training/request.py"),
    "sd_model_name": ("training/run/publishing.py",),
    "ss_sd_model_name": ("training/run/publishing.py",),
    **dict.fromkeys(("flux", "krea", "qwen"), ("training/objectives/denoising_",)),
    "Qwen/Qwen3-VL-2B-Instruct": ("commands/caption.py",),
    "bicubic+accurate_rnd+full_chroma_int": ("data/display.py",),
}
OTHER_PROGRAMS = ("interop/", "serving/a1111/")


def names_a_model(text):
    return text in LAYER_NAMES or any(name in words_of(text) for name in FAMILY_NAMES | NETWORK_NAMES)


def declared_by_families():
    """The names of the components and of the denoisers' arguments."""
    declared = {"latent_channels"}
    for family in FAMILIES.values():
        interface = family.denoiser.interface
        declared |= {*interface.activations, *interface.exact, interface.time}
        declared |= {component.name for component in family.components}
        declared |= {encoder.tokenizer for encoder in family.text_encoders}
    return declared - {"controlnet", "sample", "guidance", "processor", "x", "t"}  # We use these words too.


def model_words_in(source, declared):
    """The names and strings in code that belong to a model. Docstrings, comments and messages may name one."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        is_text = isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings
        is_one_word = is_text and " " not in node.value.strip()
        if is_text and (node.value in declared | TITLES or (is_one_word and names_a_model(node.value))):
            yield node.value
        for field in ("id", "attr", "arg", "name", "module"):
            if isinstance(name := getattr(node, field, None), str) and names_a_model(name):
                yield name


@pytest.mark.parametrize("name", FAMILIES)
def test_each_familys_name_would_be_found(name):
    title = FAMILIES[name].title
    for source in (f"is_{name} = True", f"kind == {name!r}", f"title == {title!r}"):
        assert list(model_words_in(source, set())), source
    assert not list(model_words_in(f"wanted = NetworkReader()  # {title}", set()))


def test_only_families_know_a_model():
    declared = declared_by_families()
    found = set()
    for path in MODULES.values():
        place = path.relative_to(PACKAGE).as_posix()
        if not place.startswith(("families/", "spec/", *OTHER_PROGRAMS)):
            words = model_words_in(path.read_text(), declared)
            found |= {f"{place}: {word}" for word in words if not place.startswith(ALLOWED.get(word, ()))}
    assert not found, "\n".join(sorted(found))
