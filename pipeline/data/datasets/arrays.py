"""Images that are stored as arrays: rows of Parquet, and stacks in one .npy file. Each is handed on as a .npy file."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.data.datasets.tensor_cells import cell_tensor, cell_values
from pipeline.data.images import npy
from pipeline.data.images.codec import Unreadable
from pipeline.data.images.values import MAX_VALUES
from pipeline.data.storage.location import Location
from pipeline.data.storage.parquet import read_batches
from pipeline.errors import BadRow, Refused

RUN_BYTES, RUN_IMAGES = 2**22, 128


class ArrayColumns(NamedTuple):
    """In the file's own spelling."""

    values: str
    shape: str | None

    def contents(self, file: Location, group: int) -> Iterator[bytes | None]:
        """Those of a row group's rows, and None where the cell is null."""
        for batch in read_batches(file, group, [name for name in self if name]):
            yield from (self._content(batch, row) for row in range(len(batch)))

    def _content(self, batch: pa.RecordBatch, row: int) -> bytes | None:
        cells = {"x": batch[self.values][row]}
        if not cells["x"].is_valid:
            return None
        try:
            if self.shape:
                return npy.encode_npy(cell_tensor("x", cells | {"x_shape": batch[self.shape][row]}))
            values = cell_values("x", cells)
            return npy.encode_npy(values.reshape(_own_shape(batch[self.values].slice(row, 1))))
        except BadRow as error:
            return Unreadable(str(error))


def holds_numbers(kind: pa.DataType) -> int:
    """How many lists deep the numbers lie, or 0 if this is no list of numbers. A tensor type counts by its shape."""
    if isinstance(kind, pa.BaseExtensionType):
        stored = holds_numbers(kind.storage_type)
        return stored and (len(getattr(kind, "shape", ())) or stored)
    depth = 0
    while pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        kind, depth = kind.value_type, depth + 1
    return depth if pa.types.is_floating(kind) or pa.types.is_integer(kind) else 0


def _own_shape(cell: pa.Array) -> list[int]:
    """That of a tensor type, or of lists within lists."""
    if isinstance(cell, pa.ExtensionArray):
        if (order := getattr(cell.type, "permutation", None)) and order != sorted(order):
            raise BadRow("its tensor type permutes the axes. Write it from a contiguous array")
        if shape := getattr(cell.type, "shape", None):
            return list(shape)
        cell = cell.storage
    sides = []
    while holds_numbers(cell.type):
        lengths = cell.value_lengths().unique().to_pylist()
        if len(lengths) != 1 or not lengths[0]:
            raise BadRow("its lists are empty, or differ in length. Store a whole image in each row")
        sides.append(lengths[0])
        cell = cell.flatten()
    return sides


def stack_runs(file: Location) -> list[tuple[int, int]]:
    """The first image and the length of each run of a stack (N, C, H, W). Any other file has none."""
    try:
        with file.open() as stream:
            header, size = npy.Header.of(stream.read(npy.HEAD_BYTES)), stream.size()
        if len(header.shape) != 4 or header.shape[0] < 2:
            return []
        header._replace(shape=header.shape[1:]).check("biufc", MAX_VALUES)
    except (BadRow, PermissionError, FileNotFoundError):
        # Reading it as one image reports the fault.
        return []
    if header.fortran:
        raise Refused(f"{file} is a stack in Fortran order. Save it again, from numpy.ascontiguousarray.")
    if size < header.start + header.size:
        raise Refused(f"{file} is cut short. Copy it again, or move it away.")
    count = header.shape[0]
    length = min(RUN_IMAGES, math.ceil(RUN_BYTES * count / header.size))
    return [(first, min(length, count - first)) for first in range(0, count, length)]


def read_stack(file: Location, first: int, count: int) -> Iterator[bytes]:
    with file.open() as stream:
        whole = npy.Header.of(stream.read(npy.HEAD_BYTES))
        one = whole._replace(shape=(1, *whole.shape[1:]))
        body = memoryview(stream.read_at(count * one.size, whole.start + first * one.size))
    for start in range(0, len(body) - one.size + 1, one.size):
        yield npy.encode_npy(np.asarray(one.values(body[start:])))
