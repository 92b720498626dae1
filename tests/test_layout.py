import ast
import subprocess
import sys
from pathlib import Path

import diffloom

PACKAGE = Path(diffloom.__file__).parent
# From the top down. Packages on one level do not import each other.
LEVELS = [
    {"__main__"},
    {"cli"},
    {"__init__"},
    {"api", "doctor"},
    {"training"},
    {"generation"},
    {"evaluation"},
    {"planning"},
    {"assembly"},
    {"onnx"},
    {"families"},
    {"optimize"},
    {"launch"},
    {"kernels", "split", "weights", "data"},
    {"core"},
]


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module == "diffloom":
            yield from (name.name if (PACKAGE / f"{name.name}.py").exists() else "__init__" for name in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("diffloom."):
            yield node.module.split(".")[1]


def test_imports_point_down():
    level = {name: depth for depth, names in enumerate(LEVELS) for name in names}
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for other in imported_parts(path):
            assert other == own or level[other] > level[own], f"{path} imports {other}"


def test_help_imports_no_torch():
    program = "import sys, diffloom.cli as c; c.main(['train', '--help'], standalone_mode=False); "
    program += "sys.exit('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "lora.rank" in done.stdout
