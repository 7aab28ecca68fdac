"""Estimators of the damage that the user did not state."""
