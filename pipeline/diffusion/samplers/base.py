"""What all samplers share: the start, the last step, and the score of x_t."""

from abc import abstractmethod
from collections.abc import Callable, Iterator

import torch
from pydantic import Field
from torch import Tensor

from pipeline.diffusion.denoiser import Denoiser, level, score
from pipeline.diffusion.randomness import NoiseSource
from pipeline.diffusion.sde import Coefficients, Process
from pipeline.settings import Settings

OnProgress = Callable[[float], None]
"""Is called with the fraction of the work that is done."""

MAX_STEPS = 100_000


def steps_field(default: int) -> int:
    return Field(default, ge=1, le=MAX_STEPS, description="How many steps lead from noise to the image.")


def score_at(denoiser: Denoiser, x: Tensor, now: Coefficients) -> Tensor:
    """∇ log p_t(x_t)."""
    return score(denoiser, x / now.mu, level(x, now.sigma)) / now.mu


class Sampler(Settings):
    steps: int

    def times(self, sde: Process) -> Tensor:
        return sde.grid(self.steps)

    @abstractmethod
    def trajectory(
        self, denoiser: Denoiser, sde: Process, x: Tensor, times: Tensor, noise: NoiseSource
    ) -> Iterator[Tensor]:
        """From x_t at times[0], yield x_t at each later entry of `times`."""

    @torch.no_grad()
    def sample(
        self,
        denoiser: Denoiser,
        sde: Process,
        like: Tensor,
        noise: NoiseSource = torch.randn_like,
        on_progress: OnProgress = lambda fraction: None,
    ) -> Tensor:
        """Images with the shape, type and device of `like`, starting from the process's own prior."""
        times = self.times(sde)
        x = start = sde.start_std * noise(like)
        for done, state in enumerate(self.trajectory(denoiser, sde, start, times, noise), start=1):
            x = state
            on_progress(done / len(times))
        (last,) = sde.along(times[-1:])
        return denoiser(x / last.mu, level(x, last.sigma))
