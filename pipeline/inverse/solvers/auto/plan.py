"""The one place where `auto` chooses its method: a pure function from facts about a row to a list of stages."""

import math
from dataclasses import dataclass, replace

import torch

from pipeline.diffusion.noise_profile import ROUNDING_STD
from pipeline.inverse.noise import Gaussian, Noise
from pipeline.inverse.operators.blur import before_mask
from pipeline.inverse.operators.mask import Mask
from pipeline.inverse.plan import Details, Plan, PriorFacts, Stage
from pipeline.inverse.problem import Linearity, Problem
from pipeline.inverse.solvers.auto import constants
from pipeline.inverse.solvers.auto.admm import PnpAdmm
from pipeline.inverse.solvers.auto.anneal import Anneal
from pipeline.inverse.solvers.auto.deconvolution import Deconvolve
from pipeline.inverse.solvers.auto.denoising import Denoise, DenoiseGrain, DenoiseMeasurement, Unclip
from pipeline.inverse.solvers.auto.filling import FillHoles
from pipeline.inverse.solvers.auto.holes import RestoreObserved
from pipeline.inverse.solvers.auto.jacobian import JacobianMean, PosteriorDraw
from pipeline.inverse.solvers.auto.profiled import DenoiseWithProfile
from pipeline.inverse.solvers.auto.raar import Raar
from pipeline.inverse.solvers.auto.sharpening import AddDetail
from pipeline.inverse.solvers.auto.splitting import PlainStart, Splitting
from pipeline.inverse.solvers.auto.start import FlatStart, Linearise, WienerStart
from pipeline.inverse.windows import HOLES_IN_PICTURE, can_be_cut

Stages = tuple[Stage, ...]

_METHODS = {"linear": "spectral", "constant_jacobian": "spectral_linearised", "nonlinear": "spectral_descent"}


@dataclass(frozen=True)
class RowFacts:
    """What a plan may depend on in a row."""

    y_shape: tuple[int, ...]
    x_shape: tuple[int, ...]
    noise: Noise
    """If it is Gaussian, its sigma is over `scale`, as the constants are."""
    linearity: Linearity
    copies_pixels: bool
    fourier_modulus: bool
    indirect: bool
    """Whether y is no picture, but has a plain reconstruction, as a sinogram does."""
    convolves: bool
    """Whether y is a convolution of the image, or every n-th pixel of one. It may have a few holes."""
    missing: float
    """The fraction of y that is not observed. It is left at 0 where no plan depends on it."""
    clipped: bool
    """Whether y was cut off at black and white, as a file's is: it reaches 0 or 1, and passes neither."""
    scale: float
    """See `Problem.scale`."""

    def generality(self) -> tuple[int, float, bool]:
        """A sort key: when a batch must share one plan, the row with the highest key determines it."""
        return list(_METHODS).index(self.linearity), self.missing, not self.clipped


def row_facts(problem: Problem, draws: bool) -> list[RowFacts]:
    """Look at each row's values where its plan may depend on them. On a GPU, that waits for the device."""
    y, operator = problem.y, problem.operator
    missing, clipped = [0.0] * len(y), [False] * len(y)
    if (gaussian := problem.noise.as_gaussian()) and not (draws and gaussian.sigma):
        if (observed := operator.observed(y, problem.tensors)) is not None:
            observed = observed[(None,) * (y.ndim - observed.ndim)]
            missing = (observed == 0).reshape(len(observed), -1).float().mean(dim=1).expand(len(y)).tolist()
            y = torch.where(problem.observed, y, problem.scale / 2)
        low, high = y.reshape(len(y), -1).aminmax(dim=1)
        white = problem.scale.flatten()
        clipped = ((low >= 0) & (high <= white) & ((low == 0) | (high == white))).tolist()
    shapes = tuple(y.shape[1:]), tuple(problem.x_shape)
    declared = operator.copies_pixels(), operator.is_modulus(), operator.has_plain_reconstruction()
    stated = operator.intensity_scale(problem.x_shape)
    scales = problem.scale.flatten().tolist() if stated is None else [stated] * len(y)
    rows = zip(problem.linearity, _convolving(problem, draws), missing, clipped, scales, strict=True)
    return [
        RowFacts(*shapes, _over(problem.noise, scale), linearity, *declared, own, fraction, cut, scale)
        for linearity, own, fraction, cut, scale in rows
    ]


def _convolving(problem: Problem, draws: bool) -> list[bool]:
    whole, zero, count = before_mask(problem.operator), problem.y.new_zeros(1), len(problem.y)
    convolves = can_be_cut(problem) and whole.frequency_response(problem.tensors, zero, zero) is not None
    if draws or not convolves or whole is problem.operator:
        return [convolves] * count
    holes = 1 - Mask().observed(problem.y, problem.tensors).flatten(1).mean(dim=1)
    if HOLES_IN_PICTURE in problem.tensors:
        # Another method for the windows around a tear would leave a seam.
        holes = holes.minimum(problem.tensors[HOLES_IN_PICTURE])
    return (holes <= constants.MOST_DEBLURRED_HOLES).expand(count).tolist()


def _over(noise: Noise, scale: float) -> Noise:
    """Rounding keeps a sigma that equals one of the constants on the same side of it at every scale."""
    if scale == 1 or (gaussian := noise.as_gaussian()) is None:
        return noise
    return gaussian.model_copy(update={"sigma": float(f"{gaussian.sigma / scale:.4g}")})


@dataclass(frozen=True)
class Planner:
    """The solver's settings and the prior. Each method below gives the stages for one kind of row."""

    prior: PriorFacts
    steps: int
    sharpen: bool | None
    passes: int | None
    settings: Details
    """All of the solver's settings, as each plan records them."""

    def plan(self, row: RowFacts, draws: bool) -> Plan:
        gaussian = row.noise.as_gaussian()
        noise_alone = gaussian and row.copies_pixels and not row.missing
        stages: Stages
        if gaussian and noise_alone and gaussian.sigma == 0:
            method, stages = "unchanged", ()
        elif row.indirect and row.linearity == "linear" and (draws or not self.sharpen):
            method, stages = "splitting", self._split(draws)
        elif draws:
            method, stages = _METHODS[row.linearity], self._draw(row)
        elif gaussian and noise_alone and self._can_denoise(row):
            method, stages = "denoiser", self._denoise(row, gaussian)
        elif gaussian and row.copies_pixels and row.missing:
            method, stages = self._fill_holes(row, gaussian)
        elif gaussian and self._deconvolves(row, gaussian):
            method, stages = "deconvolution", (self._deconvolve(row, gaussian),)
        elif gaussian and self._denoises_first(row, gaussian):
            left = Gaussian(sigma=constants.GRAIN_LEFT * gaussian.sigma)
            method, rest = self._invert(replace(row, noise=left), self.steps)
            stages = (DenoiseMeasurement(self._denoise(row, gaussian), left.sigma, row.scale), *rest)
        else:
            method, stages = self._invert(row, self.steps)
        used: Details = {"method": method, "passes": self._passes(gaussian), "sharpen": False}
        if method in ("unchanged", "denoiser"):
            return Plan(stages, self.settings | used | {"steps": 1})
        used["sharpen"] = self._sharpens(row) and not draws
        if method == "splitting":
            return Plan(stages, self.settings | used)
        return Plan(stages, self.settings | used | {"spectrum": "measured" if self.prior.spectrum else "power_law"})

    def _sharpens(self, row: RowFacts) -> bool:
        large = self.prior.parameters >= constants.SHARPENING_PARAMETERS and not row.indirect
        return (large if self.sharpen is None else self.sharpen) and row.linearity != "nonlinear"

    def _passes(self, noise: Gaussian | None) -> int:
        """The size of the self-ensemble. Whitening adds noise to grain, which takes an antithetic pair to cancel."""
        return self.passes or (2 if self.prior.patches or (noise and not noise.is_white) else 1)

    def _can_denoise(self, row: RowFacts) -> bool:
        """Whether the denoiser can take y itself: a picture with channels and a noise level that it knows."""
        noise = row.noise.as_gaussian()
        channels = {row.x_shape[0], 1} if self.prior.patches and row.x_shape[0] == 3 else {row.x_shape[0]}
        picture = len(row.y_shape) == 3 and row.y_shape[0] in channels and not row.indirect
        picture = picture and not row.fourier_modulus and math.prod(row.y_shape) <= math.prod(row.x_shape)
        return bool(noise and picture and _denoiser_sigma(noise) <= self.prior.sde.sigma_span[1])

    def _denoise(self, row: RowFacts, noise: Gaussian) -> Stages:
        if self.prior.noise.real:
            return (self._denoise_with_profile(row, noise, holes=False),)
        sigma = _denoiser_sigma(noise)
        if not noise.is_white:
            # The bias from clipping is not corrected for grain, since JPEG has blurred the clipped values.
            return (DenoiseGrain(self._passes(noise), sigma, constants.GRAIN_FLOOR, constants.WHITENED_GRAIN),)
        return Denoise(self._passes(noise), sigma), *([Unclip(noise.sigma)] if row.clipped else [])

    def _denoise_with_profile(self, row: RowFacts, noise: Gaussian, holes: bool) -> Stage:
        faint = noise.sigma <= (constants.FAINT_NOISE if holes else ROUNDING_STD / 2)
        return DenoiseWithProfile(self._passes(noise), 2 * noise.sigma, row.clipped, holes, bounded=faint)

    def _deconvolves(self, row: RowFacts, noise: Gaussian) -> bool:
        known = row.convolves and noise.describes(row.y_shape[0]) and self._can_denoise(row)
        return bool(known and self.prior.noise.blur and not self._sharpens(row))

    def _deconvolve(self, row: RowFacts, noise: Gaussian) -> Stage:
        if row.y_shape == row.x_shape:
            most, sigmas = constants.MOST_DEBLURRING_STEPS, constants.DEBLURRING_SIGMAS
            first, lost = constants.DEBLURRING_FIRST_NOISE, constants.DEBLURRING_LOST
        else:
            most, sigmas = constants.MOST_ENLARGING_STEPS, constants.ENLARGING_SIGMAS
            first, lost = constants.ENLARGING_FIRST_NOISE, constants.ENLARGING_LOST
        steps = min(most, max(1, round(constants.DECONVOLUTION_STEPS * self.steps)))
        fits = row.y_shape != row.x_shape or noise.sigma <= constants.FINAL_FIT_NOISE
        final = constants.FINAL_FIT_SIGMA if fits else 0.0
        return Deconvolve(steps, *sigmas, *first, *lost, final, constants.EDGE_TOLERANCE)

    def _denoises_first(self, row: RowFacts, noise: Gaussian) -> bool:
        """Only denoising uses the spectrum of grain, so grain is removed before any other damage."""
        visible = not noise.is_white and noise.sigma > constants.NEARLY_EXACT_NOISE
        few = row.missing <= constants.FEW_MISSING
        return visible and few and self._can_denoise(row) and noise.describes(row.y_shape[0])

    def _fill_holes(self, row: RowFacts, noise: Gaussian) -> tuple[str, Stages]:
        """Fill the holes. The other pixels come from y, denoised if the holes are few, or as they are if nearly exact.

        Sharpening restores all pixels well by itself, but on a large image that would cost too much.
        """
        large, sharpens = max(row.x_shape[1:]) > constants.LARGE_SIDE, self._sharpens(row)
        if self.prior.noise.holes and not sharpens and self._can_denoise(row) and noise.describes(row.y_shape[0]):
            return self._fill_with_profile(row, noise)
        few = row.missing <= constants.FEW_MISSING and (large or not (sharpens and noise.is_white))
        denoises = few and noise.sigma > 0 and self._can_denoise(row) and noise.describes(row.y_shape[0])
        from_y = denoises or noise.sigma <= (0 if sharpens else constants.NEARLY_EXACT_NOISE)
        method, stages = self._invert(row, math.ceil(self.steps / 2) if few and from_y else self.steps)
        if from_y:
            stages += (RestoreObserved(self._denoise(row, noise) if denoises else (), row.clipped),)
        return method, stages

    def _fill_with_profile(self, row: RowFacts, noise: Gaussian) -> tuple[str, Stages]:
        """Beside faint noise the holes are most of the error, so they get more passes than denoising would give."""
        if noise.sigma > constants.NEARLY_EXACT_NOISE:
            return "denoiser", (self._denoise_with_profile(row, noise, holes=True),)
        few = row.missing <= constants.FEW_MISSING
        steps = max(1, round(self.steps * (constants.FEW_HOLES_STEPS if few else constants.MANY_HOLES_STEPS)))
        fill = FillHoles(
            steps, *constants.FILLING_SIGMAS, constants.GUESSES, constants.HOLE_CELL, constants.HOLE_MARGIN
        )
        rest = (RestoreObserved(self._denoise(row, noise), row.clipped),) if few and noise.sigma else ()
        return "filling", (fill, *rest)

    def _invert(self, row: RowFacts, steps: int) -> tuple[str, Stages]:
        """Any operator: a first estimate, and then steps that alternate between the prior and y."""
        start, noise = self._start(row, draws=False), row.noise.as_gaussian()
        if self._sharpens(row):
            return _METHODS[row.linearity], (*start, *self._sharpened(row, steps))
        exact = noise and noise.sigma <= constants.NEARLY_EXACT_NOISE and row.linearity == "linear"
        if self.prior.patches and exact and (row.missing or math.prod(row.y_shape) < math.prod(row.x_shape)):
            steps *= constants.ADMM_HOLES_STEPS_FACTOR if row.missing else 1
            settings = constants.ADMM_ADDED_NOISE, constants.ADMM_AVERAGED, constants.ADMM_TOLERANCE
            return "spectral_admm", (*start, PnpAdmm(steps, *constants.ADMM_SIGMAS, *settings))
        return _METHODS[row.linearity], (*start, Anneal(steps, *constants.SIGMAS, row.linearity == "nonlinear"))

    def _split(self, draws: bool) -> Stages:
        """A prior of whole images may know which way up they are, so only one of patches sees them flipped."""
        factor, momentum, added, inner = constants.SPLITTING_DRAW if draws else constants.SPLITTING_MEAN
        steps, (first, last) = factor * self.steps, constants.SPLITTING_SIGMAS
        return PlainStart(), Splitting(steps, first, last, momentum, added, inner, self.prior.patches, draws)

    def _start(self, row: RowFacts, draws: bool) -> Stages:
        wiener = WienerStart(constants.MAX_START_POWER, row.linearity == "nonlinear", draws)
        if row.linearity == "linear":
            return (wiener,)
        if row.linearity == "constant_jacobian":
            return Linearise(constants.MAX_START_POWER), wiener
        if row.fourier_modulus:
            counts = constants.RAAR_STARTS, constants.RAAR_REFLECTIONS, constants.RAAR_PROJECTIONS
            return Raar(*counts, constants.RAAR_RELAXATION), wiener
        return FlatStart(constants.DARK_START), wiener

    def _sharpened(self, row: RowFacts, steps: int) -> Stages:
        later = min(constants.DETAIL_STEPS, steps * constants.DETAIL_STEPS // 10)
        # Shot noise is judged at mid-grey. An operator that is not linear may add errors of its own.
        scale = 1.0 if row.noise.as_gaussian() else row.scale
        variance = row.noise.variance(torch.tensor(scale / 2, dtype=torch.float64))
        faint = (
            row.linearity == "linear" and torch.as_tensor(variance).mean().item() / scale**2 <= constants.FAINT_NOISE**2
        )
        sigmas = constants.FAINT_MEAN_SIGMAS if faint else constants.MEAN_SIGMAS
        mean = JacobianMean(steps - later, *sigmas, constants.MAX_JACOBIAN_STEP)
        if not later:
            return (mean,)
        if faint:
            return mean, Anneal(later, *constants.FAINT_SIGMAS, last_noise=constants.FAINT_LAST_NOISE)
        (first, last), own = constants.DETAIL_SIGMAS, self._sigma_of_y(row)
        settings = constants.DETAIL_EXCESS_NOISE, constants.DETAIL_HELD_SIGMA, constants.DETAIL_COARSE_SIGMA
        sigmas = (max(first, 2 * own), own) if own else (first, last)
        return mean, AddDetail(later, *sigmas, constants.DETAIL_STEPS - later, *settings, ends_on_y=bool(own))

    def _sigma_of_y(self, row: RowFacts) -> float | None:
        """The sigma of y's noise, if y is a part of a noisy image that the last step of sharpening can denoise."""
        noise, (lowest, highest) = row.noise.as_gaussian(), self.prior.sde.sigma_span
        if not (noise and noise.is_white and row.copies_pixels and row.y_shape == row.x_shape):
            return None
        return own if lowest <= (own := _denoiser_sigma(noise)) <= min(highest / 2, constants.MEAN_SIGMAS[0]) else None

    def _draw(self, row: RowFacts) -> Stages:
        steps, nonlinear = constants.DRAW_STEPS_FACTOR * self.steps, row.linearity == "nonlinear"
        lower = nonlinear and self.prior.noise.real and not row.fourier_modulus
        sigmas = constants.NONLINEAR_DRAW_SIGMAS if lower else constants.DRAW_SIGMAS
        draw = PosteriorDraw(steps, *sigmas, nonlinear, constants.MAX_JACOBIAN_STEP)
        return *self._start(row, draws=True), draw


def _denoiser_sigma(noise: Gaussian) -> float:
    """The sigma of the noise on [-1, 1], after any whitening."""
    return 2 * noise.sigma * (1 if noise.is_white else math.sqrt(noise.peak_power()) * constants.WHITENED_GRAIN)
