"""Every layout gives the samples of a clean folder, and what is wrong is named."""

import io
import json
import shutil
import tarfile
import unicodedata
import zipfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from diffloom.data import files, images
from support.commands import invoke, refusal, succeed
from support.datasets import blotches, encoded
from support.runs import losses, train

CAPTIONS = {"a.b.png": 'a "red" fox, asleep; zzz', "a.c.png": "café 007", "sub/é 1.png": "an owl"}
SIZES = [(48, 48), (70, 40), (40, 70)]
PNGS = {name: encoded(blotches(size, index)) for index, (name, size) in enumerate(zip(CAPTIONS, SIZES, strict=True))}
SIDECARS = {name.removesuffix("png") + "txt": caption.encode() for name, caption in CAPTIONS.items()}
ROWS = [{"file_name": name, "text": caption} for name, caption in CAPTIONS.items()]


def write(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def tar_of(contents, mode="w"):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode) as tar:
        for name, content in contents.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def zip_of(contents):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in contents.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def parquet_of(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer := io.BytesIO(), row_group_size=2)
    return buffer.getvalue()


def jsonl_of(rows):
    return "\n".join(map(json.dumps, rows)).encode()


EMBEDDED = [
    {"image": {"bytes": PNGS[name], "path": name}, "Caption": text, "label": 1} for name, text in CAPTIONS.items()
]
SPREADSHEET = (
    "sep=;\r\nMy photos;;\r\n\r\n File Name ;CAPTION;\r\n"
    '.\\A.B.PNG;"a ""red"" fox, asleep; zzz";\r\n;;\r\n'
    "C:\\Users\\me\\data\\a.c.png;café 007;\r\nsub\\é 1.png;an owl;\r\n"
)
CLUTTER = {"__MACOSX/._a.b.png": b"x", ".DS_Store": b"x", "Thumbs.db": b"x", "sub/._é 1.png": b"x", "desktop.ini": b"x"}
MASKS = dict.fromkeys(["a.b-masklabel.png", "a.c_mask.png", "masks/a.b.png"], PNGS["a.b.png"])
LAYOUTS = {
    "sidecars": PNGS | SIDECARS | CLUTTER | MASKS,
    "decomposed-names": {unicodedata.normalize("NFD", name): content for name, content in PNGS.items()} | SIDECARS,
    "other-metadata": PNGS
    | SIDECARS
    | {"metadata.jsonl": jsonl_of({"file_name": name, "license": "cc"} for name in PNGS)},
    "other-extensions": {f"{name[:-4]}.img": png for name, png in PNGS.items()}
    | SIDECARS
    | {"a.png.bak": PNGS["a.b.png"]},
    "jsonl": PNGS | {"metadata.jsonl": jsonl_of(ROWS[::-1])},
    "spreadsheet": PNGS | {"Metadata.CSV": SPREADSHEET.encode("utf-16")},
    "parquet-metadata": PNGS | {"metadata.parquet": parquet_of(ROWS)},
    "parquet-images": {"data/train-0.parquet": parquet_of(EMBEDDED), "data/test-0.parquet": parquet_of(EMBEDDED[:1])},
    "webdataset": {"000.tar": tar_of(PNGS | SIDECARS)},
    "webdataset-json": {
        "000.tar.gz": tar_of(
            PNGS
            | {
                name[:-3] + "json": json.dumps({"caption": text, "url": "x"}).encode()
                for name, text in CAPTIONS.items()
            },
            "w:gz",
        )
    },
}


@pytest.mark.parametrize("is_zipped", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, is_zipped, tmp_path):
    contents = LAYOUTS[layout]
    data = write(
        tmp_path / "data",
        {"photos.zip": zip_of({f"top/{name}": each for name, each in contents.items()})} if is_zipped else contents,
    )
    report = succeed("data", data / "photos.zip" if is_zipped else data, "--export", tmp_path / "out")
    assert [(each["caption"], (each["width"], each["height"])) for each in report["samples"]] == list(
        zip(CAPTIONS.values(), SIZES, strict=True)
    )
    for index, (name, caption) in enumerate(CAPTIONS.items()):
        assert np.array_equal(Image.open(tmp_path / "out" / f"{index:05}.png"), Image.open(io.BytesIO(PNGS[name])))
        assert (tmp_path / "out" / f"{index:05}.txt").read_text() == caption


@pytest.mark.parametrize("layout", ["parquet-images", "webdataset"])
def test_a_packed_dataset_trains_as_a_folder_does(layout, tiny, tmp_path):
    packed = write(tmp_path / "packed", LAYOUTS[layout])
    train(tiny("sd"), next(packed.rglob("*0.tar"), None) or packed, tmp_path / "first")
    shutil.rmtree(tmp_path / "cache")
    train(tiny("sd"), write(tmp_path / "plain", PNGS | SIDECARS), tmp_path / "second")
    assert losses(tmp_path / "first") == losses(tmp_path / "second")


def test_a_hub_dataset(tmp_path, monkeypatch):
    import huggingface_hub

    repository = tmp_path / "hub" / "datasets--owner--photos"
    write(repository / "snapshots" / ("1" * 40), LAYOUTS["parquet-images"])
    write(repository, {"refs/main": b"1" * 40})
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    assert [each["caption"] for each in succeed("data", "owner/photos")["samples"]] == list(CAPTIONS.values())


@pytest.mark.parametrize("tag", ["<lora:ink:1>", "<locon:ink:1>", "<embedding:ink>"])
def test_a_prompt_tag_in_a_caption_is_reported(tag, tmp_path):
    data = write(tmp_path / "data", PNGS | SIDECARS | {"a.c.txt": f"a fox {tag}".encode()})
    assert "tags such as <lora:…> in the captions of a.c.png" in succeed("data", data)["problems"][0]


def test_kohya_folders(tmp_path):
    png = PNGS["a.b.png"]
    write(
        tmp_path / "data",
        {"10_sks dog/a.png": png, "10_sks dog/b.png": png, "10_sks dog/b.txt": b"own", "2024_trip/gas_mask.png": png},
    )
    report = succeed("data", tmp_path / "data")
    assert [(each["caption"], each["repeats"]) for each in report["samples"]] == [("sks dog", 10), ("own", 10), ("", 1)]
    assert (report["missing_captions"], len(report["duplicates"][0])) == (1, 3)
    assert "2024_trip/gas_mask.png" in report["problems"][0]


def test_a_zip_named_as_a_kohya_folder(tmp_path):
    write(tmp_path, {"10_sks dog.zip": zip_of({"a.png": PNGS["a.b.png"], "more.zip": b""})})
    report = succeed("data", tmp_path / "10_sks dog.zip")
    assert [(each["caption"], each["repeats"]) for each in report["samples"]] == [("sks dog", 10)]
    assert "did not read more.zip" in report["problems"][0]


def test_metadata_that_contradicts_a_caption_file(tmp_path):
    data = write(tmp_path / "data", PNGS | SIDECARS | {"a.c.txt": b"edited", "metadata.jsonl": jsonl_of(ROWS)})
    assert "a.c.png has one caption in the metadata and another in a.c.txt" in succeed("data", data)["problems"][0]
    assert succeed("data", data, "--caption-column=text")["problems"] == []


def test_an_unclear_caption_column_is_asked_for(tmp_path):
    data = write(tmp_path / "data", PNGS | {"metadata.jsonl": jsonl_of([row | {"prompt": "other"} for row in ROWS])})
    assert "could be text or prompt" in refusal("data", data)
    assert {each["caption"] for each in succeed("data", data, "--caption-column=Prompt")["samples"]} == {"other"}


def test_bad_rows_are_all_named_and_unlisted_images_kept(tiny, tmp_path):
    write(tmp_path, {"secret.png": PNGS["a.b.png"]})
    names = ["a.b.png", "../secret.png", str(tmp_path / "secret.png"), "absent.png", "A.B.png"]
    data = write(
        tmp_path / "data", PNGS | {"metadata.jsonl": jsonl_of({"file_name": name, "text": name} for name in names)}
    )
    report = succeed("data", data)
    assert [each["image"] for each in report["samples"]] == list(PNGS)
    expected = [
        "line 2: '../secret.png' points outside",
        "outside",
        "line 4: 'absent.png' is not among",
        "different caption",
        "2 image(s) are not in",
    ]
    assert all(part in problem for part, problem in zip(expected, report["problems"], strict=False))
    assert "4 problem(s)" in refusal("train", tiny("sd"), data, "-o", tmp_path / "run")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.zip", zip_of({"../../evil.png": b"x"}), "points outside"),
        ("a.zip", zip_of({"C:\\evil.png": b"x"}), "points outside"),
        ("a.tar", tar_of({"/evil.png": b"x"}), "points outside"),
        ("a.zip", zip_of({"zeros.png": bytes(10**6)}), "expands over 100 times"),
        ("a.tgz", tar_of({"zeros.png": bytes(10**6)}, "w:gz"), "expands over 100 times"),
        ("a.zip", zip_of(PNGS)[:-50], "cannot be unpacked"),
        ("a.tar", tar_of(PNGS)[:1000], "is cut off"),
        ("a.parquet", parquet_of(EMBEDDED)[:-9], "is cut off"),
        ("a.png", encoded(Image.new("1", (300, 300))), "pixels; scale it down"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_limits_and_damage(name, content, message, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_ALWAYS_ALLOWED_BYTES", 10**5)
    monkeypatch.setattr(images, "MAX_PIXELS", 80_000)
    assert message in refusal("data", write(tmp_path / "data", {name: content}) / name)
    assert not list(tmp_path.rglob("evil.png"))


def test_the_report_with_a_model_and_a_sheet(tiny, tmp_path):
    data = write(tmp_path / "data", PNGS | SIDECARS | {"a.c.txt": b"long " * 30, "\x1b[2J.png": b"broken"})
    result = invoke("data", data, "--model", tiny("flux"), "--resolution=32", "--sheet", tmp_path / "sheet.png")
    assert "cut off by tokenizer: 1 (a.c.png)" in result.stdout
    assert "tokenizer_2" not in result.stdout
    assert "32x32: 1" in result.stdout
    assert "\\x1b[2J.png is empty, damaged" in result.stdout
    centre = blotches(SIZES[0], 0).getpixel((24, 24))
    assert Image.open(tmp_path / "sheet.png").getpixel((124, 142)) == pytest.approx(centre, abs=10)
