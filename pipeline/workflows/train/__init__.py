"""Fit a prior to images, and register it."""

from pipeline.workflows.train.job import TrainConfig, train

__all__ = ["TrainConfig", "train"]
