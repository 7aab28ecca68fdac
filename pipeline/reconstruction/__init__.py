"""Restoring arrays and tensors in the calling process, without Ray or MLflow."""

from pipeline.reconstruction.call import Reconstruction, reconstruct

__all__ = ["Reconstruction", "reconstruct"]
