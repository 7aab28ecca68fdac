"""Try several settings of `restore` on a sample of its input, side by side."""

from pipeline.workflows.compare.config import CompareConfig
from pipeline.workflows.compare.job import compare

__all__ = ["CompareConfig", "compare"]
