"""The CUDA tests and the GPU benchmarks, as one table."""
