"""The estimator of blur computes on the device, and hands back a kernel on the CPU."""

import pytest
import torch

from pipeline.inverse.estimators.blur import shake
from tests.inverse.test_blur_estimator import SHAKEN, SOFT, found


@pytest.mark.parametrize("picture", [SOFT, SHAKEN], ids=["soft", "shaken"])
def test_the_device_finds_the_blur_that_the_cpu_does(picture, cuda, monkeypatch):
    # Each operation of the simulated device is slow.
    monkeypatch.setattr(shake, "_SEARCHES", shake._SEARCHES[:1] * 2)
    monkeypatch.setattr(shake, "_ROUNDS", 2)
    part, mask = picture[30:170, 30:170], torch.ones(140, 140, dtype=torch.bool)
    mask[5, 5] = False
    here, there = (found(part, tensors={"mask": mask}, device=each) for each in (torch.device("cpu"), cuda))
    assert there.tensors["kernel"].is_cpu
    assert there.tensors["kernel"].max().item() == pytest.approx(here.tensors["kernel"].max().item(), rel=0.1)
