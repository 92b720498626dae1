"""Scripts are split into words as their shells do, and YAML's aliases are bounded."""

import json
import shutil
import subprocess
import sys
import tracemalloc

import pytest

from diffloom.errors import InputError
from diffloom.interop.trainers.command_lines import options_of_script
from diffloom.interop.trainers.shells import commands_of, shell_of
from diffloom.io.yaml_files import load_yaml
from support.commands import refusal

SH = [
    'RUN --a adamw \\--b="c d.txt" --e="1" \\\n  --f 8e-4 \\',
    "RUN --a my\\ fox --b 'it'\\''s $NOT' \"q\\\"\\$x\\y\" a#b # rest\n",
    "RUN --a 1 \\\n# --b 2 \\\n  true\n",
    "RUN --na\\\nme 'x;y' \"a|b\" '' >/dev/stdout 2>&1",
    "A='x  y'\nexport B=\"$A/z\"\nE=\nRUN $A \"$B\" ${A}b '$A' $E",
    'LIST=(\n --a "b c" # why\n --d\n)\nX=1 RUN "${LIST[@]}" && true',
    'RUN "two\nlines" "one \\\nline"',
]
POWERSHELL = [
    "RUN --a C:\\my\\fox `\n --b='it''s' \"a`\"b\" # rest\n",
    '$Name = "my fox"\n<# not\nthis #>\nRUN --a $name "--b=$Name/x" \'$Name\'; $x = 1',
    '$list = @(\n "--a", "b c",\n "--d"\n)\n$env:B = "e"\nRUN @list $env:B',
]


def words(text, suffix):
    [command] = (each for each in commands_of(text, shell_of(text, suffix), "script") if "RUN" in each)
    return command[command.index("RUN") + 1 :]


@pytest.mark.parametrize(
    ("program", "suffix", "text"),
    [*(("bash", ".sh", each) for each in SH), *(("pwsh", ".ps1", each) for each in POWERSHELL)],
)
def test_the_words_are_those_that_the_shell_passes(program, suffix, text, tmp_path):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    (echo := tmp_path / "echo.py").write_text("import json, sys; print(json.dumps(sys.argv[1:]))")
    (script := tmp_path / f"run{suffix}").write_text(text.replace("RUN", f"{sys.executable} {echo}") + "\n")
    passed = subprocess.run([program, script], capture_output=True, text=True, check=True).stdout
    assert words(text, suffix) == json.loads(passed)


def test_a_batch_file_has_no_single_quotes_and_keeps_backslashes():
    text = 'rem it\'s mine\nSET Dir="C:\\my data"\nset "N=a b"\nRUN --a %dir% ^\n --b it\'s "%N%" x^&y;z & pause'
    assert words(text, ".bat") == ["--a", "C:\\my data", "--b", "it's", "a b", "x&y;z"]


@pytest.mark.parametrize(
    ("launcher", "processes"),
    [
        ("accelerate launch --num_processes 4 --num_cpu_threads_per_process $(nproc)", "4"),
        ("accelerate launch --multi_gpu --gpu_ids 0,2,3", 3),
        ("accelerate launch --config_file two.yaml", 2),
        ("torchrun --nproc-per-node=2 --nnodes 3", 6),
        ("python", None),
    ],
)
def test_the_launcher_gives_the_number_of_processes(launcher, processes, tmp_path):
    (tmp_path / "two.yaml").write_text("num_processes: 2")
    options = options_of_script(f"{launcher} train_network.py --seed 1", tmp_path / "run.sh")
    assert options.get("num_processes") == processes


@pytest.mark.parametrize(
    ("options", "cause"), [("--seed $(date +%s)", "variable"), ("--seed 1 \\ \n --sdpa \\\n", "space after")]
)
def test_what_a_script_does_not_settle_is_refused(options, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        options_of_script(f"python train_network.py {options}", tmp_path / "run.sh")


def nested(first, level):
    lines = [f"a{n}: &a{n} " + level.format(",".join([f"*a{n - 1}"] * 9)) for n in range(1, 12)]
    return "\n".join([f"a0: &a0 {first}", *lines])


@pytest.mark.parametrize("aliases", [nested("[x]", "[{}]"), nested("{x: 1}", "{{<<: [{}]}}")], ids=["lists", "merges"])
@pytest.mark.parametrize("use", ["config: {process: [{train: {steps: *a11}}]}", "steps: *a11", "datasets: *a11"])
def test_nested_aliases_are_refused_in_little_memory(aliases, use, tmp_path):
    (file := tmp_path / "a.yaml").write_text(f"{aliases}\n{use}")
    assert "aliases" in refusal("data", file)
    assert "aliases" in refusal("train", "starter", tmp_path, "-o", tmp_path / "run", f"optimizer.args={aliases}")
    tracemalloc.start()
    message = refusal("convert", file, "-o", tmp_path / "ours.yaml")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "aliases" in message
    assert peak < 50e6


def test_ordinary_aliases_are_read():
    assert load_yaml("a: &a {x: [1]}\nb: {<<: *a, y: *a}")["b"] == {"x": [1], "y": {"x": [1]}}
