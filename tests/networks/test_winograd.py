import copy

import pytest
import torch
from torch import nn

from pipeline.networks.acceleration import winograd
from pipeline.networks.acceleration.optimise import optimise_for_inference
from pipeline.networks.architectures.unet import UNetArchitecture
from pipeline.networks.prior import Prior, PriorConfig
from tests.networks.models import normal
from tests.networks.test_engine import CPU, value_and_slope
from tests.support import small_prior


@pytest.mark.parametrize("at_once", [1, 7, 256])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(5, 3, 8, 8), (1, 3, 17, 30), (3, 3, 1, 101), (70, 3, 2, 2), (1, 3, 3, 3)])
def test_the_image_and_the_gradient_are_those_of_a_direct_convolution(shape, bias, at_once, monkeypatch):
    monkeypatch.setattr(winograd, "BLOCKS_AT_ONCE", at_once)
    direct = nn.Conv2d(3, 5, 3, padding=1, bias=bias).double().requires_grad_(False)
    direct.weight.copy_(normal(5, 3, 3, 3))
    quick = copy.deepcopy(direct)
    winograd.WinogradConv2d.take_over(quick)
    x = normal(*shape).double()
    torch.testing.assert_close(
        value_and_slope(lambda x: quick(x).mul_(2), x), value_and_slope(lambda x: 2 * direct(x), x)
    )


@pytest.mark.parametrize("at_once", [1, 7, 256])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(5, 3, 8, 8), (1, 3, 17, 30), (70, 3, 2, 2)])
def test_in_training_the_weights_gradient_is_that_of_a_direct_convolution_too(shape, bias, at_once, monkeypatch):
    monkeypatch.setattr(winograd, "BLOCKS_AT_ONCE", at_once)
    direct, x = nn.Conv2d(3, 5, 3, padding=1, bias=bias).double(), normal(*shape).double().requires_grad_()
    quick = copy.deepcopy(direct)
    quick.__class__ = winograd.TrainedWinogradConv2d
    torch.testing.assert_close(
        *(torch.autograd.grad(each(x).sin().sum(), [x, *each.parameters()]) for each in (quick, direct))
    )


@pytest.mark.parametrize(
    "other", [{"stride": 2}, {"padding": 0}, {"dilation": 2}, {"groups": 2}, {"padding_mode": "circular"}]
)
def test_other_convolutions_are_left_alone(other):
    assert winograd.suits(nn.Conv2d(128, 128, 3, padding=1))
    assert not winograd.suits(nn.Conv2d(128, 128, 3, **{"padding": 1} | other))


def wide_prior():
    card = PriorConfig(
        **dict(small_prior().card) | {"network": UNetArchitecture(widths=(128,), blocks=1, attention=())}
    )
    prior = Prior(card, card.build())
    for weight in prior.parameters():
        weight += 0.02 * normal(*weight.shape)
    return prior


def transformed_bytes(prior):
    return sum(layer.kernels.nbytes for layer in prior.modules() if isinstance(layer, winograd.WinogradConv2d))


def test_a_wide_prior_gives_the_same_image_and_gradient_and_a_broken_row_harms_no_other():
    plain, x, sigma = wide_prior(), normal(3, 3, 12, 14), torch.tensor([0.1, 2.0, 1.0])
    x[2, 0, 0, 0] = torch.nan
    tuned = optimise_for_inference(copy.deepcopy(plain), CPU, torch.float32)
    assert tuned.digest() == plain.digest()
    for ours, expected in zip(value_and_slope(tuned, x, sigma), value_and_slope(plain, x, sigma), strict=True):
        assert 0 < (ours - expected)[:2].norm() < 1e-4 * expected[:2].norm()


def test_kernels_are_transformed_only_in_fp32_and_within_a_quarter_of_the_free_memory():
    needed = transformed_bytes(optimise_for_inference(wide_prior(), CPU, torch.float32))
    assert transformed_bytes(optimise_for_inference(wide_prior(), CPU, torch.float32, 4 * needed)) == needed > 0
    assert transformed_bytes(optimise_for_inference(wide_prior(), CPU, torch.float32, 4 * needed - 1)) == 0
    assert transformed_bytes(optimise_for_inference(wide_prior(), CPU, torch.bfloat16)) == 0
