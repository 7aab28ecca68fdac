"""The caller's arrays and tensors as fp32 tensors, and results back in the caller's sort."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.errors import BadRow, Refused

Array = Tensor | np.ndarray


def measurement(y: Any, name: str = "y") -> Tensor:
    """A copy of `y` in fp32, on its own device."""
    if not isinstance(y, Array):
        raise BadRow(f"{name} is a {type(y).__name__}. Give a NumPy array or a torch tensor of floats, channels first.")
    if np.ma.is_masked(y):
        raise BadRow('y is a masked array. Give y.data, and tensors={"mask": …}, true where a pixel is observed.')
    if not (y.is_floating_point() if isinstance(y, Tensor) else y.dtype.kind == "f"):
        remedy = (
            "Give its real and imaginary parts along an axis of their own"
            if _is_complex(y)
            else "Give floats in the prior's units. For pictures on [0, 1], divide 8-bit values by 255"
        )
        raise BadRow(f"{name} holds {y.dtype}. {remedy}.")
    if not y.ndim or 0 in y.shape:
        raise BadRow(f"{name} has the shape {list(y.shape)}, which holds no measurement.")
    return _floats(y)


def in_parts(values: Any, axes: int | None = None) -> Any:
    """Complex values as real and imaginary parts, along the first of their last `axes` axes, or else of all."""
    if not (isinstance(values, Array) and _is_complex(values)):
        return values
    pairs = in_pairs(values)
    axis = max(0, pairs.ndim - axes) if axes else 0
    return pairs.movedim(-1, axis) if isinstance(pairs, Tensor) else np.moveaxis(pairs, -1, axis)


def row_tensors(given: Any, may_be_complex: Collection[str] = ()) -> dict[str, Tensor]:
    """One row's mask, kernel or other tensors, as fp32 on the CPU."""
    if not isinstance(given, Mapping):
        raise Refused(
            f'tensors holds a {type(given).__name__}. Give a dictionary, such as {{"mask": mask}}, '
            "or a list with one for each row."
        )
    tensors = {}
    for name, values in given.items():
        try:
            array = values if isinstance(values, Tensor) else np.asarray(values)
            array = in_parts(array) if name in may_be_complex else array
            if _is_complex(array) or array.dtype == object:
                raise ValueError(f"it holds {array.dtype}")
            tensors[name] = _floats(array).cpu()
        except ValueError as error:
            raise BadRow(f'tensors["{name}"] is not an array of real numbers: {error}.') from None
    return tensors


def in_pairs(values: Array) -> Array:
    """Complex values with a last axis for their real and imaginary parts."""
    parts: Any = [values.real, values.imag]
    return torch.stack(parts, -1) if isinstance(values, Tensor) else np.stack(parts, -1)


def torch_type(y: Array) -> torch.dtype:
    """The type of `y`, or the nearest that torch has."""
    return y.dtype if isinstance(y, Tensor) else {2: torch.float16, 4: torch.float32}.get(y.itemsize, torch.float64)


def like(y: Array, values: Tensor) -> Any:
    """`values`, which are on the device of `y`, as an array or a tensor of its type, or of that of its parts."""
    y = y.real
    return values.to(y.dtype).contiguous() if isinstance(y, Tensor) else values.numpy().astype(y.dtype, order="C")


def _is_complex(values: Array) -> bool:
    return "complex" in str(values.dtype)


def _floats(values: Array) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().to_dense().to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    return torch.from_numpy(np.array(values, np.float32, order="C"))
