"""The estimator of dust, hairs, scratches and cracks, and grain for their fills."""

from pipeline.inverse.estimators.dust.find import find_dust
from pipeline.inverse.estimators.dust.grain import add_grain_to_fills

__all__ = ["add_grain_to_fills", "find_dust"]
