import pytest
import torch

from pipeline.training.ema import EMA, ema_decay
from tests.networks.models import normal, own_prior


def test_tiny_has_under_half_a_million_parameters():
    assert sum(weight.numel() for weight in own_prior("tiny").parameters()) < 500_000


@pytest.mark.parametrize("preset", ["tiny", "patch"])
@pytest.mark.parametrize("shape", [(3, 33, 47), (3, 16, 24), (1, 28, 28), (3, 1, 1), (1, 1, 9)])
def test_output_has_the_size_and_channels_of_the_input(preset, shape):
    raw = own_prior(preset, channels=shape[0]).network(normal(1, *shape), torch.ones(1))
    assert raw.shape == (1, *shape)
    assert raw.isfinite().all()
    assert raw.abs().min() > 0


def test_a_pixel_of_the_patch_network_depends_on_its_surroundings_only():
    prior, x = own_prior("patch"), normal(1, 3, 8, 128)
    changed = x.clone()
    changed[..., 0] += 1
    difference = (prior(x, torch.ones(1)) - prior(changed, torch.ones(1))).abs()
    assert difference[..., :8].min() > 0
    assert difference[..., 64:].max() == 0


def test_each_class_and_no_class_give_different_estimates():
    prior, x = own_prior(classes=("cat", "dog")), normal(1, 3, 8, 8)
    estimates = [prior(x, torch.ones(1), label) for label in (torch.tensor([0]), torch.tensor([1]), None)]
    assert torch.pdist(torch.cat(estimates).flatten(1)).min() > 0.01


def test_three_steps_of_ema_equal_the_average_by_hand():
    network = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(network.weight, 1)
    ema = EMA(network)
    for weight, decay in [(3, 0.5), (6, 0.75), (-7, 0.9)]:
        torch.nn.init.constant_(network.weight, weight)
        ema.update(decay)
    assert ema.network.weight.item() == pytest.approx(0.9 * (0.75 * (0.5 * 1 + 0.5 * 3) + 0.25 * 6) + 0.1 * -7)
    assert network.weight.item() == -7


@pytest.mark.parametrize(("step", "half_life_in_steps"), [(200, 10), (10_000_000, 5000)])
def test_ema_half_life_is_a_twentieth_of_the_run_up_to_half_a_million_images(step, half_life_in_steps):
    assert ema_decay(step, batch_size=100) ** half_life_in_steps == pytest.approx(0.5)
