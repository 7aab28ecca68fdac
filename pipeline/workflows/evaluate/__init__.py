"""Score a prior on held-out images."""

from pipeline.workflows.evaluate.job import EvaluateConfig, evaluate

__all__ = ["EvaluateConfig", "evaluate"]
