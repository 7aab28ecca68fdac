"""A job's report: one HTML page that needs no other file, and no script but its sliders'."""

import base64
import hashlib
import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files

import jinja2
import numpy as np
from PIL import Image

from pipeline.data.images.codec import encode_png
from pipeline.data.images.transforms import resized, to_bytes

_PICTURE_BYTES = 3_000_000
"""What all pictures of a page may take together, before base64 adds a third."""
_SLIDE = 'addEventListener("input", ({target}) => target.parentNode.style.setProperty("--at", target.value + "%"))'
_LONGEST_SIDE = 768
_SHOWN_SIDE = 128
"""A smaller sample is enlarged by a whole factor, to at least this."""
_HALF_ROW_SIDE = 168
"""Comparisons of pictures up to this wide fill half a row of the page, so that their cards line up."""


@dataclass(frozen=True)
class Metric:
    name: str
    value: float
    interval: tuple[float, float] | None = None
    unit: str = ""


@dataclass(frozen=True)
class Group:
    """The rows that share an operator and a noise, and their mean metrics."""

    name: str
    rows: int
    values: Mapping[str, float | None]


@dataclass(frozen=True)
class Item:
    """One row. Its pictures, by caption, are shown side by side at the size of the largest."""

    id: str
    pictures: Mapping[str, np.ndarray]
    values: Mapping[str, str]
    link: str | None = None
    """The whole result's path, from the page's folder."""


@dataclass(frozen=True)
class Section:
    title: str
    note: str
    items: Sequence[Item]
    sliders: bool = False
    """Whether each item is two pictures of one size, which are shown in one place and never made smaller."""
    listed: Sequence[tuple[str, str]] = ()
    """Further rows, each with a remark."""


@dataclass(frozen=True)
class Report:
    """`failures` holds the id and the cause of the first of the `failed` rows. `config` is YAML."""

    title: str
    facts: Mapping[str, str]
    metrics: Sequence[Metric] = ()
    groups: Sequence[Group] = ()
    sections: Sequence[Section] = ()
    failures: Sequence[tuple[str, str]] = ()
    failed: int = 0
    config: str = ""
    links: Mapping[str, str] = field(default_factory=dict)
    """Files beside the page, and what each is."""


def render(report: Report) -> str:
    pictures = sum(len(item.pictures) for section in report.sections for item in section.items)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "number": _number,
        "planes": as_picture,
        "shown_width": _shown_width,
        "data_uri": lambda image: _data_uri(image, _PICTURE_BYTES // pictures),
        "full_size_uri": lambda image: _full_size_uri(image, _PICTURE_BYTES // pictures),
    }
    template = environment.from_string(files(__package__).joinpath("report.html.jinja").read_text("utf-8"))
    columns = dict.fromkeys(
        name for group in report.groups for name, value in group.values.items() if value is not None
    )
    script = _SLIDE if any(section.sliders and section.items for section in report.sections) else ""
    script_hash = csp_hash(script)
    page = template.render(
        report=report, columns=columns, half_row_side=_HALF_ROW_SIDE, script=script, script_hash=script_hash
    )
    # A file name that is not UTF-8 arrives with surrogates, and the page could not be saved.
    return page.encode(errors="backslashreplace").decode()


def csp_hash(text: str) -> str:
    """The SHA-256 by which a Content-Security-Policy allows this inline script or style."""
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _number(value: float | None) -> str:
    """Four significant digits, with no exponent for everyday sizes."""
    if value is None or math.isnan(value):
        return "–"
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 999.95 else f"{value:#.4g}"


def as_picture(array: np.ndarray) -> np.ndarray:
    """Any array as an image. What is neither grey nor colour shows its first plane."""
    array = np.atleast_2d(array if array.size else 0.0)
    planes = array.reshape(-1, *array.shape[-2:])
    return planes if array.ndim == 3 and len(planes) == 3 else planes[:1]


def _shown_width(item: Item) -> int:
    """In CSS pixels. A narrow screen shows less."""
    height, width = max(
        (as_picture(array).shape[1:] for array in item.pictures.values()), key=math.prod, default=(1, 1)
    )
    side = max(height, width)
    if len(item.pictures) > 1 and side <= _HALF_ROW_SIDE:
        return _HALF_ROW_SIDE
    return max(1, round(width * (math.ceil(_SHOWN_SIDE / side) if side <= _LONGEST_SIDE else _LONGEST_SIDE / side)))


def _data_uri(image: np.ndarray, budget: int) -> str:
    """Lossless if that fits in `budget` bytes. If not, JPEG, made smaller until it does."""
    image = np.nan_to_num(image.clip(0, 1))
    height, width = image.shape[1:]
    scale = min(1.0, _LONGEST_SIDE / max(height, width))
    while True:
        small = resized(image, math.ceil(height * scale), math.ceil(width * scale)) if scale < 1 else image
        kind, content = "png", encode_png(small)
        if len(content) > budget and max(small.shape) > 32:
            kind, content = "jpeg", _encode_jpeg(small)
        if len(content) <= budget or max(small.shape) <= 32:
            return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
        scale *= 0.95 * math.sqrt(budget / len(content))


def _full_size_uri(image: np.ndarray, budget: int) -> str:
    """Lossless if that fits in `budget` bytes, and else a JPEG that keeps the grain, whatever its size."""
    kind, content = "png", encode_png(image)
    kind, content = (kind, content) if len(content) <= budget else ("jpeg", _encode_jpeg(image, 94))
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _encode_jpeg(image: np.ndarray, quality: int = 90) -> bytes:
    levels, file = to_bytes(image), io.BytesIO()
    picture = Image.fromarray(levels[0] if len(levels) == 1 else levels.transpose(1, 2, 0))
    picture.save(file, "JPEG", quality=quality, subsampling="4:4:4")
    return file.getvalue()
