"""The inputs of jobs: image datasets, archives with their masks, and measurements."""
