from typing import get_args

import pytest
import torch
from torch import nn

from pipeline.diffusion.denoiser import level, per_row, score
from pipeline.diffusion.losses import ScoreMatching, Weighting
from pipeline.diffusion.prediction import Prediction, c_skip_c_out
from pipeline.diffusion.sde import DDPM, EDM, VE, VP
from tests.diffusion.mixture import Mixture, close, doubles, each_process, normal

STD = 0.4
X0, EPS, RAW = (normal(3, 2, 3, 5, seed=seed) for seed in range(3))
LEVELS = doubles(0.02, 0.7, 30)
each_prediction = pytest.mark.parametrize("prediction", get_args(Prediction))


def as_denoised(prediction, noisy, sigma, raw, data_std=STD):
    skip, out = c_skip_c_out(prediction, per_row(sigma), data_std)
    return skip * noisy + out * raw


def perfect_output(prediction, mu, gamma):
    """What a network that knew x0 and eps would return, by the papers' definitions."""
    sigma = gamma / mu
    total = sigma**2 + STD**2
    return {
        "score": gamma * (-EPS / gamma),
        "noise": EPS,
        "velocity": (EPS - sigma * X0) / (1 + sigma**2).sqrt(),
        "clean": X0,
        "edm": (X0 - STD**2 / total * (X0 + sigma * EPS)) / (sigma * STD / total.sqrt()),
    }[prediction]


@each_prediction
def test_each_prediction_means_what_its_paper_says(prediction):
    t = VP().time(LEVELS)
    raw = perfect_output(prediction, per_row(VP().mu(t)), per_row(VP().gamma(t)))
    close(as_denoised(prediction, X0 + per_row(LEVELS) * EPS, LEVELS, raw), X0)


@each_process
@each_prediction
def test_each_loss_is_its_literal_formula(sde, prediction):
    t = sde.time(LEVELS)
    mu, gamma, g2, sigma = (per_row(column) for column in (sde.mu(t), sde.gamma(t), sde.g2(t), LEVELS))
    x_t, label = mu * X0 + gamma * EPS, torch.tensor([2, 0, 1])

    def network(noisy, sigma, label):
        return RAW + (noisy * per_row(sigma + label)).sin()

    denoised = as_denoised(prediction, x_t / mu, LEVELS, network(x_t / mu, LEVELS, label))
    s = (mu * denoised - x_t) / gamma**2
    formulas = {
        "unweighted": (s + EPS / gamma) ** 2,
        "gamma_squared": (gamma * s + EPS) ** 2,
        "likelihood": g2 * (s + EPS / gamma) ** 2,
        "edm": (sigma**2 + STD**2) / (sigma * STD) ** 2 * (denoised - X0) ** 2,
    }
    for weighting in get_args(Weighting):
        loss = ScoreMatching(sde, weighting, prediction, STD)(network, X0, t, EPS, label)
        close(loss / formulas[weighting].mean(dim=(1, 2, 3)), 1)


def test_the_gamma_squared_loss_of_a_noise_network_is_ddpms():
    loss = ScoreMatching(DDPM(), "gamma_squared", "noise")(lambda *_: RAW, X0, doubles(0.001, 0.4, 1), EPS)
    close(loss, (RAW - EPS).square().mean(dim=(1, 2, 3)))


@each_process
@each_prediction
def test_the_loss_is_accurate_in_float32_at_both_ends_of_time(sde, prediction):
    loss, t = ScoreMatching(sde, "gamma_squared", prediction), doubles(sde.span[0], *sde.span)
    single = loss(lambda *_: RAW.float(), X0.float(), t, EPS.float())
    close(single / loss(lambda *_: RAW, X0, t, EPS), 1, 1e-6)


class Perceptron(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 48), nn.SiLU(), nn.Linear(48, 48), nn.SiLU(), nn.Linear(48, 2))

    def forward(self, noisy, sigma, label=None):
        scaled = noisy.flatten(1) / (sigma[:, None] ** 2 + 0.25).sqrt()
        return self.layers(torch.cat([scaled, sigma.log()[:, None] / 2], dim=1)).reshape(noisy.shape)


@pytest.mark.parametrize(
    ("weighting", "sde", "prediction"),
    [
        ("unweighted", VE(sigma_min=0.2, sigma_max=2), "score"),
        ("gamma_squared", DDPM(), "velocity"),
        ("likelihood", VE(sigma_min=0.1, sigma_max=5), "noise"),
        ("edm", EDM(), "edm"),
    ],
    ids=lambda value: getattr(value, "kind", value),
)
def test_a_small_network_trained_with_each_loss_approaches_the_true_score(weighting, sde, prediction):
    mixture = Mixture([0.6, 0.4], doubles(0.5, 0.5, -0.6, -0.4).reshape(2, 1, 1, 2), [0.2, 0.25])
    generator = torch.Generator().manual_seed(0)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = Perceptron()
    loss, steps, rows = ScoreMatching(sde, weighting, prediction, 0.5), 800, 512
    optimiser = torch.optim.Adam(network.parameters(), fused=True)
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = 0.02 * (1 - step / steps)
        x0 = mixture.draw(rows, generator)[0].float()
        t = sde.training_time(torch.rand(rows, dtype=torch.float64, generator=generator))
        optimiser.zero_grad()
        loss(network, x0, t, torch.randn(x0.shape, generator=generator)).mean().backward()
        optimiser.step()

    def denoiser(noisy, sigma):
        return as_denoised(prediction, noisy, sigma, network(noisy, sigma), 0.5)

    for sigma in (0.3, 0.5, 0.8):
        noisy = (mixture.draw(2000, generator)[0] + sigma * normal(2000, 1, 1, 2)).float()
        true = mixture.score(noisy, sigma)
        error = (score(denoiser, noisy, level(noisy, sigma)) - true).norm() / true.norm()
        assert error < 0.15
