"""Stages for a measurement that is the image itself, with some pixels missing."""

from dataclasses import dataclass, replace
from itertools import product
from typing import ClassVar

import torch
from torch import Tensor

from pipeline.diffusion.denoiser import per_row
from pipeline.inverse.operators import Identity, Mask
from pipeline.inverse.plan import Nested, StageContext


@dataclass(frozen=True)
class ByWindow(Nested):
    """Run the stages on one window after another. Each window takes those before it as observed."""

    name: ClassVar[str] = "by_window"
    side: int
    margin: int
    skip_fully_observed: bool
    """Whether a window without holes is left as it is, because a later stage restores the observed pixels."""

    def __call__(self, context: StageContext, x: Tensor) -> Tensor:
        problem, (channels, height, width) = context.problem, context.problem.x_shape
        y, known = problem.y.clone(), problem.observed[:, 0].to(problem.y)
        corners = list(product(range(0, height, self.side), range(0, width, self.side)))
        for index, (top, left) in enumerate(corners):
            inner = ..., slice(top, top + self.side), slice(left, left + self.side)
            skipped = per_row(known[inner].flatten(1).all(dim=1) & self.skip_fully_observed)
            if skipped.all():
                continue
            above, beside, reach = min(top, self.margin), min(left, self.margin), self.side + self.margin
            outer = ..., slice(top - above, top + reach), slice(left - beside, left + reach)
            shape = channels, *y[outer].shape[2:]
            part = replace(problem, y=y[outer], operator=Mask(), tensors={"mask": known[outer]}, x_shape=shape)
            # Where the unknown is a colour image of a grey y, `predict` takes the mean of its channels.
            solved = replace(part, operator=Identity()).predict(self.execute(context, part, index, len(corners)))
            y[inner] = torch.where(skipped, y[inner], solved[..., above:, beside:][..., : self.side, : self.side])
            known[inner] = 1
        return y.expand(-1, channels, -1, -1)


@dataclass(frozen=True)
class RestoreObserved(Nested):
    """Keep the filled holes, and take the other pixels from y, through the stages if there are any.

    The holes get noise like y's for that, since the denoiser expects it everywhere.
    """

    name: ClassVar[str] = "restore_observed"
    clipped: bool

    def __call__(self, context: StageContext, x: Tensor) -> Tensor:
        problem, y, noise = context.problem, context.problem.y, context.problem.noise.as_gaussian()
        if self.stages and noise:
            noisy = noise.from_white(context.new_noise("holes")(x)).add_(x)
            y = torch.where(problem.observed, y, noisy.clamp_(0, 1) if self.clipped else noisy)
            del noisy
            y = self.execute(context, problem.as_denoising(y))
        return torch.where(problem.observed, y, x)
