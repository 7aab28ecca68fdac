"""MLflow: runs, their inputs, and registered models."""
