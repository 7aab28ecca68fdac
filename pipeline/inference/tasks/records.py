"""Building the record that a task returns for a row: its image, its details, or its failure."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import quote

import numpy as np

from pipeline.data.images.codec import encode_png
from pipeline.data.results.schemas import tensor_cells
from pipeline.errors import BadRow
from pipeline.inference.engine.batching import Row
from pipeline.units import UNIT, ValueRange
from pipeline.version import __version__

Format = Literal["png", "tensor"]
NOT_FINITE = "the result is not finite. Try more steps, a smaller step size, or precision=fp32."


@dataclass(frozen=True)
class ResultRows:
    model: str
    format: Format

    def cells(self, row: Row, details: dict[str, Any]) -> dict[str, Any]:
        text = json.dumps({**details, "version": __version__})
        return {"id": row.id, "model": self.model, "input_digest": row.digest or None, "details": text}

    def ok(self, row: Row, x: np.ndarray, details: dict[str, Any], units: ValueRange = UNIT) -> dict[str, Any]:
        """`x` is in the data's own units. A PNG shows their range from black to white."""
        if not np.isfinite(x).all():
            raise BadRow(NOT_FINITE)
        if self.format == "tensor":
            content, cells = x.tobytes(), tensor_cells("x", x)
        elif len(x) in (1, 3):
            # Others may save the image under this path, so an id must not lead out of their folder.
            content = encode_png(units.to_unit(x))
            cells = {"image": {"bytes": content, "path": quote(str(row.id), safe="") + ".png"}}
        else:
            raise BadRow(f"the result has {len(x)} channels, which is no image. Use format=tensor.")
        details = details if units == UNIT else details | {"range": list(units)}
        return {
            **self.cells(row, {**details, "sha256": hashlib.sha256(content).hexdigest()}),
            **cells,
            "status": "ok",
        }

    def failed(self, row: Row, cause: str) -> dict[str, Any]:
        return {**self.cells(row, {}), "status": "failed", "error": cause}
