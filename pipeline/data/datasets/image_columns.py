"""Which columns of a Parquet file hold its images, their ids and their classes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from pipeline.data.datasets.arrays import ArrayColumns, holds_numbers
from pipeline.data.datasets.tables import Partition
from pipeline.data.storage.location import Location
from pipeline.data.storage.parquet import match_columns, read_schema
from pipeline.errors import Refused
from pipeline.settings import parse_json

IMAGE_COLUMNS = ("image", "img")
FORMAT_COLUMNS = ("jpg", "jpeg", "png", "webp")
"""img2dataset names the column after the images' format, and so does Parquet that was made from WebDataset."""
ARRAY_COLUMNS = ("x", "image", "img", "truth")
KEY_COLUMNS = ("key", "__key__")
LABEL_COLUMNS = ("label", "labels", "class", "fine_label")


class ImageColumns(NamedTuple):
    """In the file's own spelling."""

    images: list[str]
    """A row's image is the first of these that is not null."""
    by_format: bool
    id: str | None
    label: str | None
    status: str | None
    array: ArrayColumns | None
    """Where a row that has no encoded image keeps one as numbers."""

    def image(self, row: Mapping[str, Any]) -> Any:
        return next((row[name] for name in self.images if row.get(name) is not None), None)

    def records_failure(self, row: Mapping[str, Any]) -> bool:
        """Whether the row is a failed download or a failed result, and so is meant to have no image."""
        return self.image(row) is None and (self.by_format or row.get(self.status or "") == "failed")


def image_columns(file: Location, schema: pa.Schema | None = None) -> ImageColumns:
    schema = read_schema(file) if schema is None else schema

    def present(*names: str) -> list[str]:
        found = match_columns(file, schema, names)
        return [found[name] for name in names if name in found]

    def encoded(names: tuple[str, ...]) -> list[str]:
        return [name for name in present(*names) if _is_encoded_image(schema.field(name).type)]

    plain = encoded(IMAGE_COLUMNS)[:1]
    by_format = [] if plain else encoded(FORMAT_COLUMNS)
    ids = present(*KEY_COLUMNS, "id") if by_format else present("id")
    row_id, label, status = (next(iter(names), None) for names in (ids, present(*LABEL_COLUMNS), present("status")))
    arrays = (
        ArrayColumns(own, next(iter(present(f"{name}_shape")), None))
        for name in ARRAY_COLUMNS
        for own in present(name)
        if holds_numbers(schema.field(own).type) > (0 if present(f"{name}_shape") else 1)
    )
    return ImageColumns(plain or by_format, bool(by_format), row_id, label, status, next(arrays, None))


def has_image_column(file: Location, schema: pa.Schema | None = None) -> bool:
    return bool(image_columns(file, schema).images)


def has_array_column(file: Location, schema: pa.Schema | None = None) -> bool:
    return image_columns(file, schema).array is not None


def _is_encoded_image(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind)


def class_names(file: Location) -> Sequence[str]:
    """The names that Hugging Face's metadata gives to a Parquet file's integer labels, if it does."""
    schema = read_schema(file)
    remedy = "Write the file again, with sound metadata or none."
    try:
        names = parse_json((schema.metadata or {}).get(b"huggingface", b"{}"))
    except ValueError as error:
        raise Refused(f"{file}: its huggingface metadata cannot be read as JSON ({error}). {remedy}") from error
    for key in ("info", "features", image_columns(file, schema).label or "label", "names"):
        names = names.get(key) if isinstance(names, dict) else None
    if names is not None and not (isinstance(names, list) and all(isinstance(name, str | int) for name in names)):
        raise Refused(f"{file}: its huggingface metadata has the class names {names!r:.80}, not a list. {remedy}")
    return [str(name) for name in names or ()]


def partition_label(partition: Partition) -> str | int | None:
    """The class that a folder such as label=3 gives. A number is one, as it was before the table was partitioned."""
    values = {name.strip().casefold(): value for name, value in partition.items()}
    text = next((values[name] for name in LABEL_COLUMNS if name in values), None)
    if text and len(text) < 19 and text.removeprefix("-").isdecimal() and str(int(text)) == text:
        return int(text)
    return text
