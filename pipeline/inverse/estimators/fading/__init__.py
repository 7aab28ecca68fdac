"""Faded dyes: finding them, and undoing the loss with a smooth curve for each."""

from pipeline.inverse.estimators.fading.curves import undo_fading
from pipeline.inverse.estimators.fading.finding import find_fading

__all__ = ["find_fading", "undo_fading"]
