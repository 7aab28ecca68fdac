"""What a worker does with a batch of clean images: it makes a measurement of each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from pipeline.data.images.codec import encode_png
from pipeline.data.images.png import png_file
from pipeline.data.images.transforms import fit
from pipeline.data.images.values import read_values
from pipeline.data.results.schemas import tensor_cells
from pipeline.diffusion.randomness import row_generator
from pipeline.errors import BadRow
from pipeline.inference.engine.batching import EncodedImage
from pipeline.inference.engine.worker import Record, WorkerContext
from pipeline.inverse.assembly import check_unknown
from pipeline.inverse.noise import Noise
from pipeline.inverse.operators import Operator
from pipeline.inverse.problem import Problem
from pipeline.units import ValueRange

_AS_STORED = ValueRange(-1, 1)
"""With this range, a TIFF of floats is not clipped, and a picture of whole numbers stays a picture."""


@dataclass(frozen=True)
class DegradeTask:
    operator: Operator
    noise: Noise
    given: Mapping[str, np.ndarray]
    """The user's own mask or kernel."""
    size: int | tuple[int, int] | None
    seed: int
    float_truth: bool = False
    """Whether the images are data in units of their own, and not pictures."""
    units: ValueRange | None = None

    def __call__(self, rows: Sequence[EncodedImage], context: WorkerContext) -> list[Record]:
        return [self._measure(row) for row in rows]

    @torch.no_grad()
    def _measure(self, row: EncodedImage) -> Record:
        clean, truth = self._as_floats(row) if self.float_truth else self._as_picture(row)
        x = torch.from_numpy(clean)
        try:
            check_unknown(tuple(x.shape))
        except BadRow as error:
            raise BadRow(f"{error} Set size.") from error
        generator = row_generator(self.seed, row.id, "degrade")
        given = {name: torch.tensor(values) for name, values in self.given.items()}
        tensors = self.operator.draw(tuple(x.shape), given, generator)
        for name in set(self.operator.stored().needs()) - tensors.keys():
            raise BadRow(f"the operator {self.operator.kind} needs a {name}, and draws none.")
        self.operator.check(tensors)
        batched = {name: values[None] for name, values in tensors.items()}
        y = self.noise.corrupt(self.operator.simulate(x[None], batched), generator)
        stored = self.operator.stored()
        y = Problem(y, stored, self.noise, batched, tuple(x.shape)).seen(y)
        cells = {
            "id": row.id,
            **tensor_cells("y", y[0].numpy()),
            "operator": stored.model_dump_json(exclude_none=True),
            "noise": self.noise.model_dump_json(),
            "x_shape": list(x.shape),
            **truth,
            "source_digest": row.digest,
        }
        for name in stored.needs():
            values = tensors[name]
            cells |= tensor_cells(name, values.numpy() != 0 if name == "mask" else values.float().numpy())
        return cells

    def _as_picture(self, row: EncodedImage) -> tuple[np.ndarray, Record]:
        """The truth is measured as it is stored, so that rounding it adds nothing to a restoration's error."""
        content, image = row.content, read_values(row.content)
        if not image.white:
            raise BadRow("it is no picture on [0, 1], as the first image is. To read all in their units, set range.")
        if self.size is not None:
            small = fit(image.array, self.size)
            deep = np.rint(small * 65535).astype(np.uint16).transpose(1, 2, 0)
            content = encode_png(small) if image.white == 255 else png_file(np.ascontiguousarray(deep), ())
            image = read_values(content)
        return image.array, {"truth": {"bytes": content, "path": row.id}}

    def _as_floats(self, row: EncodedImage) -> tuple[np.ndarray, Record]:
        image = read_values(row.content, self.units or _AS_STORED)
        if self.units:
            image.check_scale(self.units)
        elif image.white:
            raise BadRow("it is a picture, but the first image is not. To read all in their units, set range.")
        x = image.array.astype(np.float64).clip(*self.units or (None, None))
        if self.size is not None:
            own = ValueRange(x.min(), x.max() if x.max() > x.min() else x.min() + 1)
            x = own.from_unit(fit(own.to_unit(x), self.size))
        x = x.astype(np.float32, order="C")
        return x, tensor_cells("truth", x)

    def failed(self, row: EncodedImage, cause: str) -> Record:
        return {"id": row.id, "error": cause}
