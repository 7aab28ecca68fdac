"""The benchmarks of `make gpu-check` still run. Only a GPU gives their figures a meaning."""

import re

import pytest
import torch

from benchmarks.gpu import speed


@pytest.mark.parametrize("part", [speed.training, speed.restoration])
def test_a_benchmark_reports_a_ratio(part):
    found, _ = part(torch.device("cpu"), torch.float32, tiny=True)
    assert float(re.match(r"([\d.]+)×", found)[1]) > 0
    assert part is speed.training or re.search(r"[+-]0\.000 dB", found)
