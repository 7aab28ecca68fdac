"""The schemas of the Parquet files that we write, and their version."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.data.storage.location import Location
from pipeline.errors import Refused

FORMAT_VERSION = 1
_VERSION_KEY = b"scorepipe.format_version"

IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
SHAPE = pa.list_(pa.int64())
FLOATS = pa.list_(pa.float32())

RESULT_COLUMNS = {
    "id": pa.string(),
    "status": pa.string(),
    "error": pa.string(),
    "image": IMAGE,
    "x": FLOATS,
    "x_shape": SHAPE,
    "residual": pa.float64(),
    "psnr": pa.float64(),
    "ssim": pa.float64(),
    "model": pa.string(),
    "input_digest": pa.string(),
    "details": pa.string(),
}


def _stamped(columns: Mapping[str, pa.DataType], image_column: str) -> pa.Schema:
    features = {"info": {"features": {image_column: {"_type": "Image"}} if columns[image_column] == IMAGE else {}}}
    return pa.schema(columns.items(), {_VERSION_KEY: str(FORMAT_VERSION), b"huggingface": json.dumps(features)})


def result_schema(id_type: pa.DataType, carried: Iterable[pa.Field] = ()) -> pa.Schema:
    return _stamped({**RESULT_COLUMNS, "id": id_type, **{each.name: each.type for each in carried}}, "image")


def tensor_fields(names: Iterable[str]) -> list[pa.Field]:
    return [field for name in names for field in (pa.field(name, FLOATS), pa.field(f"{name}_shape", SHAPE))]


def measurement_schema(tensors: Iterable[str], float_truth: bool = False) -> pa.Schema:
    """`tensors` are the columns that the operator has besides `mask` and `kernel`."""
    columns = {"id": pa.string(), "y": FLOATS, "y_shape": SHAPE, "operator": pa.string(), "noise": pa.string()}
    for name in dict.fromkeys(["mask", "kernel", *tensors]):
        columns |= {name: pa.list_(pa.bool_()) if name == "mask" else FLOATS, f"{name}_shape": SHAPE}
    truth = {"truth": FLOATS, "truth_shape": SHAPE} if float_truth else {"truth": IMAGE}
    return _stamped({**columns, "x_shape": SHAPE, **truth, "source_digest": pa.string()}, "truth")


def check_version(file: Location, schema: pa.Schema) -> None:
    version = (schema.metadata or {}).get(_VERSION_KEY, b"%d" % FORMAT_VERSION).decode(errors="replace")
    if version != str(FORMAT_VERSION):
        raise Refused(f"{file} has format version {version}, but {FORMAT_VERSION} is read here. Upgrade scorepipe.")


def tensor_cells(name: str, values: np.ndarray) -> dict[str, Any]:
    return {name: values.ravel(), f"{name}_shape": list(values.shape)}


def to_table(rows: Sequence[Mapping[str, Any]], schema: pa.Schema) -> pa.Table:
    """A missing cell is null. A cell may be an Arrow array of one value."""
    columns = []
    for column in schema:
        cells = [row.get(column.name) for row in rows]
        if any(isinstance(cell, pa.Array) for cell in cells):
            columns.append(
                pa.concat_arrays(
                    [pa.nulls(1, column.type) if cell is None else cell.cast(column.type) for cell in cells]
                )
            )
        else:
            columns.append(pa.array(cells, column.type))
    return pa.table(columns, schema=schema)
