"""The simulator that scripts/train_dust.py learns from."""
