"""What the jobs share: their common keys, their output folders and their summaries."""
