"""Sparse-view CT and parallel MRI of real slices, against total variation and our own DPS."""
