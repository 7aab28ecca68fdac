"""Images that a measurement cannot tell apart. Phase retrieval sees neither a half turn nor, unpadded, a shift."""

from functools import partial

import torch
from torch import Tensor

from pipeline.diffusion.denoiser import per_row
from pipeline.errors import BadRow
from pipeline.inverse.problem import Problem, row_sum


class Symmetries:
    """Aligns draws, so that their mean is no double exposure. Finding the symmetries waits for the device."""

    def __init__(self, problem: Problem) -> None:
        channels, height, width = problem.x_shape
        self._turns: list[tuple[slice, Tensor]] = []
        # What a linear operator misses is real uncertainty, and belongs in the spread.
        nonlinear = [each == "nonlinear" for each in problem.linearity]
        if not any(nonlinear) or height * width == 1:
            return
        rows = torch.tensor(nonlinear, device=problem.y.device)
        if (rows & problem.is_blind_to(lambda x: x.roll((1, 1), dims=(2, 3)))).any():
            raise BadRow(
                f"{problem.operator.kind} measures every circular shift of an image alike, so its draws have no "
                "useful mean. Use samples=1, or measure with oversampling above 1."
            )
        for part in [slice(None), *(slice(each, each + 1) for each in range(channels) if channels > 1)]:
            blind = rows & problem.is_blind_to(partial(_turned, channels=part))
            self._turns.append((part, per_row(blind)))

    def nearest(self, x: Tensor, reference: Tensor) -> Tensor:
        """Each row of x or its half turn, whichever is nearer: first as a whole, and then channel by channel."""
        for part, blind in self._turns:
            twin = _turned(x, part)
            nearer = row_sum((twin - reference).square()) < row_sum((x - reference).square())
            x = torch.where(blind & nearer, twin, x)
        return x


def _turned(x: Tensor, channels: slice) -> Tensor:
    twin = x.clone()
    twin[:, channels] = x[:, channels].flip(2, 3)
    return twin
