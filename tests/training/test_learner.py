from dataclasses import replace

import diffusers
import numpy as np
import pytest
import safetensors.torch
import torch

from pipeline import load_prior
from pipeline.diffusion.sde import DDPM, EDM, VE, VP, SubVP
from pipeline.networks.prior import storable
from pipeline.training.batch import Batch, rank_range
from pipeline.training.learner import Hyperparameters, Learner
from tests.networks.models import NCSNPP, save_diffusers
from tests.training.learners import batch, learner


def test_three_steps_of_ema_with_a_resume_equal_the_average_worked_out_by_hand():
    current = learner()
    average = current.network.stem.weight.detach().clone()
    for step in (1, 2, 3):
        current.step(batch(step))
        decay = 0.5 ** (1 / (0.05 * step))
        average = decay * average + (1 - decay) * current.network.stem.weight.detach()
        if step == 2:
            saved = [
                safetensors.torch.save(each) for each in (current.state(), storable(current.ema.network.state_dict()))
            ]
            current = learner()
            current.resume(*map(safetensors.torch.load, saved))
    torch.testing.assert_close(current.ema.network.stem.weight, average, atol=1e-7, rtol=0)

    unbroken = learner()
    for step in (1, 2, 3):
        unbroken.step(batch(step))
    torch.testing.assert_close(current.state(), unbroken.state(), atol=0, rtol=0)


@pytest.mark.parametrize("sde", [VP(), SubVP(), VE(), DDPM(), EDM()], ids=lambda sde: sde.kind)
@pytest.mark.parametrize(
    ("loss", "prediction"),
    [("unweighted", "score"), ("gamma_squared", "noise"), ("likelihood", "velocity"), ("edm", "clean"), ("edm", "edm")],
)
def test_every_process_trains_with_every_loss_and_prediction(sde, loss, prediction):
    current = learner(sde, loss, prediction)
    assert all(current.step(batch(step)).isfinite() for step in (1, 2))
    assert 0 < current.network.head.weight.abs().max() < 1


def test_mixed_precision_gives_nearly_the_same_loss():
    exact, mixed = (learner(precision=precision) for precision in (torch.float32, torch.bfloat16))
    for step in (1, 2, 3):
        torch.testing.assert_close(mixed.step(batch(step)), exact.step(batch(step)), rtol=0.05, atol=0)


def test_times_cover_every_stratum_and_each_step_has_its_own_noise():
    current = learner()
    (t, eps, _), (_, other, _) = current.noise(batch(1)), current.noise(batch(2))
    assert (t.sort().values * 8).floor().tolist() == list(range(8))
    assert not torch.allclose(eps, other)


def test_the_rate_warms_up_holds_and_falls():
    hyperparameters = Hyperparameters(
        learner().hyperparameters.card, "edm", steps=1000, batch_size=8, learning_rate=1, seed=0
    )
    assert [hyperparameters.rate(step) for step in (1, 50, 500, 751, 1000)] == [0.02, 1, 1, 0.5, 0.002]


def test_an_example_has_the_same_noise_however_the_step_is_divided():
    whole = learner()
    whole.hyperparameters = replace(whole.hyperparameters, batch_size=50)
    images = np.zeros((50, 3, 8, 8), np.uint8)
    expected = whole.noise(Batch(1, 0, images, None))
    whole._workers = 3
    parts = [whole.noise(Batch(1, rank, images[rank_range(50, rank, 3)], None)) for rank in range(3)]
    torch.testing.assert_close([torch.cat(each) for each in zip(*parts, strict=True)], list(expected), atol=0, rtol=0)
    assert len(expected[1].flatten(1).unique(dim=0)) == 50


def test_the_loss_scale_of_fp16_comes_back():
    first, second = (learner(precision=torch.float16) for _ in range(2))
    first.set_loss_scale(8)
    first.step(batch(1))
    second.resume(first.state(), first.ema.network.state_dict())
    assert second._scaler.state_dict() == first._scaler.state_dict()
    assert second._scaler.get_scale() == 8


@pytest.mark.parametrize("at_once", [1, 3])
def test_passes_of_a_few_examples_add_up_to_the_step_of_all(at_once):
    whole, parts, sizes = learner(), learner(), []
    parts.micro_batch_size = at_once
    parts.network.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    for step in (1, 2, 3):
        torch.testing.assert_close(parts.step(batch(step)), whole.step(batch(step)))
    torch.testing.assert_close(parts.network.state_dict(), whole.network.state_dict(), atol=2e-4, rtol=0)
    assert max(sizes) == at_once


def test_more_memory_holds_more_examples():
    current = learner()
    assert current.examples_that_fit(0) == 1
    assert current.examples_that_fit(2 * 10**9) == pytest.approx(2 * current.examples_that_fit(10**9), rel=0.01)


@pytest.mark.parametrize("layer", [0, 1], ids=["adam", "muon"])
@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_an_overflow_of_fp16_in_one_optimisers_gradient_skips_the_whole_step(layer, fault):
    current = learner(precision=torch.float16)
    current.set_loss_scale(8)
    current.step(batch(1))
    before = {name: each.clone() for name, each in current.network.state_dict().items()}
    current._optimisers[layer].param_groups[0]["params"][-1].register_hook(lambda gradient: gradient + fault)
    current.step(batch(2))
    torch.testing.assert_close(current.network.state_dict(), before, atol=0, rtol=0)
    assert current._scaler.get_scale() == 4


@pytest.mark.parametrize("frozen_layer", [False, True])
def test_a_foreign_prior_is_trained_further_and_resumes(tmp_path, frozen_layer):
    save_diffusers(tmp_path, *[diffusers.ScoreSdeVeScheduler()] * frozen_layer, **NCSNPP if frozen_layer else {})
    prior = load_prior(tmp_path)
    first, second = (
        Learner(Hyperparameters(prior.card, "gamma_squared", 6, 8, 1e-3, 0), torch.device("cpu"), torch.float32)
        for _ in "ab"
    )
    first.begin_with(prior.network.state_dict())
    first.step(batch(1))
    second.resume(first.state(), first.ema.network.state_dict())
    assert first.step(batch(2)) == second.step(batch(2))
    torch.testing.assert_close(second.state(), first.state(), atol=0, rtol=0)
    moved = max(
        (each - prior.network.state_dict()[name]).abs().max() for name, each in first.network.state_dict().items()
    )
    assert 0 < moved < 0.05
