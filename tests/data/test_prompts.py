import shutil

import pytest

from diffloom import InputError
from diffloom.data.prompts import read_prompts
from diffloom.options import Prompt
from support.commands import invoke, succeed
from support.stock import difference, draw, load_stock


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", '"Hi" on a sign, red\r\n\r\nan owl'),
        ("a.tsv", 'Prompt\tCategory\tNote\n"Hi" on a sign, red\tWriting\t\nan owl\tAnimals\n'),
        ("a.csv", 'Prompts for Monday\nid,prompt\n1,"""Hi"" on a sign, red"\n,\n2,an owl\n'),
        ("a.csv", 'prompt\n"Hi" on a sign, red\nan owl\n'),
        ("a.csv", '```csv\nprompt,seed\n"""Hi"" on a sign, red",\nan\xa0owl,\n```\n'),
        ("a.jsonl", '{"prompt": "\\"Hi\\" on a sign, red"}\n\n{"Prompt": "an owl", "seed": null}\n'),
    ],
)
def test_formats(name, content, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    assert read_prompts(tmp_path / name) == [Prompt('"Hi" on a sign, red'), Prompt("an owl")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("prompt,seed\na fox,1.2E+11", "line 2: its seed is"),
        ("prompt,size\na fox,512\na fox,huge", "line 3: 'huge' is not a size"),
        ("prompt,seed\na fox, asleep,1", "line 2, has more cells"),
        ("prompt,seed\n,1", "line 2: it has no prompt"),
        ("a fox,1", "no header with a column named prompt"),
    ],
)
def test_bad_rows_are_named(content, message, tmp_path):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        read_prompts(tmp_path / "a.csv")


def test_stray_quotation_marks_do_not_join_rows(tmp_path):
    (tmp_path / "a.tsv").write_text('prompt\tseed\n"Hi\t4.2E+01\na nail of 3"\t7\n')
    assert read_prompts(tmp_path / "a.tsv") == [Prompt('"Hi', seed=42), Prompt('a nail of 3"', seed=7)]


def test_a_rows_settings_beat_the_commands(tiny, tmp_path):
    (tmp_path / "a.csv").write_text("prompt;Negative Prompt;seed;size\na fox;;;\nan owl;blurry;42.0;24X40\nsnow;;;")
    options = ("--count=2", "--batch-size=4", "--seed=5", "--size=32", "--steps=3", "--dtype=fp32")
    images = succeed("generate", tiny("sd"), "--prompts", tmp_path / "a.csv", "-o", tmp_path / "out", *options)[
        "images"
    ]
    assert [image["seed"] for image in images] == [5, 6, 42, 43, 9, 10]
    stock = load_stock(tiny("sd"))
    assert difference(images[3]["path"], draw(stock, "an owl", 43, (24, 40), negative_prompt="blurry")) <= 1
    assert difference(images[4]["path"], draw(stock, "snow", 9)) <= 1


def test_guidance_steps_and_adapters_by_row(tiny, adapter, tmp_path):
    shutil.copy(adapter("sd"), tmp_path / "ink.safetensors")
    rows = "a fox,1,1.5,2,,red", "a fox,1,9,4,ink.safetensors:0.5,blue", "a fox,1,9,4,,"
    (tmp_path / "a.csv").write_text("\n".join(["prompt,seed,guidance,steps,lora,colour", *rows]))
    words = "--prompts", tmp_path / "a.csv", "--size=32", "--dtype=fp32", "--batch-size=3", "-o", tmp_path / "out"
    assert invoke("generate", tiny("sd"), *words).stderr.count("ignoring colour") == 1
    for index, (guidance, steps, adapters) in enumerate([(1.5, 2, []), (9, 4, [(adapter("sd"), 0.5)]), (9, 4, [])]):
        expected = draw(load_stock(tiny("sd"), adapters), "a fox", steps=steps, guidance_scale=guidance)
        assert difference(tmp_path / "out" / f"{index:05}.png", expected) <= 1


def test_kohyas_sample_prompts(tmp_path, caplog):
    (path := tmp_path / "a.txt").write_text(
        "# foxes\na fox --n blurry, dark --w 64 --h 32 --d 7 --l 5 --s 2\n\nan owl --d 9"
    )
    assert read_prompts(path, "a1111") == [
        Prompt("a fox", "blurry, dark", 7, "64x32", 2, 5.0),
        Prompt("an owl", seed=9),
    ]
    assert not caplog.text
    with pytest.raises(InputError, match="`prompt_syntax` a1111"):
        read_prompts(path)
    path.write_text("a fox --g 3.5 --l 1")
    assert read_prompts(path, "a1111")[0].guidance == 3.5
    path.write_text("a fox --g 3.5 --l 4")
    with pytest.raises(InputError, match="sets --l"):
        read_prompts(path, "a1111")
