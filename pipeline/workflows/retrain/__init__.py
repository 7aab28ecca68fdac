"""Train a challenger from the champion, and promote it if it is better."""

from pipeline.workflows.retrain.job import RetrainConfig, retrain

__all__ = ["RetrainConfig", "retrain"]
