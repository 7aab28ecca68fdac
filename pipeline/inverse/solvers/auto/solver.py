"""The default solver, which has nothing to tune."""

import math
from typing import ClassVar, Literal, Self

import torch
from pydantic import Field, PrivateAttr
from torch import Tensor

from pipeline.diffusion.denoiser import Denoiser, level, to_model_range, to_unit_range
from pipeline.diffusion.randomness import NoiseSource
from pipeline.diffusion.samplers.base import OnProgress
from pipeline.diffusion.sde import Process
from pipeline.inverse.noise import Gaussian, Grain
from pipeline.inverse.operators import FourierMagnitude, Identity
from pipeline.inverse.problem import Linearity, Problem
from pipeline.inverse.solvers.auto import admm
from pipeline.inverse.solvers.auto.anneal import anneal
from pipeline.inverse.solvers.auto.denoising import denoise, down_to_no_noise, white_level
from pipeline.inverse.solvers.auto.jacobian import draw_given, spectral_covariance
from pipeline.inverse.solvers.auto.raar import raar
from pipeline.inverse.solvers.auto.sharpening import sharpened
from pipeline.inverse.solvers.base import Details, Solver
from pipeline.inverse.solvers.conditioning import gaussian_posterior_mean
from pipeline.inverse.solvers.nonlinear import fista, linear_part
from pipeline.inverse.spectrum import Spectrum, bounded, natural_spectrum, power_like
from pipeline.networks.prior import Prior

_FIRST_LEVEL, _LAST_LEVEL = 1.0, 0.025
_FIRST_DRAWN_LEVEL, _LAST_DRAWN_LEVEL, _DRAWN_LEVELS_A_STEP = 2.0, 0.02, 3

_LEAST_SHARPENING_PARAMETERS = 10_000_000
"""A smaller network makes no detail of the noise that sharpening adds, but leaves it in the image."""

_NEARLY_EXACT = 0.01
_FAINT = 0.02
"""Up to this noise, sharpening invents no detail, which would be a large part of the error."""
_MOST_POWER = 50.0
"""The cap on the spectrum in the first solve. It is far above the first sigma², so more would only be slower."""

_DARK = -0.6
"""Where a descent starts. Operators clip highlights more often than shadows, and a clipped pixel has no slope."""

_METHODS: dict[Linearity, str] = {"linear": "spectral", "steady": "spectral_linearised", "curved": "spectral_descent"}


def _linearity(problem: Problem) -> Linearity:
    """The most general of the rows'. `solve` keeps rows of different linearity apart."""
    return max(problem.linearity, key=list(_METHODS).index)


def _noise_alone(problem: Problem, sde: Process) -> Gaussian | None:
    """The problem's noise if it is plain denoising within the prior's range of sigma, and else None."""
    if not (isinstance(problem.operator, Identity) and isinstance(problem.noise, Gaussian)):
        return None
    known = white_level(problem.noise) <= sde.sigma_span[1]
    return problem.noise if problem.y.shape[1:] == problem.x_shape and known else None


def _faint_noise(problem: Problem) -> bool:
    """Judged at mid-grey, and so alike for every row. An operator that is not linear may add errors of its own."""
    variance = problem.noise.variance(torch.tensor(0.5, dtype=torch.float64))
    return _linearity(problem) == "linear" and variance.item() <= _FAINT**2


def _start(
    problem: Problem, spectrum: Spectrum | None, noise: NoiseSource, drawn: bool
) -> tuple[Problem, Tensor, Tensor]:
    """The problem that the levels solve, the power of each coefficient, and what the spectrum alone makes of y."""
    x, linearity = problem.blank(), _linearity(problem)
    power = power_like(spectrum or natural_spectrum(x.shape[1]), x)
    widest, draw = bounded(power, _MOST_POWER), noise if drawn else None
    if linearity == "curved":
        guess = to_model_range(raar(problem, noise)) if type(problem.operator) is FourierMagnitude else x + _DARK
        return problem, power, fista(problem, x, widest, guess, None, draw)
    problem = linear_part(problem, widest) if linearity == "steady" else problem
    return problem, power, gaussian_posterior_mean(problem, x, widest, draw)


class Auto(Solver):
    """Spectral conditioning: denoise, condition on y, add less noise. It chooses its own settings."""

    by_linearity: ClassVar[bool] = True

    kind: Literal["auto"] = "auto"
    steps: int = Field(
        10,
        ge=1,
        le=10_000,
        description="How many noise levels. More take longer. With samples, three times as many are visited.",
    )
    sharpen: bool | None = Field(
        None, description="Have the prior add fine detail, in about twice the time. By default, if it is a large one."
    )
    passes: int | None = Field(
        None,
        ge=1,
        le=64,
        description="For plain denoising: how many flipped and shifted copies to denoise and average. "
        "By default 2 for grain or with a prior of patches, else 1.",
    )
    _patches: bool = PrivateAttr(False)

    def suited_to(self, prior: Prior) -> Self:
        large = prior.parameter_count() >= _LEAST_SHARPENING_PARAMETERS
        sharpen = large if self.sharpen is None else self.sharpen
        suited = self.model_copy(update={"sharpen": sharpen})
        suited._patches = prior.card.patches
        return suited

    def _passes(self, problem: Problem) -> int:
        """The size of the self-ensemble. Whitening adds noise to grain, which takes an antithetic pair to cancel."""
        return self.passes or 1 + (self._patches or isinstance(problem.noise, Grain))

    def _filling_levels(self, problem: Problem) -> int:
        """The number of iterations of `pnp_admm`, or 0 where it does not suit. Holes need twice as many."""
        exact = isinstance(problem.noise, Gaussian) and problem.noise.sigma <= _NEARLY_EXACT
        if not (self._patches and exact and not self.sharpen and _linearity(problem) == "linear"):
            return 0
        holes = problem.operator.observed(problem.y, problem.tensors) is not None
        return self.steps * (2 if holes else problem.y[0].numel() < math.prod(problem.x_shape))

    def details(self, problem: Problem, sde: Process, spectrum: Spectrum | None, drawn: bool = False) -> Details:
        source = "measured" if spectrum else "power_law"
        chosen: Details = {"method": _METHODS[_linearity(problem)], "spectrum": source}
        if drawn or _linearity(problem) == "curved":
            chosen["sharpen"] = False
        elif _noise_alone(problem, sde):
            chosen = {"method": "denoiser", "steps": 1, "sharpen": False}
        elif self._filling_levels(problem):
            chosen["method"] = "spectral_admm"
        return super().details(problem, sde, spectrum) | {"passes": self._passes(problem)} | chosen

    @torch.no_grad()
    def restore(
        self,
        denoiser: Denoiser,
        sde: Process,
        problem: Problem,
        noise: NoiseSource = torch.randn_like,
        on_progress: OnProgress = lambda share: None,
        spectrum: Spectrum | None = None,
    ) -> Tensor:
        if alone := _noise_alone(problem, sde):
            denoiser, passes = down_to_no_noise(denoiser, sde, alone), self._passes(problem)
            return to_unit_range(denoise(denoiser, to_model_range(problem.y), alone, passes, noise, on_progress))
        curved, faint = _linearity(problem) == "curved", _faint_noise(problem)
        problem, power, x = _start(problem, spectrum, noise, drawn=False)
        if self.sharpen and not curved:
            return to_unit_range(sharpened(denoiser, sde, problem, x, power, self.steps, noise, on_progress, faint))
        if count := self._filling_levels(problem):
            levels = sde.power_levels(count, admm.LAST_LEVEL, admm.FIRST_LEVEL)
            return to_unit_range(admm.pnp_admm(denoiser, problem, x, power, levels, noise, on_progress))
        levels = sde.power_levels(self.steps, _LAST_LEVEL, _FIRST_LEVEL)
        x = anneal(denoiser, problem, x, power, levels, noise, lambda done: on_progress(done / self.steps), curved)
        return to_unit_range(x)

    @torch.no_grad()
    def draw(
        self,
        denoiser: Denoiser,
        sde: Process,
        problem: Problem,
        noise: NoiseSource = torch.randn_like,
        on_progress: OnProgress = lambda share: None,
        spectrum: Spectrum | None = None,
    ) -> Tensor:
        curved = _linearity(problem) == "curved"
        problem, power, x = _start(problem, spectrum, noise, drawn=True)
        levels = sde.power_levels(_DRAWN_LEVELS_A_STEP * self.steps, _LAST_DRAWN_LEVEL, _FIRST_DRAWN_LEVEL)
        for done, sigma in enumerate(levels, start=1):
            noisy = x + sigma * noise(x)
            if curved:
                mean = denoiser(noisy, level(x, sigma))
                x = fista(problem, mean, spectral_covariance(power, sigma), x, noise, noise)
            else:
                x = draw_given(denoiser, problem, noisy, sigma, power, noise)
            on_progress(done / len(levels))
        return to_unit_range(x)
