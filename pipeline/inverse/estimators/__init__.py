"""Estimators of the damage that the user did not state. To add one, write it in a file here and list it below."""

from torch import Tensor

from pipeline.inverse.estimators.base import Damage, Estimator
from pipeline.inverse.estimators.noise import find_noise

ESTIMATORS: dict[str, Estimator] = {"noise": find_noise}
"""They run in this order, and each sees what those before it found. A new one changes results: raise `PLAN_VERSION`."""


def estimate(y: Tensor, damage: Damage) -> tuple[Damage, dict[str, float]]:
    """The stated damage of a picture with the estimates added, and the confidence of each estimator that ran."""
    confidences = {}
    for name, estimator in ESTIMATORS.items():
        if found := estimator(y, damage):
            damage, confidences[name] = found
    return damage, confidences
