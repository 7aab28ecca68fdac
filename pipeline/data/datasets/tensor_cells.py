"""Tensors in Parquet: a list of numbers, with its shape in a column beside it."""

import math
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.errors import BadRow

MAX_VALUES = 2**28
MAX_JSON_CHARACTERS = 2**16

Shape = tuple[int, ...]


def cell_values(name: str, cells: dict[str, pa.Scalar]) -> np.ndarray:
    cell = cells[name].value if isinstance(cells[name], pa.ExtensionScalar) else cells[name]
    # pa.array([cell]) would convert each value to a Python object and back.
    values = pc.list_flatten(pa.repeat(cell, 1), recursive=True) if isinstance(cell, pa.ListScalar) else None
    numeric = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal, pa.types.is_null)
    if values is None or not any(test(values.type) for test in numeric):
        raise BadRow(f"{name} is of type {cell.type}. It must be a list of numbers.")
    # A null inside the list becomes NaN, which only an unobserved value may be.
    return values.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False).copy()


def small_cell(name: str, cell: pa.Scalar) -> Any:
    """A shape or a setting as Python objects, which take many times the room that Arrow's do."""
    if pa.types.is_nested(cell.type) and (size := pa.repeat(cell, 1).nbytes) > MAX_JSON_CHARACTERS:
        raise BadRow(f"{name} holds {size:,} bytes, and the limit is {MAX_JSON_CHARACTERS:,}.")
    return cell.as_py()


def cell_shape(name: str, cells: dict[str, pa.Scalar]) -> Shape:
    sides = small_cell(name, cells[name])
    whole = isinstance(sides, list) and all(isinstance(side, int | float) and side % 1 == 0 for side in sides)
    if not whole or not 1 <= len(sides) <= 8 or min(sides) < 1:
        raise BadRow(f"{name} is {sides!r:.80}. It must be a list of one to eight positive integers.")
    if math.prod(sides) > MAX_VALUES:
        raise BadRow(f"{name} {sides} has {math.prod(sides):,} values, and the limit is {MAX_VALUES:,}.")
    return tuple(int(side) for side in sides)


def cell_tensor(name: str, cells: dict[str, pa.Scalar]) -> np.ndarray:
    if f"{name}_shape" not in cells:
        raise BadRow(f"{name} has no {name}_shape. A tensor is a flat list, with its shape in that column.")
    shape, values = cell_shape(f"{name}_shape", cells), cell_values(name, cells)
    if len(values) != math.prod(shape):
        raise BadRow(f"{name} has {len(values):,} values, but {name}_shape {list(shape)} needs {math.prod(shape):,}.")
    return values.reshape(shape)
