"""Training on real noise, holes and blur, and the other settings that change what a run learns from."""

import numpy as np
import pytest
import torch
from pydantic import ValidationError

from pipeline import TrainConfig, load_prior
from pipeline.diffusion.noise_profile import BINS, NoiseMix, NoiseProfile, binned
from pipeline.inverse.spectrum import dct, natural_spectrum
from pipeline.networks.prior import storable
from pipeline.training import degradations
from pipeline.training.augmentation import Augmentation
from pipeline.training.ema import ema_decay
from pipeline.workflows.train.recipe import run_settings
from tests.support import crop, photograph, small_prior
from tests.training.learners import PROFILED, batch, learner

X = torch.tensor(photograph(32, 32)).permute(2, 0, 1)[None] / 127.5 - 1


def generators(count):
    return map(np.random.default_rng, range(count))


def test_real_noise_has_about_the_level_and_the_spectrum_that_the_network_is_told():
    ratios, slopes = [], []
    for random in generators(60):
        noisy, sigma, profile = degradations.real_noise(0.3 * X, 0.15, random)
        found, told = binned(dct(noisy - 0.3 * X).square())[0, 0], sigma**2 * profile.spectrum[0, 0]
        ratios.append((found.mean() / told.mean()).log())
        slopes.append([(each[:8, :8].mean() / each[8:, 8:].mean()).log() for each in (found, told)])
    assert abs(np.mean(ratios)) < 0.1
    assert np.std(ratios) < 0.35
    assert np.corrcoef(np.transpose(slopes))[0, 1] > 0.9
    assert np.ptp(slopes) > 5, "both white and coarse noise are drawn"


def test_nothing_that_the_network_is_given_depends_on_the_image_under_a_hole():
    for seed in range(20):
        first = degradations.with_holes(X, 0.1, np.random.default_rng(seed))
        if first.profile.spectrum is None:
            second = degradations.with_holes(X * (1 - first.profile.holes), 0.1, np.random.default_rng(seed))
            assert torch.equal(first.noisy, second.noisy)
            assert not torch.equal(first.noisy, X)


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 5, 5), (3, 1, 1), (3, 4, 4)])
@pytest.mark.parametrize("flat", [None, -1, 1])
def test_every_kind_of_damage_is_finite_on_any_image(shape, flat):
    x = X[:, : shape[0], : shape[1], : shape[2]]
    x = x if flat is None else torch.full_like(x, flat)
    mix, spectrum = NoiseMix(real=0.3, holes=0.3, blur=0.3), natural_spectrum(shape[0])
    for random in generators(25):
        if row := degradations.degrade(x, random.lognormal(-2, 3), mix, spectrum, random):
            assert (row.noisy.shape, row.sigma > 0) == (x.shape, True)
            assert all(each.isfinite().all() for each in (row.noisy, *row.profile) if each is not None)


def test_the_profile_of_white_noise_changes_nothing_and_a_prior_that_knows_none_refuses_one():
    prior, sigma, spectrum = load_prior("builtin:photo"), torch.tensor([0.2]), torch.ones(1, 3, BINS, BINS)
    white = NoiseProfile(spectrum, 0 * spectrum, torch.ones_like(X[:, :1]), 0 * X[:, :1], 0 * X)
    torch.testing.assert_close(prior(X, sigma, None, white), prior(X, sigma), atol=1e-5, rtol=0)
    with pytest.raises(ValueError, match="white noise alone"):
        small_prior()(X, sigma, None, white)


def test_noise_that_varies_by_place_is_removed_better_where_its_level_is_told():
    level = torch.where(torch.arange(32) < 16, 0.3, 1.38).expand(1, 1, 32, 32)
    prior, sigma = load_prior("builtin:photo"), torch.tensor([0.15])
    noisy = X + sigma * level * torch.randn(X.shape, generator=torch.Generator().manual_seed(0))
    told, even = ((prior(noisy, sigma, None, each) - X).square().mean() for each in (NoiseProfile(level=level), None))
    assert told < 0.8 * even


@pytest.mark.parametrize("keys", [PROFILED, {"dropout": 0.3}], ids=["noise", "dropout"])
def test_a_resumed_run_goes_on_exactly_and_the_setting_changes_what_is_learned(keys):
    first, second, plain = learner(**keys), learner(**keys), learner(network=keys.get("network"))
    for step in (1, 2, 3):
        first.step(batch(step))
        plain.step(batch(step))
    second.resume(
        {name: each.clone() for name, each in first.state().items()}, storable(first.ema.network.state_dict())
    )
    assert first.step(batch(4)) == second.step(batch(4)) != plain.step(batch(4))
    assert not any(each.training for each in first.ema.network.modules())


def test_micro_batches_add_up_to_the_same_loss():
    whole, parts = learner(**PROFILED), learner(**PROFILED)
    parts.micro_batch_size = 3
    torch.testing.assert_close(parts.step(batch(1)), whole.step(batch(1)))


def test_the_average_forgets_half_in_its_half_life():
    assert ema_decay(10**6, 10, 400) ** 40 == pytest.approx(0.5)


@pytest.mark.parametrize(("flips", "count"), [("none", 1), ("horizontal", 2), ("all", 8)])
def test_flips(flips, count):
    assert len({Augmentation(flips=flips).changed(crop(3), each).tobytes() for each in generators(60)}) == count


def test_half_of_the_patches_are_enlarged_by_the_factor_and_a_share_is_grey():
    ramp, doubled = np.tile(np.arange(100, dtype=np.float32) / 100, (1, 100, 1)), Augmentation(scale=(2, 2))
    steps = [np.diff(doubled.patch(ramp, 16, np.array([0.5, 0.5]), each)).mean() for each in generators(100)]
    values, counts = np.unique(np.round(steps, 4), return_counts=True)
    assert (values.tolist(), counts.min() > 35) == (pytest.approx([0.005, 0.01]), True)
    changed = [Augmentation(grey=0.3, colour=True).changed(crop(3), each) for each in generators(100)]
    assert 20 < sum(not np.ptp(each, axis=0).any() for each in changed) < 40


def config(**keys):
    return TrainConfig(input="a", name="a", **keys)


def test_widths_and_blocks_replace_the_presets():
    network = config(network={"preset": "tiny", "widths": [8, 24, 40], "blocks": 3}).network.architecture()
    assert (network.kind, network.widths, network.blocks, network.attention) == ("unet", (8, 24, 40), 3, (2,))


def test_a_run_is_named_by_the_later_keys_only_where_they_are_used():
    assert run_settings(config(dropout=0, noise={"real": 0})) == run_settings(config())
    assert (run_settings(config())["network"], "augment" in run_settings(config())) == ({"preset": "small"}, False)
    used = {"dropout": 0.1, "ema_half_life": 9, "augment": {"flips": "all"}, "noise": {"real": 0.5}}
    assert run_settings(config(**used)).items() >= used.items()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"noise": {"real": 0.5}, "network": {"preset": "small"}}, "Use network.preset=photo"),
        ({"noise": {"real": 0.6, "blur": 0.4}}, "add up to 1"),
        ({"augment": {"scale": [0.5, 2]}}, "Add patches=true"),
        ({"augment": {"scale": [2, 0.5]}, "patches": True}, "the lower factor first"),
        ({"network": {"widths": [30]}}, "multiples of 8"),
    ],
)
def test_settings_that_cannot_work_are_refused(keys, message):
    with pytest.raises(ValidationError, match=message):
        config(**keys)


def test_without_a_profile_every_weight_still_gets_the_gradient_that_distributed_training_waits_for():
    network = learner(network=PROFILED["network"]).network
    network(X, torch.ones(1), torch.zeros(1).long()).sum().backward()
    assert [name for name, each in network.named_parameters() if each.grad is None] == []
