"""What a worker does with a batch of clean images: it makes a measurement of each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from pipeline.data.images.codec import decode, encode_png
from pipeline.data.images.transforms import fit
from pipeline.data.results.schemas import tensor_cells
from pipeline.diffusion.randomness import row_generator
from pipeline.errors import BadRow
from pipeline.inference.engine.batching import EncodedImage
from pipeline.inference.engine.worker import Record, WorkerContext
from pipeline.inverse.assembly import check_unknown
from pipeline.inverse.noise import Noise
from pipeline.inverse.operators import Operator
from pipeline.inverse.problem import Problem


@dataclass(frozen=True)
class DegradeTask:
    operator: Operator
    noise: Noise
    given: Mapping[str, np.ndarray]
    """The user's own mask or kernel."""
    size: int | None
    seed: int

    def __call__(self, rows: Sequence[EncodedImage], context: WorkerContext) -> list[Record]:
        return [self._measure(row) for row in rows]

    @torch.no_grad()
    def _measure(self, row: EncodedImage) -> Record:
        # The truth is measured as it is stored, so that rounding it adds nothing to a restoration's error.
        truth = row.content if self.size is None else encode_png(fit(decode(row.content), self.size))
        x = torch.from_numpy(decode(truth))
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
            "truth": {"bytes": truth, "path": row.id},
            "source_digest": row.digest,
        }
        for name in stored.needs():
            values = tensors[name]
            cells |= tensor_cells(name, values.numpy() != 0 if name == "mask" else values.float().numpy())
        return cells

    def failed(self, row: EncodedImage, cause: str) -> Record:
        return {"id": row.id, "error": cause}
