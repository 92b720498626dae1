"""Turning a video's decoded frames into the images that a player shows, with FFmpeg's filters."""

import functools
import itertools
import math
import re
import struct
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from PIL import Image, ImageOps

from diffloom.data.images import on_white, to_srgb

# The codes for colour primaries and transfer functions in ITU-T H.273, which FFmpeg uses too.
_UNSPECIFIED = 2
_WIDE_PRIMARIES = (9, 11, 12)
_LINEAR = 8
_PQ = 16
_HLG = 18
# For each of FFmpeg's field orders, the field that its own tools show first.
_FIRST_FIELDS = {2: "tff", 3: "bff", 4: "tff", 5: "bff"}

# In HDR, light is unchanged up to this share of reference white, and then approaches white smoothly.
_HDR_KNEE = 0.65
_ACCURATE_SCALING = "bicubic+accurate_rnd+full_chroma_int"
_CONVERTING = threading.Lock()
_READING_LOGS = threading.Lock()

Filter = tuple[str, dict[str, str]]


@dataclass(frozen=True)
class _FrameFormat:
    """The size, pixel format and colour tags of a frame, which an FFmpeg filter graph is configured for."""

    size: tuple[int, int]
    pixel_format: str
    matrix: int
    range: int
    primaries: int
    transfer: int

    @classmethod
    def of(cls, frame: Any) -> "_FrameFormat":
        size = frame.width, frame.height
        return cls(size, frame.format.name, frame.colorspace, frame.color_range, frame.color_primaries, frame.color_trc)

    @property
    def needs_conversion(self) -> bool:
        """Whether the frame is HDR, linear or wide-gamut, and so must be converted to sRGB."""
        return self.transfer in (_LINEAR, _PQ, _HLG) or self.primaries in _WIDE_PRIMARIES


@dataclass(frozen=True)
class Geometry:
    """The crop, pixel aspect ratio, mirroring and rotation that a player applies to a video's frames."""

    stored_size: tuple[int, int]
    border: tuple[int, int, int, int]
    """The pixels that the container crops from the left, top, right and bottom."""
    pixel_aspect: float
    is_mirrored: bool
    rotation: int

    @classmethod
    def of(cls, stream: Any, first_frame: Any) -> "Geometry":
        """Read a video stream's geometry from its container and its first frame."""
        size = first_frame.width, first_frame.height
        return cls(size, _border(stream), float(stream.sample_aspect_ratio or 1), *_orientation(first_frame))

    @property
    def unrotated_size(self) -> tuple[int, int]:
        """The frame size after cropping, in square pixels. The squeezed side is enlarged, so no detail is lost."""
        left, top, right, bottom = self.border
        width = self.stored_size[0] - left - right
        height = self.stored_size[1] - top - bottom
        return round(width * max(1, self.pixel_aspect)), round(height / min(1, self.pixel_aspect))

    @property
    def size(self) -> tuple[int, int]:
        """The frame size that a player shows."""
        return self._rotate(Image.new("1", self.unrotated_size)).size

    def apply(self, image: Image.Image) -> Image.Image:
        """Crop, stretch and rotate a frame. It gets the first frame's size, even if the stream's size changes."""
        image = ImageOps.crop(image.resize(self.stored_size, Image.Resampling.LANCZOS), self.border)
        return self._rotate(image.resize(self.unrotated_size, Image.Resampling.LANCZOS))

    def _rotate(self, image: Image.Image) -> Image.Image:
        if self.is_mirrored:
            image = ImageOps.flip(image)
        return image.rotate(self.rotation, Image.Resampling.BICUBIC, expand=True)


def _orientation(frame: Any) -> tuple[bool, int]:
    """Return whether the display matrix flips the frame vertically, and by how many degrees it then turns it left."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, 0
    a, b, _, c, d, *_ = struct.unpack("9i", bytes(matrix))
    return a * d < b * c, -round(math.degrees(math.atan2(b, a)))


def _border(stream: Any) -> tuple[int, int, int, int]:
    """Return the pixels that a MOV or Matroska container crops from each side. PyAV reports them only as text."""
    import av.logging

    with _READING_LOGS:
        level = av.logging.get_level()
        av.logging.set_level(av.logging.INFO)
        try:
            summary = stream.container.dumps_format()
        finally:
            av.logging.set_level(level)
    about_stream = summary.partition(f"\n  Stream #0:{stream.index}")[2].partition("\n  Stream #")[0]
    found = re.search(r"^ +Frame Cropping: (\d+)/(\d+)/(\d+)/(\d+)$", about_stream, re.MULTILINE)
    left, right, top, bottom = map(int, found.groups()) if found else (0, 0, 0, 0)
    return left, top, right, bottom


def needs_dolby_vision(frame: Any) -> bool:
    """Return whether a frame's colours are wrong without a Dolby Vision decoder, as in profile 5."""
    return frame.color_trc == _UNSPECIFIED and frame.side_data.get("DOVI_RPU_BUFFER") is not None


def _graph(source: _FrameFormat, filters: Iterable[Filter]) -> Any:
    """Build an FFmpeg filter graph that passes frames of the `source` format through `filters` in turn."""
    import av

    graph = av.filter.Graph()
    graph.threads = 1
    buffer = graph.add(
        "buffer",
        video_size="{}x{}".format(*source.size),
        pix_fmt=source.pixel_format,
        time_base="1/1000",
        colorspace=str(source.matrix),
        range=str(source.range),
    )
    nodes = [graph.add(name, **options) for name, options in filters]
    graph.link_nodes(buffer, *nodes, graph.add("buffersink")).configure()
    return graph


def deinterlaced(frames: Iterable[tuple[Any, Any]], field_order: int) -> Iterator[tuple[Any, Any]]:
    """Deinterlace the frames that the codec or container flags as interlaced, in a stream of `(label, frame)`."""

    def kind(pair: tuple[Any, Any]) -> tuple[_FrameFormat, str | None]:
        frame = pair[1]
        return _FrameFormat.of(frame), "auto" if frame.interlaced_frame else _FIRST_FIELDS.get(field_order)

    for (source, parity), group in itertools.groupby(frames, kind):
        if parity is None:
            yield from group
            continue
        graph = _graph(source, [("bwdif", {"mode": "send_frame", "parity": parity})])
        waiting: deque[Any] = deque()
        for label, frame in itertools.chain(group, [(None, None)]):
            graph.push(frame)
            waiting.append(label)
            if len(waiting) > 1:  # The filter looks one frame ahead.
                yield waiting.popleft(), graph.pull()


def _pq_to_srgb(knee: float) -> str:
    """Return the `lutrgb` expression that tone-maps PQ to sRGB. Reference white is 203 nits (ITU-R BT.2408)."""
    return (
        "st(0, pow(val / maxval, 1 / 78.84375));"
        "st(1, pow(max(ld(0) - 0.8359375, 0) / (18.8515625 - 18.6875 * ld(0)), 1 / 0.1593017578125) * 10000 / 203);"
        f"st(2, if(lte(ld(1), {knee}), ld(1), 1 - {(1 - knee) ** 2} / (ld(1) + {1 - 2 * knee})));"
        "maxval * if(lt(ld(2), 0.0031308), 12.92 * ld(2), 1.055 * pow(ld(2), 1 / 2.4) - 0.055)"
    )


def _colour_filters(source: _FrameFormat) -> list[Filter]:
    """Return the FFmpeg filters that convert frames of this format to sRGB."""
    scaling = {"flags": _ACCURATE_SCALING}
    width, height = source.size
    if source.matrix == _UNSPECIFIED and (width >= 1280 or height > 576):  # Players then assume HD's colours.
        scaling["in_color_matrix"] = "bt709"
    if not source.needs_conversion:
        # Players show these as they are, and `scale` refuses the rarer tags.
        return [("setparams", {"color_trc": "unknown", "color_primaries": "unknown"}), ("scale", scaling)]
    is_hdr = source.transfer in (_PQ, _HLG)
    # On its way to sRGB, `scale` either clips highlights or darkens the whole image, and PyAV's FFmpeg has no
    # `zscale`. So it converts only as far as PQ, which has room for every brightness.
    scaling |= {"intent": "absolute_colorimetric", "out_transfer": "smpte2084", "out_primaries": "bt709"}
    if is_hdr and source.primaries == _UNSPECIFIED:
        scaling["in_primaries"] = "bt2020"
    if not is_hdr and source.transfer != _LINEAR:
        scaling["in_transfer"] = "iec61966-2-1"
    curve = dict.fromkeys("rgb", _pq_to_srgb(_HDR_KNEE if is_hdr else 1))
    return [
        ("scale", scaling),
        ("format", {"pix_fmts": "gbrap16le"}),
        ("lutrgb", curve),
        ("scale", {"flags": _ACCURATE_SCALING}),
    ]


@functools.lru_cache(8)
def _colour_graph(source: _FrameFormat) -> Any:
    """Return the filter graph that converts frames to RGBA. It is cached, since HDR's tables take a second to build."""
    return _graph(source, [*_colour_filters(source), ("format", {"pix_fmts": "rgba"})])


def image_of(frame: Any) -> Image.Image:
    """Convert a video frame to 8-bit sRGB, with transparency on white as for a still image."""
    source = _FrameFormat.of(frame)
    with _CONVERTING:
        graph = _colour_graph(source)
        graph.push(frame)
        image = Image.fromarray(graph.pull().to_ndarray())
    profile = frame.side_data.get("ICC_PROFILE")
    colours = to_srgb(image, None if profile is None or source.needs_conversion else bytes(profile))
    return on_white(colours, image.getchannel("A"))
