"""Training on a GPU."""

import numpy as np
import pytest
import safetensors.torch
import torch

from pipeline.diagnostics.trial import TOLERANCES, restored_images, training_losses
from pipeline.networks.architectures.presets import PRESETS
from pipeline.networks.prior import storable
from tests.gpu.checks import never_waiting
from tests.training.learners import PROFILED, batch, learner

PRECISIONS = pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16, torch.float16], ids=str)


@pytest.mark.parametrize("keys", [{}, {"network": PRESETS["patch"]}, PROFILED], ids=["unet", "patch", "photo"])
def test_steps_with_the_same_noise_give_the_cpus_losses_and_weights(cuda, keys):
    on_gpu, on_cpu = learner(device=cuda, **keys), learner(**keys)
    on_gpu.generator, on_gpu.micro_batch_size = torch.Generator(), 3
    for step in (1, 2, 3):
        torch.testing.assert_close(on_gpu.step(batch(step)).cpu(), on_cpu.step(batch(step)), rtol=1e-3, atol=0)
    # A step moves a weight by up to 0.01, and Adam's follows the sign of even a gradient that is all rounding.
    moved = [(each - on_cpu.state()[name]).flatten() for name, each in on_gpu.state().items() if "weights/" in name]
    assert torch.cat(moved).abs().mean() < 1e-4


@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16], ids=str)
def test_mixed_precision_gives_nearly_the_same_loss(cuda, precision):
    exact, mixed = (learner(device=cuda, precision=each) for each in (torch.float32, precision))
    mixed.set_loss_scale(8)
    for step in (1, 2, 3):
        torch.testing.assert_close(mixed.step(batch(step)).cpu(), exact.step(batch(step)).cpu(), rtol=0.05, atol=0)


@PRECISIONS
@pytest.mark.parametrize("keys", [{}, PROFILED], ids=["unet", "photo"])
def test_a_step_never_waits_for_the_gpu(cuda, precision, keys):
    current = learner(device=cuda, precision=precision, **keys)
    current.step(batch(1))
    with never_waiting():
        loss = current.step(batch(2))
    assert loss.is_cuda


@PRECISIONS
def test_a_resumed_run_goes_on_as_the_unbroken_one(cuda, precision):
    first, second = (learner(device=cuda, precision=precision) for _ in range(2))
    first.set_loss_scale(8)
    first.step(batch(1))
    saved = (first.state(), storable(first.ema.network.state_dict()))
    second.resume(*(safetensors.torch.load(safetensors.torch.save(each)) for each in saved))
    assert second._scaler.state_dict() == first._scaler.state_dict()
    for step in (2, 3):
        assert second.step(batch(step)).item() == pytest.approx(first.step(batch(step)).item(), rel=1e-3)


def test_an_overflow_of_fp16_skips_the_step_of_both_optimisers(cuda):
    current = learner(device=cuda, precision=torch.float16)
    current.set_loss_scale(8)
    current.step(batch(1))
    before = {name: each.clone() for name, each in current.state().items() if not name.startswith("scaler/")}
    current.network.head.weight.register_hook(lambda gradient: gradient + torch.inf)
    current.step(batch(2))
    torch.testing.assert_close({name: current.state()[name] for name in before}, before, atol=0, rtol=0)
    assert current._scaler.get_scale() == 4


def test_the_examples_that_fit_are_measured_on_the_gpu(cuda):
    current = learner(device=cuda, precision=torch.bfloat16)
    assert current.examples_that_fit(2 * 10**9) == pytest.approx(2 * current.examples_that_fit(10**9), rel=0.01)


@PRECISIONS
def test_the_doctors_trials_are_within_their_tolerances(cuda, precision):
    cpu, tolerance = torch.device("cpu"), TOLERANCES[precision]
    losses = training_losses(cuda, precision)
    np.testing.assert_allclose(losses, training_losses(cpu, torch.float32), rtol=tolerance.loss)
    difference = restored_images(cuda, precision) - restored_images(cpu, torch.float32)
    assert np.sqrt(np.mean(difference**2)) < tolerance.pixels
