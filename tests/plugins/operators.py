"""Operators that misbehave."""

import glob
import os
import time
from pathlib import Path
from typing import Literal

import torch

from pipeline.inverse.operators import Operator


class Scaled(Operator):
    kind: Literal["scaled"] = "scaled"

    def __call__(self, x, tensors):
        return 100 * x


class Patient(Operator):
    """The row that comes first leaves its name in the file `first`. Any other waits until a file matches `until`."""

    kind: Literal["patient"] = "patient"
    name: str
    first: str
    until: str

    def __call__(self, x, tensors):
        deadline, first = time.monotonic() + 60, Path(self.first)
        if not first.exists():
            first.write_text(self.name)
        while first.read_text() != self.name and not glob.glob(self.until):
            assert time.monotonic() < deadline, "the file never came"
            time.sleep(0.1)
        return x


class Greedy(Operator):
    """More than three rows at once ask for more memory than there is. Each batch's size is added to a file."""

    kind: Literal["greedy"] = "greedy"
    record: str

    def __call__(self, x, tensors):
        with open(self.record, "a") as file:
            print(len(x), file=file)
        return x + (torch.empty(2**50).sum() if len(x) > 3 else 0)


class Fragile(Operator):
    """A row whose `fate` is 1 raises, and one whose `fate` is 2 ends its process, and adds a mark to a file."""

    kind: Literal["fragile"] = "fragile"
    record: str = os.devnull
    columns = ("fate",)

    def __call__(self, x, tensors):
        if (tensors["fate"] == 2).any():
            with open(self.record, "a") as file:
                file.write("x")
            os._exit(1)
        if (tensors["fate"] == 1).any():
            raise ZeroDivisionError("this row is cursed")
        return x
