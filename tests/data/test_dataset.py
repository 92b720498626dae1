import io
import shutil
import warnings

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageOps

from diffloom import InputError
from diffloom.data.buckets import Crop, bucket_of
from diffloom.data.dataset import read_dataset
from diffloom.data.images import checked_size, decode_image
from diffloom.data.layouts import Reading
from diffloom.io.text import decode
from support.datasets import blotches, encoded


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_turned_photo_is_upright(format):
    upright, exif = blotches((40, 64), 0), Image.Exif()
    exif[274] = 6
    content = encoded(
        upright.rotate(90, expand=True), format, exif=exif, **({} if format == "TIFF" else {"quality": 95})
    )
    assert checked_size(content) == (40, 64)
    assert np.abs(np.asarray(decode_image(content), int) - np.asarray(upright)).mean() < 4


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (encoded(Image.new("RGBA", (4, 4), (255, 0, 0, 0))), (255, 255, 255)),
        (encoded(Image.new("LA", (4, 4), (0, 128))), (127, 127, 127)),
        (encoded(Image.new("RGB", (4, 4), "red").quantize(), transparency=0), (255, 255, 255)),
        (encoded(Image.fromarray(np.full((4, 4), 32768, np.uint16))), (128, 128, 128)),
        (encoded(Image.new("F", (4, 4), 0.5), "TIFF"), (128, 128, 128)),
        (encoded(Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "TIFF"), (255, 0, 0)),
        (encoded(Image.new("RGB", (4, 4), "red"), icc_profile=b"nonsense"), (255, 0, 0)),
    ],
    ids=["alpha", "grey-alpha", "palette", "16-bit", "float", "cmyk", "bad-profile"],
)
def test_colour_modes(content, colour):
    assert decode_image(content).getpixel((1, 1)) == colour


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_equals_pillows(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    content = encoded(blotches((40, 64), 0), exif=exif)
    assert np.array_equal(decode_image(content), ImageOps.exif_transpose(Image.open(io.BytesIO(content))))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_unreadable_exif_leaves_the_image_as_stored(format):
    content = encoded(blotches((40, 64), 0), format, exif=b"Exif\0\0nonsense")
    assert checked_size(content) == decode_image(content).size == (40, 64)


def test_a_profile_is_applied():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    content = encoded(Image.new("RGB", (4, 4), "red"), icc_profile=swapped)
    assert decode_image(content).getpixel((1, 1)) == pytest.approx((0, 0, 255), abs=2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-le"])
def test_text_encodings(encoding):
    assert decode("a café – “open”\r\n".encode(encoding), "caption") == "a café – “open”\n"  # noqa: RUF001


@pytest.mark.parametrize(
    "content",
    [
        "рыжая лиса".encode("cp1251"),
        "a photo of кот".encode("cp1251"),
        b"a red fox\0",
        b"a fox\n" + "an owl".encode("utf-16-le"),
    ],
)
def test_text_in_an_unknown_code_page_is_not_guessed(content):
    with pytest.raises(InputError, match="save it as UTF-8"):
        decode(content, "caption")


@pytest.mark.parametrize("caption", ["© 2020", "20°C", "“hi”", "été à Noël", "créée"])
def test_short_western_captions_are_read_as_utf8_and_refused_in_a_code_page(caption):
    assert decode(caption.encode(), "a.txt") == caption
    with pytest.raises(InputError, match=r"a\.txt is not text .* save it as UTF-8"):
        decode(caption.encode("cp1252"), "a.txt")


def test_utf8_is_read_as_such_however_unlikely_its_words():
    caption = "a red fox in the snow, " + "浪襟劣脖" * 2 + ",1\n"
    assert decode(caption.encode(), "caption") == caption


def test_each_image_meets_its_own_caption(tmp_path, caplog):
    (tmp_path / "sub").mkdir()
    pairs = {
        "a.b.jpg": "a.b.txt",
        "a.c.JPG": "a.c.TXT",
        "b.png": "b.png.txt",
        "sub/b.png": "sub/b.caption",
        "B.png": "B.txt",
    }
    for index, (image, caption) in enumerate(pairs.items()):
        (tmp_path / image).write_bytes(encoded(blotches((8, 8), index)))
        (tmp_path / caption).write_text(f" of\r\n{image} ")
    blotches((8, 8), 9).save(tmp_path / "a.png")
    (tmp_path / "._a.png").write_text("left by macOS")
    found = {sample.name: sample.caption for sample in read_dataset(str(tmp_path), Reading())}
    assert found == {image: f"of {image}" for image in pairs} | {"a.png": ""}
    assert "1 of 6 images have no caption" in caplog.text
    assert {sample.caption for sample in read_dataset(str(tmp_path), Reading("sks dog"))} == {"sks dog"}


def test_all_bad_files_are_listed_at_once_or_skipped(tmp_path):
    content = encoded(blotches((256, 256), 0), "JPEG")
    for name, data in {"good.jpg": content, "half.jpg": content[: len(content) // 2], "empty.png": b""}.items():
        (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=r"(?s)empty\.png is empty.*half\.jpg is cut off"):
        read_dataset(str(tmp_path), Reading())
    assert [sample.name for sample in read_dataset(str(tmp_path), Reading(), skip_bad=True)] == ["good.jpg"]


@pytest.mark.parametrize("size", [(512, 512), (4032, 3024), (1080, 1920), (100, 90), (9000, 100)])
@pytest.mark.parametrize("stride", [16, 64])
def test_buckets_keep_area_and_shape(size, stride):
    width, height = bucket_of(*size, 512, stride)
    assert (width % stride, height % stride) == (0, 0)
    assert width * height == pytest.approx(512**2, rel=0.1)
    assert width / height == pytest.approx(min(size[0] / size[1], 4), rel=0.2)


def test_a_crop_shows_what_its_size_condition_says():
    image = blotches((96, 32), 0)
    crop = Crop.at(image.size, (32, 32), 0.25, flip=True)
    assert crop.size_condition("crop") == (32, 96, 0, 16, 32, 32)
    assert np.array_equal(crop.of(image), np.asarray(image)[:, ::-1][:, 16:48])


def test_threads_that_read_images_leave_the_warning_filters_alone(monkeypatch):
    filters, opened = [], Image.open
    monkeypatch.setattr(
        Image, "open", lambda *args, **kwargs: filters.append(warnings.filters) or opened(*args, **kwargs)
    )
    checked_size(encoded(blotches((8, 8), 0)))
    assert [each is warnings.filters for each in filters] == [True]


def test_a_heic_photo_is_read_upright():
    photo, exif = blotches((64, 32), 0), Image.Exif()
    exif[0x0112] = 6
    pillow_heif.from_pillow(photo).save(file := io.BytesIO(), quality=100, chroma=444, exif=exif.tobytes())
    content = file.getvalue()
    assert checked_size(content) == (32, 64)
    assert np.abs(np.asarray(decode_image(content), int) - np.asarray(photo.rotate(-90, expand=True))).mean() < 3


def test_utf8_with_a_stray_byte_is_refused(photos, tmp_path):
    data = shutil.copytree(photos, tmp_path / "data", ignore=shutil.ignore_patterns("*.txt"))
    (data / "metadata.csv").write_bytes("file_name,text\n0.png,café crème\n1.png,it".encode() + b"\x92s late\n")
    with pytest.raises(InputError, match=r"metadata\.csv is not text in a known encoding"):
        read_dataset(str(data), Reading())
