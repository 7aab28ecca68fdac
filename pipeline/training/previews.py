"""Grids of samples, made beside training so that no worker waits for them."""

import copy
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from pipeline.data.images.codec import encode_png
from pipeline.data.images.transforms import grid, viewable
from pipeline.diffusion.denoiser import to_unit_range
from pipeline.diffusion.guidance import clipped, labelled
from pipeline.diffusion.randomness import RowNoise
from pipeline.diffusion.samplers import DPMSolver
from pipeline.networks.prior import Prior

IMAGES = 16
STEPS = 15


def preview(prior: Prior) -> bytes:
    """The same noise each time, so that successive grids can be compared. Classes take turns."""
    card, device = prior.card, next(prior.parameters()).device
    classes = torch.arange(IMAGES, device=device) % max(1, len(card.classes))
    denoiser = clipped(labelled(prior, classes) if card.classes else prior)
    like = torch.empty(IMAGES, card.channels, *card.size, device=device)
    x = DPMSolver(steps=STEPS).sample(denoiser, card.sde, like, RowNoise(0, range(IMAGES), "preview"))
    return encode_png(grid(np.stack([viewable(each) for each in to_unit_range(x).nan_to_num().cpu().numpy()])))


class Previews:
    def __init__(self, deliver: Callable[[int, bytes], None]) -> None:
        self._deliver = deliver
        self._thread = ThreadPoolExecutor(1)
        self._running: Future[None] | None = None

    def start(self, step: int, prior: Prior, last: bool) -> None:
        """Skipped while an earlier one is still being made, unless it is the last. That one is waited for."""
        if self._running and not (last or self._running.done()):
            return
        if self._running:
            self._running.result()
        frozen = copy.deepcopy(prior)
        self._running = self._thread.submit(lambda: self._deliver(step, preview(frozen)))
        if last:
            self._running.result()
