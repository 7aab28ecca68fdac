"""Estimators of the damage that the user did not state: those of plugins, and the built-in ones listed here."""

from collections.abc import Callable, Collection, Sequence

from torch import Tensor

from pipeline.errors import Refused
from pipeline.inverse.estimators.base import AnyEstimator, Damage, Estimate, Estimator
from pipeline.inverse.estimators.blur import find_blur
from pipeline.inverse.estimators.dust import find_dust
from pipeline.inverse.estimators.noise import find_noise
from pipeline.inverse.windows import to_floats

__all__ = ["ESTIMATORS", "AnyEstimator", "Damage", "Estimate", "Estimator", "estimate", "estimate_with"]

ESTIMATORS: dict[str, Callable[[Tensor, Damage], Estimate | None]] = {
    "dust": find_dust,
    "noise": find_noise,
    "blur": find_blur,
}
"""They run in this order, and each sees what those before it found: dust is not taken for noise, nor noise for detail.

They take a CPU image (C, H, W) in its own depth, which may be far too large to hold as floats, and move the parts that
they need to the device, through `to_floats`. A change to the default one changes results: raise `PLAN_VERSION`.
"""


def estimate(y: Tensor, damage: Damage, kinds: Collection[str] = ("noise",)) -> tuple[Damage, dict[str, float]]:
    """The stated damage of a picture with these kinds added, and the confidence of each estimator that found one."""
    confidences = {}
    for name, estimator in ESTIMATORS.items():
        if name in kinds and (found := estimator(y, damage)):
            damage, confidences[name] = found
    return damage, confidences


def estimate_with(chosen: Sequence[Estimator], y: Tensor, damage: Damage) -> tuple[Damage, dict[str, float]]:
    """As `estimate`, with the estimators of plugins."""
    confidences = {}
    for estimator in chosen:
        if found := estimator(to_floats(y, damage.white), damage):
            if not (isinstance(found, tuple) and len(found) == 2 and isinstance(found[0], Damage)):
                raise Refused(
                    f'the estimator "{estimator.kind}" returns a {type(found).__name__}. '
                    "Return Estimate(damage, confidence), or None."
                )
            damage, confidences[estimator.kind] = found[0], float(found[1])
    return damage, confidences
