"""Priors: their architectures, how they are saved and loaded, and how they are made quick."""
