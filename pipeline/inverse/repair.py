"""Finding a picture's damage unaided, and what is done to the solver's result afterwards.

Dyes fade, the lens blurs, grain comes on top and dust lies over all, but fading changes each pixel alone. So dust,
noise and blur make one inverse problem, and the curves against fading come last, where they amplify no grain.
"""

import re
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from pydantic import BeforeValidator
from torch import Tensor

from pipeline.diffusion.randomness import row_generator
from pipeline.errors import BadRow
from pipeline.inverse.assembly import whole_operator
from pipeline.inverse.diagnostics import DAMAGE_LEFT, DETAIL_AT_RISK, POOR_FIT
from pipeline.inverse.estimators import Damage, Estimator, estimate, estimate_with
from pipeline.inverse.estimators.base import Finding
from pipeline.inverse.estimators.blur import suggested_sigma, with_faint_noise
from pipeline.inverse.estimators.dust.grain import add_grain_to_fills
from pipeline.inverse.estimators.fading import find_fading, undo_fading
from pipeline.inverse.noise import Gaussian, Noise
from pipeline.inverse.operators import Blur, Chain, Downsample, Mask
from pipeline.inverse.problem import Problem
from pipeline.units import UNIT, ValueRange

KINDS = ("noise", "dust", "blur", "fading")
NO_NOISE = Gaussian(sigma=0)
_BRIGHTEST = 1.5
_HEAVY_GRAIN = 8
"""In levels of 255."""


def _listed(value: Any) -> Any:
    """A list, as people also type it in a spreadsheet's cell, or all, or none."""
    if not isinstance(value, str | list | tuple | set):
        return value
    words = set(re.findall(r"[^\s,;+]+", (value if isinstance(value, str) else " ".join(map(str, value))).lower()))
    if words in ({"all"}, {"none"}):
        return KINDS if "all" in words else ()
    for word in sorted(words - set(KINDS)):
        raise ValueError(
            f'"{word:.40}" is not a kind of damage here. Give a list from {", ".join(KINDS)}, or all, or none. '
            "Grain counts as noise, scratches as dust, and camera shake as blur"
        )
    return tuple(each for each in KINDS if each in words)


Kinds = Annotated[tuple[Literal["noise", "dust", "blur", "fading"], ...], BeforeValidator(_listed)]
Unsure = Annotated[
    Literal["leave", "repair"], BeforeValidator(lambda word: word.strip().lower() if isinstance(word, str) else word)
]


@dataclass
class Treatment:
    """What is to be done to one picture, and the record of it."""

    y: Tensor
    kinds: tuple[str, ...]
    damage: Damage
    confidences: dict[str, float] = field(default_factory=dict)
    strength: float = 1.0
    grain_kept: float = 0.0
    """The share of the removed noise that is put back."""

    @property
    def noise(self) -> Noise:
        """As the solver is to take it."""
        return (self.damage.noise or NO_NOISE).times(self.strength)

    def denoises(self) -> bool:
        return bool(self.strength) and self.damage.noise != NO_NOISE and self.grain_kept < 1

    def with_grain(self, problem: Problem, x: Tensor) -> Tensor:
        """The solver's result for the picture, or a window of it, with the grain that is to be kept.

        The grain is what the result leaves unexplained of the measurement, so a blur's repair does not sharpen it.
        """
        if not self.grain_kept:
            return x
        if self.grain_kept == 1 and problem.operator.copies_pixels():
            return torch.where(problem.observed, problem.y, x)
        grain = problem.misfit(x)
        if grain.shape[2:] != x.shape[2:]:
            grain = F.interpolate(grain, x.shape[2:], mode="bicubic")
        return x + self.grain_kept * grain

    def finish(self, picture: Tensor, seed: int, row_id: str | int) -> None:
        """The last steps, in place on the whole result (C, H, W), which is on the CPU and in its own depth."""
        observed = self.damage.tensors.get("mask")
        if ("dust" in self.kinds or self.grain_kept) and observed is not None:
            if (factor := picture.shape[1] // len(observed)) > 1:
                observed = observed.repeat_interleave(factor, dim=0).repeat_interleave(factor, dim=1)
            if observed.shape == picture.shape[1:]:
                grain_seed = int(row_generator(seed, row_id, "grain").integers(2**31))
                add_grain_to_fills(picture, observed.bool(), self.damage.white, grain_seed)
        # The estimator learnt from scans with fine grain. It misses fading under heavy grain, and with none at all.
        noise = self.damage.findings.get("noise")
        heavy = noise is not None and noise.measures.get("levels", 0) >= _HEAVY_GRAIN
        if "fading" in self.kinds and (found := find_fading(picture if heavy else self.y, self.damage)):
            self.damage, self.confidences["fading"] = found
            undo_fading(picture, self.damage.findings["fading"], self.damage.white)

    def finished(self, problem: Problem, x: Tensor, seed: int, row_id: str | int) -> Tensor:
        """Both of those steps, for a result (C, H, W) that was solved in one piece, on the problem's device."""
        picture = self.with_grain(problem, x[None].to(problem.y.device))[0].to("cpu", copy=True)
        self.finish(picture, seed, row_id)
        return picture.to(x.device)

    def record(self, flags: list[str]) -> dict[str, Any]:
        """For `details`, with the solver's own flags."""
        found = dict(self.damage.findings)
        if "noise" in found and not self.denoises():
            found["noise"] = replace(found["noise"], risk=None)
        if self.grain_kept == 1 and whole_operator(self.damage).copies_pixels():
            # Every observed pixel was put back, however far the solver had moved it.
            flags = [flag for flag in flags if flag != POOR_FIT]
        left, risky = any(each.left for each in found.values()), any(each.risk for each in found.values())
        sigma = suggested_sigma(self.y, self.damage) if POOR_FIT in flags and self._states_soft_focus() else None
        return {
            **({"confidence": self.confidences} if self.confidences else {}),
            **({"found": {kind: _record(finding) for kind, finding in found.items()}} if found else {}),
            **({"grain_kept": self.grain_kept} if self.grain_kept and self.noise != NO_NOISE else {}),
            **({} if sigma is None else {"suggested_sigma": sigma}),
            "flags": flags + [DAMAGE_LEFT] * left + [DETAIL_AT_RISK] * risky,
        }

    def _states_soft_focus(self) -> bool:
        steps = getattr(self.damage.operator, "operators", (self.damage.operator,))
        return len(self.y) in (1, 3) and any(isinstance(each, Blur) and each.sigma for each in steps)


def _record(finding: Finding) -> dict[str, Any]:
    reasons = {name: reason for name in ("left", "risk") if (reason := getattr(finding, name))}
    return {"words": finding.words, **reasons, **finding.measures}


@dataclass(frozen=True)
class Repair:
    """What the user asked for."""

    kinds: tuple[str, ...] = ("noise",)
    strength: float = 1.0
    keep_grain: float = 0.0
    estimators: tuple[Estimator, ...] = ()
    """Those of plugins. They come first, so the built-in ones find only what they leave open."""
    unsure: Unsure = "leave"

    def is_default(self) -> bool:
        return self.kinds == ("noise",) and not self.keep_grain

    def check_uncertainty(self, interval: float | None, keep_draws: bool) -> None:
        if not self.is_default() and (interval or keep_draws):
            raise ValueError(
                "interval and keep_draws describe the solver's draws, which repair and keep_grain change afterwards. "
                "State the damage instead, or leave them out"
            )

    def examine_row(self, y: Tensor, stated: Damage, units: ValueRange) -> Treatment:
        """As `examine`, for a measurement of floats, which need not be a picture at all."""
        if units != UNIT:
            raise BadRow(f"repair needs pictures on [0, 1], but this prior's range is {units}. Leave it out.")
        mask = stated.tensors.get("mask")
        if y.ndim not in (2, 3) or y.shape[:-2] not in ((), (1,), (3,)) or not shows_the_picture(stated):
            raise BadRow(
                f"repair and keep_grain need a grey or RGB picture that is at most blurred, shrunk or masked, but y is "
                f"{list(y.shape)}, from the operator {whole_operator(stated).kind}. Leave them out."
            )
        if mask is not None and mask.shape != y.shape[-2:]:
            raise BadRow(f"repair and keep_grain need one mask of {list(y.shape[-2:])}, not {list(mask.shape)}.")
        picture = y.reshape(-1, *y.shape[-2:]).cpu().nan_to_num(0, 0, 0)
        if float(picture.median().abs()) > _BRIGHTEST:
            raise BadRow(f"y reaches {float(picture.abs().max()):g}, but repair needs a picture on [0, 1]. Scale it.")
        return self.examine(picture, stated, mask is not None)

    def examine(self, y: Tensor, stated: Damage, masked: bool = False) -> Treatment:
        """`y` is (C, H, W) on the CPU, in its own depth. It is `masked` if a person gave a mask, even a blank one."""
        stated = replace(stated, repairs_unsure=self.unsure == "repair")
        damage, confidences = estimate_with(self.estimators, y, stated)
        keeps_noise = "noise" not in self.kinds and damage.noise is None
        wanted = set(self.kinds) - ({"dust"} if masked else set())
        # No blur can be undone without knowing the noise, even where that is to stay.
        if "blur" in wanted or not whole_operator(damage).copies_pixels():
            wanted.add("noise")
        damage, own = _estimated(y, damage, wanted)
        treatment = Treatment(y, self.kinds, damage, confidences | own, self.strength, self.keep_grain)
        if keeps_noise:
            treatment.confidences.pop("noise", None)
            findings = {kind: each for kind, each in damage.findings.items() if kind != "noise"}
            noise = NO_NOISE if whole_operator(damage).copies_pixels() else damage.noise
            damage = replace(damage, noise=noise, findings=findings)
            return replace(treatment, damage=damage, strength=1.0, grain_kept=1.0 if shows_the_picture(damage) else 0.0)
        if self.strength < 1 and "blur" in damage.findings and not damage.findings["blur"].left:
            # With too low a noise level, deblurring would amplify the grain that was to be left as it is.
            return replace(treatment, strength=1.0, grain_kept=1 - self.strength * (1 - self.keep_grain))
        return treatment if shows_the_picture(damage) else replace(treatment, grain_kept=0.0)


def _estimated(y: Tensor, stated: Damage, kinds: set[str]) -> tuple[Damage, dict[str, float]]:
    """Asking for a larger picture states nothing of its blur, which is then found in the pixels that it has."""
    damage, confidences = estimate(y, stated, kinds)
    if stated.noise is None and "blur" not in damage.findings:
        damage = with_faint_noise(y, damage)
    if "blur" not in kinds or not isinstance(shrinking := damage.operator, Downsample):
        return damage, confidences
    damage, own = estimate(y, replace(damage, operator=None), {"blur"})
    operator = Chain(operators=(shrinking, damage.operator)) if damage.operator else shrinking
    return replace(damage, operator=operator), confidences | own


def shows_the_picture(damage: Damage) -> bool:
    """Whether the measurement shows what the result does, place for place and in every channel alike."""
    operator, zero = whole_operator(damage), torch.zeros(1)
    steps = operator.operators if isinstance(operator, Chain) else (operator,)
    tensors = {name: values[None] for name, values in damage.tensors.items()}
    return operator.copies_pixels() or all(
        isinstance(each, Blur) or each.frequency_response(tensors, zero, zero) is not None
        for each in (steps[:-1] if type(steps[-1]) is Mask else steps)
    )
