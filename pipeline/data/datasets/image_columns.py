"""Which columns of a Parquet file hold its images, their ids and their classes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from pipeline.data.datasets.tables import Partition
from pipeline.data.storage.location import Location
from pipeline.data.storage.parquet import match_columns, read_schema

IMAGE_COLUMNS = ("image", "img")
FORMAT_COLUMNS = ("jpg", "jpeg", "png", "webp")
"""img2dataset names the column after the images' format, and so does Parquet that was made from WebDataset."""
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
    return ImageColumns(plain or by_format, bool(by_format), row_id, label, status)


def has_image_column(file: Location, schema: pa.Schema | None = None) -> bool:
    return bool(image_columns(file, schema).images)


def _is_encoded_image(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind)


def partition_label(partition: Partition) -> str | int | None:
    """The class that a folder such as label=3 gives. A number is one, as it was before the table was partitioned."""
    values = {name.strip().casefold(): value for name, value in partition.items()}
    text = next((values[name] for name in LABEL_COLUMNS if name in values), None)
    if text and len(text) < 19 and text.removeprefix("-").isdecimal() and str(int(text)) == text:
        return int(text)
    return text
