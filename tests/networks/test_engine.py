import pytest
import torch
from torch import nn

from pipeline.networks.acceleration.group_norm import FrozenGroupNorm
from pipeline.networks.acceleration.optimise import optimise_for_inference, quickest_type
from pipeline.networks.architectures.presets import PRESETS
from pipeline.networks.prior import Prior, PriorConfig
from tests.networks.models import normal
from tests.support import small_prior

CPU = torch.device("cpu")


def value_and_slope(function, x, *more):
    x = x.clone().requires_grad_()
    value = function(x, *more)
    return value.detach(), torch.autograd.grad(value, x, normal(*value.shape).flip(0).to(value))[0]


@pytest.mark.parametrize(("groups", "shape"), [(4, (2, 8, 3, 5)), (1, (1, 6, 4, 1)), (6, (3, 6, 2, 2))])
def test_the_group_norms_gradient_is_torchs(groups, shape):
    layers = [kind(groups, shape[1]).double().requires_grad_(False) for kind in (nn.GroupNorm, FrozenGroupNorm)]
    for layer in layers:
        layer.weight += torch.linspace(-3, 2, shape[1])
        layer.bias += 1
    x = (normal(*shape).double() + 2).contiguous(memory_format=torch.channels_last)
    assert type(layers[1](x.clone().requires_grad_()).grad_fn).__name__ == "_GroupNormOfInputBackward"
    torch.testing.assert_close(value_and_slope(layers[1], x), value_and_slope(layers[0], x))


@pytest.mark.parametrize(("precision", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.02)])
def test_a_tuned_prior_gives_the_same_image_and_gradient(precision, tolerance):
    x, sigma = normal(2, 3, 8, 12), torch.tensor([0.1, 2.0])
    tuned = optimise_for_inference(small_prior(), CPU, precision)
    ours = value_and_slope(tuned, x, sigma)
    for one, expected in zip(ours, value_and_slope(small_prior(), x, sigma), strict=True):
        assert one.dtype == torch.float32
        assert (one - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("native", [False, True])
def test_a_cpu_takes_bf16_only_with_its_instructions_and_a_network_that_repays_the_casts(native, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    card = PriorConfig(**dict(small_prior().card) | {"network": PRESETS["patch"]})
    assert quickest_type(small_prior().parameter_count(), CPU) == torch.float32
    assert quickest_type(Prior(card, card.build()).parameter_count(), CPU) == (
        torch.bfloat16 if native else torch.float32
    )
