"""NumPy's .npy files. NumPy by itself allocates whatever a header claims."""

import io
import math
from typing import NamedTuple

import numpy as np

from pipeline.errors import BadRow

MAGIC = b"\x93NUMPY"
HEAD_BYTES = 2**14


class Header(NamedTuple):
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype
    start: int
    """The byte at which the values begin."""

    @classmethod
    def of(cls, content: bytes) -> "Header":
        head = io.BytesIO(content[:HEAD_BYTES])
        try:
            old = np.lib.format.read_magic(head) == (1, 0)
            read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
            return cls(*read_header(head), head.tell())
        except Exception as error:  # The header is a Python literal, and its parser can raise nearly anything.
            raise BadRow("it is not a .npy file. Write it with numpy.save") from error

    @property
    def size(self) -> int:
        """Of the values, in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize

    def check(self, kinds: str, most: int) -> None:
        """`kinds` are NumPy's letters for the types that are allowed."""
        if self.dtype.kind not in kinds:
            raise BadRow(f"it holds values of type {self.dtype!s:.80}. Save {'' if 'c' in kinds else 'real '}numbers")
        if min(self.shape, default=1) < 1 or math.prod(self.shape) > most:
            raise BadRow(f"its shape is {list(self.shape)!s:.80}, and the limit is 1 to {most:,} values")

    def values(self, body: bytes | memoryview) -> np.ndarray:
        if len(body) < self.size:
            raise BadRow("it is cut short. Copy it again")
        return np.frombuffer(body[: self.size], self.dtype).reshape(self.shape, order="F" if self.fortran else "C")


def encode_npy(values: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, values, allow_pickle=False)
    return file.getvalue()
