"""The jobs that work row by row: restoring, sampling, degrading and scoring."""
