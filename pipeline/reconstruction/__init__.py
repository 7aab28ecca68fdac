"""Restoring arrays and tensors in the calling process, without Ray or MLflow."""

from pipeline.reconstruction.call import reconstruct
from pipeline.reconstruction.solving import Reconstruction

__all__ = ["Reconstruction", "reconstruct"]
