"""Finding soft focus and camera shake."""

from pipeline.inverse.estimators.blur.finding import find_blur, suggested_sigma, with_faint_noise

__all__ = ["find_blur", "suggested_sigma", "with_faint_noise"]
