"""The denoising error on a few held-out images, as training goes. It is the figure that `evaluate` gives."""

import hashlib
import math
from typing import NamedTuple

import numpy as np
import torch

from pipeline.data.datasets.sources import read_chunks
from pipeline.evaluation.comparison import denoising_error
from pipeline.evaluation.denoising import as_trained, denoising_errors
from pipeline.networks.prior import Prior, PriorConfig
from pipeline.training.dataset_index import DatasetIndex
from pipeline.training.holdout import to_compare

MAX_PIXELS, MAX_IMAGES, LEAST_IMAGES = 2**17, 128, 8
_PIXELS_AT_ONCE = 2**14


class Validation(NamedTuple):
    images: np.ndarray
    digests: list[str]
    seed: int

    @classmethod
    def of(cls, held_out: DatasetIndex, card: PriorConfig, seed: int) -> "Validation | None":
        """Load so few of the held-out images that scoring them takes about as long as four training steps."""
        count = min(MAX_IMAGES, max(LEAST_IMAGES, MAX_PIXELS // math.prod(card.size)))
        chosen, images, digests = to_compare(held_out, count), [], []
        wanted = {int(chunk): set(chosen.row[chosen.chunk == chunk].tolist()) for chunk in np.unique(chosen.chunk)}
        chunks = [chosen.chunk_at(chunk)._replace(rows=max(rows) + 1) for chunk, rows in wanted.items()]
        for rows, entries in zip(wanted.values(), read_chunks(chosen.root, chunks), strict=True):
            for entry in entries:
                if entry.row in rows:
                    images.append(as_trained(entry.content, card).copy())
                    digests.append(hashlib.sha256(entry.content).hexdigest())
        return cls(np.stack(images), digests, seed) if images else None

    def error(self, prior: Prior, device: torch.device) -> float:
        size = max(1, _PIXELS_AT_ONCE // self.images[0, 0].size)
        parts = (slice(start, start + size) for start in range(0, len(self.images), size))
        errors = [
            denoising_errors(prior, torch.tensor(self.images[part], device=device), self.digests[part], self.seed)
            for part in parts
        ]
        return denoising_error(torch.cat(errors).cpu().numpy())[0]
