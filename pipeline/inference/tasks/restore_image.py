"""Restoring one picture from a file, whose noise is seldom known."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from pipeline.data.images.page import MAX_FLOAT_PIXELS, MAX_PIXELS, Page, check_size
from pipeline.errors import BadRow
from pipeline.inference.engine.worker import WorkerContext
from pipeline.inference.tasks.records import NOT_FINITE
from pipeline.inverse.assembly import MAX_WHOLE_PIXELS, check_unknown, whole_operator
from pipeline.inverse.estimators import Damage, Estimator
from pipeline.inverse.estimators.storage import is_grey, white_level
from pipeline.inverse.noise import Gaussian, Grain, Noise
from pipeline.inverse.operators import Operator
from pipeline.inverse.problem import Problem
from pipeline.inverse.repair import Repair, Treatment, Unsure, shows_the_picture
from pipeline.inverse.solve import SolveJob, solve_into
from pipeline.inverse.solvers import Auto, Solver
from pipeline.inverse.windows import can_be_cut, windows


class RestoredImage(NamedTuple):
    pixels: np.ndarray
    residual: float
    details: dict[str, Any]
    spread: np.ndarray | None
    observed: np.ndarray | None = None
    """The mask that was given or found."""


@dataclass(frozen=True)
class ImageRestorer:
    solver: Solver
    operator: Operator | None
    noise: Noise | None
    given: Mapping[str, np.ndarray]
    """The user's kernel."""
    strength: float
    samples: int
    tile: int | None
    seed: int
    estimators: tuple[Estimator, ...] = ()
    """Those of plugins, which run before the built-in ones."""
    label: str | None = None
    repair: tuple[str, ...] = ("noise",)
    keep_grain: float = 0.0
    unsure: Unsure = "leave"

    def __call__(
        self,
        name: str,
        pixels: np.ndarray,
        observed: np.ndarray | None,
        context: WorkerContext,
        page: Page | None = None,
        masked: bool = False,
    ) -> RestoredImage:
        """The result has the depth of `pixels`, which stay on the host. Only windows go to the device as floats.

        `page` is what else the file holds. It is `masked` if a person gave a mask, even one that marks nothing.
        """
        y, treatment = self._examine(pixels, self._stated(observed, context.device, page), masked, context)
        damage = treatment.damage
        operator, noise = whole_operator(damage), damage.noise or Gaussian(sigma=0)
        batched = {column: values[None] for column, values in damage.tensors.items()}
        shape = operator.unknown_shape(tuple(y.shape))
        problem = Problem(y[None], operator, treatment.noise, batched, shape)
        self._check(problem, context.device)
        as_grey = len(y) < len(pixels)
        channels, height, width = len(pixels) if as_grey else shape[0], *shape[1:]
        # Laid out as a file's samples are, so that writing it needs no copy.
        result = torch.zeros(1, height, width, channels, dtype=y.dtype).permute(0, 3, 1, 2)
        job = SolveJob(context.prior, self.solver, self.seed, [name], self.samples, self.tile, self.label)
        # The residual is that of the clamped image, since a fit may rely on values that no file can hold.
        solved = result[:, : shape[0]]
        solution, fit = solve_into(
            solved, job, problem, context.device, context.on_progress, True, damage.white, treatment.with_grain
        )
        treatment.finish(solved[0], self.seed, name)
        for channel in range(shape[0], channels):
            result[:, channel] = result[:, 0]
        residual, spread = float(solution.residual), solution.spread
        if not math.isfinite(residual) or (spread is not None and not spread.isfinite().all()):
            raise BadRow(NOT_FINITE)
        if spread is not None:
            spread = spread.expand(-1, channels, -1, -1)
        if damage.white:
            # The record is on the file's own scale, as a stated noise.sigma is.
            scale = damage.white / np.iinfo(pixels.dtype).max
            noise, spread = noise.times(scale), None if spread is None else spread * scale
        details = {
            "solver": solution.details,
            "operator": problem.operator.model_dump(mode="json", exclude_none=True),
            "noise": noise.times(treatment.strength).model_dump(mode="json"),
            **({"estimated_noise": noise.sigma} if self._finds_noise() and isinstance(noise, Gaussian) else {}),
            **({"white_level": damage.white} if damage.white else {}),
            **({} if self.label is None else {"label": self.label}),
            **({"grey": True} if as_grey else {}),
            **treatment.record(fit.flags(problem.x_shape, context.prior.card)[0]),
        }
        spreads, mask = None if spread is None else spread[0].cpu().numpy(), damage.tensors.get("mask")
        return RestoredImage(
            result[0].numpy(), residual, details, spreads, None if mask is None else mask.bool().numpy()
        )

    def does_nothing(self) -> bool:
        denoises = self.strength and self.noise != Gaussian(sigma=0) and (self.noise or self._finds_noise())
        return not (self.operator or denoises or self.estimators or set(self.repair) - {"noise"})

    def _finds_noise(self) -> bool:
        return self.noise is None and "noise" in self.repair

    def _examine(
        self, pixels: np.ndarray, stated: Damage, masked: bool, context: WorkerContext
    ) -> tuple[torch.Tensor, Treatment]:
        """The channels to solve, and what is to be done to them."""
        repair = Repair(self.repair, self.strength, self.keep_grain, self.estimators, self.unsure)
        y, operator = torch.from_numpy(pixels), whole_operator(stated)
        observed = stated.tensors["mask"].numpy() if "mask" in stated.tensors else None
        # On the file's scale, estimators would see a picture of 12 bits as nearly black.
        needs_white = self.noise is None or (isinstance(self.noise, Gaussian) and set(self.repair) - {"noise"})
        found = white_level(pixels, observed) if needs_white and operator.linear() else None
        # Deblurring may lift the highlights of a picture that is merely dark far above its brightest sample.
        if found and (found[1] or operator.copies_pixels()):
            noise = self.noise and self.noise.times(np.iinfo(pixels.dtype).max / found[0])
            stated = replace(stated, white=found[0], noise=noise)
        # Only a prior of patches takes grey pictures as they are, and stated grain has a spectrum for each channel.
        takes_grey = context.prior.card.patches and not isinstance(self.noise, Grain)
        if not (takes_grey and shows_the_picture(stated) and is_grey(pixels, observed, stated.white)):
            return y, repair.examine(y, stated, masked)
        # Green is the nearest to the brightness that a codec stored.
        treatment = repair.examine(y[1:2], stated, masked)
        if treatment.denoises() or is_grey(pixels, observed, stated.white, exactly=True):
            return y[1:2], treatment
        # With no noise to remove, channels that differ by rounding must come back as they were.
        if isinstance(noise := treatment.damage.noise, Grain):
            treatment.damage = replace(treatment.damage, noise=Gaussian(sigma=noise.sigma))
        return y, treatment

    def check_size(self, height: int, width: int) -> int:
        """From a file's header: refuse a picture that would be refused once decoded. Gives its result's pixels."""
        check_size(height, width)
        operator = whole_operator(self._stated(None, torch.device("cpu")))
        # Until it is measured, the noise may be none.
        noise, tensors = (
            self.noise or Gaussian(sigma=0),
            {name: torch.tensor(each)[None] for name, each in self.given.items()},
        )
        # Whether there are one or three channels is not known yet. An operator that takes neither is met later.
        for channels in (1, 3):
            with suppress(BadRow):
                y, shape = (
                    torch.empty(()).expand(1, channels, height, width),
                    operator.unknown_shape((channels, height, width)),
                )
                break
        else:
            return height * width
        self._check_limits(Problem(y, operator, noise.times(self.strength), tensors, shape))
        return math.prod(shape[1:])

    def _check(self, problem: Problem, device: torch.device) -> None:
        self._check_limits(problem)
        if not problem.operator.copies_pixels():
            part = windows(problem, self._by_windows(problem))[0].of(problem, device)
            made, has = (list(each.shape[1:]) for each in (part.predict(part.blank()), part.y))
            if made != has:
                raise BadRow(f"the image is {has}, but {problem.operator.kind} makes {made}. Choose another operator.")

    def _by_windows(self, problem: Problem) -> bool:
        return self.solver.is_local() and self.samples == 1 and can_be_cut(problem)

    def _check_limits(self, problem: Problem) -> None:
        noise, pixels = problem.noise.as_gaussian(), math.prod(problem.x_shape[1:])
        # Denoising goes by tiles even without windows, and a picture without damage is only copied.
        plain = (
            noise and problem.operator.copies_pixels() and (self.samples == 1 or not (noise.sigma or problem.tensors))
        )
        if not (self._by_windows(problem) or (plain and isinstance(self.solver, Auto))):
            check_unknown(problem.x_shape, MAX_WHOLE_PIXELS)
        elif self.samples > 1 and pixels > MAX_FLOAT_PIXELS:
            raise BadRow(f"it has {pixels:,} pixels, past the limit of {MAX_FLOAT_PIXELS:,} for samples. Use samples=1")
        if pixels > MAX_PIXELS:
            raise BadRow(
                f"its result would have {pixels:,} pixels, past the limit of {MAX_PIXELS:,}. Cut it into parts"
            )

    def _stated(self, observed: np.ndarray | None, device: torch.device, page: Page | None = None) -> Damage:
        """The job's operator, noise and kernel, with this file's mask and what else it tells of its damage."""
        tensors = {name: torch.tensor(values) for name, values in self.given.items()}
        mask = {} if observed is None else {"mask": torch.from_numpy(observed)}
        damage = Damage(self.operator, tensors | mask, self.noise, device)
        if page is None:
            return damage
        if page.jpeg_steps is not None:
            damage = replace(damage, jpeg_steps=torch.from_numpy(page.jpeg_steps))
        infrared = page.infrared_plane()
        return replace(damage, infrared=None if infrared is None else torch.from_numpy(infrared))
