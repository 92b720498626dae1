"""Seeded property tests: what a standard writer wrote is read back, and nothing else crashes a reader."""

import contextlib
import csv
import io
import json
import unicodedata

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from diffloom import InputError
from diffloom.data.buckets import Crop, bucket_of
from diffloom.data.files import _member_parts
from diffloom.data.images import BadImageError, checked_size, decode_image
from diffloom.data.tables import read_table
from diffloom.io.text import decode
from diffloom.options import parse_size
from diffloom.training.config import parse_overrides, read_settings
from support.datasets import blotches, encoded

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
texts = st.text(st.sampled_from("ab ,;\t\"'|\n\\é日🦊${}"), min_size=1).map(lambda text: f"x{text}x")
cells = st.one_of(texts, texts.map(lambda text: f'"{text}"'), texts.map(lambda text: f'"{text}'))


@seeded
@given(texts, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]), st.sampled_from(["\n", "\r\n", "\r"]))
def test_text_survives_any_unicode_encoding(text, encoding, newline):
    assert decode(text.replace("\n", newline).encode(encoding), "file") == unicodedata.normalize("NFC", text)


@seeded
@given(
    st.lists(st.tuples(cells, cells), min_size=1),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_csv_round_trip(rows, delimiter, quoting):
    writer = csv.writer(buffer := io.StringIO(), delimiter=delimiter, quoting=quoting, lineterminator="\n")
    writer.writerows([["A title"], [], ["File Name", "TEXT"], *rows, ["", ""]])
    lines = buffer.getvalue().split("\n")[3:-1]
    # A TSV whose every line is a whole row is read that way, whatever its quotation marks may mean.
    assume(len(lines) == len(rows) + 1 or delimiter != "\t" or any(line.count("\t") != 1 for line in lines if line))
    assert [tuple(row.values()) for _, row in read_table(buffer.getvalue(), "a.csv", ["file_name"])] == rows


@seeded
@given(st.lists(cells, min_size=1), st.sampled_from([None, 2]))
def test_jsonl_round_trip(prompts, indent):
    text = "\n\n".join(json.dumps({"Prompt": prompt}, indent=indent, ensure_ascii=False) for prompt in prompts)
    assert [row["prompt"] for _, row in read_table(text, "a.jsonl", ["prompt"])] == prompts


@seeded
@given(
    st.binary(max_size=60),
    st.sampled_from([b"", b"prompt,seed\n", b'{"prompt":']),
    st.sampled_from(["a.csv", "a.tsv", "a.jsonl"]),
)
def test_any_bytes_give_rows_or_a_refusal(noise, start, name):
    with contextlib.suppress(InputError):
        assert all(isinstance(row, dict) for _, row in read_table(decode(start + noise, name), name, ["prompt"]))


@seeded
@given(
    st.sampled_from(["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"]),
    st.integers(0, 300),
    st.binary(min_size=1, max_size=2),
)
@pytest.mark.filterwarnings("ignore::UserWarning:PIL")  # It remarks on the damage.
def test_a_damaged_image_is_refused_or_decodes_at_its_checked_size(format, place, noise):
    content = bytearray(encoded(blotches((12, 8), 0), format))
    content[place : place + len(noise)] = noise
    try:
        size = checked_size(bytes(content))
    except BadImageError:
        return
    assume(size[0] * size[1] <= 10**6)
    assert decode_image(bytes(content)).size == size


@seeded
@given(st.text("a./\\:C", max_size=12))
def test_a_member_stays_inside_its_archive(name):
    import posixpath

    with contextlib.suppress(InputError):
        assert posixpath.normpath(posixpath.join("/root", *_member_parts(name, "a.zip"), "x")).startswith("/root/")


@seeded
@given(st.integers(1, 300), st.integers(1, 300), st.floats(0, 1))
def test_any_image_fills_its_bucket(width, height, position):
    size = bucket_of(width, height, 32, 8)
    assert Crop.at((width, height), size, position, flip=False).of(blotches((width, height), 0)).size == size
    assert parse_size(f"{width}X{height}") == parse_size(f"{width}x{height}") == (width, height)


@settings(seeded, max_examples=40)
@given(cells)
def test_any_prompt_passes_through_the_settings(text):
    assert read_settings(None, parse_overrides([f"data.prompt={text}"])).data.prompt == text
