"""`auto` on other linear tasks and noise levels, against plain spectral conditioning with the data's true spectrum."""

import torch

from benchmarks.restore.baselines import BATCH, mean_psnr
from benchmarks.restore.quality import restored
from benchmarks.restore.tasks import images, measure
from pipeline.diffusion.denoiser import level, to_model_range, to_unit_range
from pipeline.diffusion.randomness import RowNoise
from pipeline.inverse.noise import Gaussian
from pipeline.inverse.solvers import Auto
from pipeline.inverse.solvers.conditioning import gaussian_posterior_mean
from pipeline.inverse.spectrum import bounded, dct

TASKS = {
    "denoising 0.1": ("identity", 0.1),
    "denoising 0.005": ("identity", 0.005),
    "bicubic ×2, no noise": ("downsample", 0),
    "bicubic ×4, noise 0.05": ({"kind": "downsample", "factor": 4}, 0.05),
    "blur 0.5, no noise": ({"kind": "blur", "sigma": 0.5}, 0),
    "blur 3, noise 0.2": ({"kind": "blur", "sigma": 3}, 0.2),
    "motion blur, noise 0.01": ("motion_blur", 0.01),
    "motion blur, no noise": ("motion_blur", 0),
    "10% missing, no noise": ({"kind": "random_mask", "missing": 0.1}, 0),
    "10% missing, noise 0.03": ({"kind": "random_mask", "missing": 0.1}, 0.03),
    "90% missing, no noise": ({"kind": "random_mask", "missing": 0.9}, 0),
    "a small box, noise 0.1": ({"kind": "box_mask", "side": 0.3}, 0.1),
    "grey, noise 0.01": ("greyscale", 0.01),
}


@torch.no_grad()
def spectral_conditioning(prior, problem, power, noise):
    # As in `auto`, the start's power is bounded, or the bound on the condition number would count y for too little.
    x = gaussian_posterior_mean(problem, problem.blank(), bounded(power, 50))
    for sigma in (torch.linspace(1, 0.03 ** (1 / 7), 8) ** 7).tolist():
        x = gaussian_posterior_mean(
            problem, prior(x + sigma * noise(x), level(x, sigma)), 1 / (1 / power + 1 / sigma**2)
        )
    return to_unit_range(x)


def beyond_the_table(data, prior):
    power = dct(to_model_range(images(data, "train")[1])).square().mean(dim=0)
    for name, (operator, sigma) in TASKS.items():
        ids, truths, problem = measure(data, (operator, Gaussian(sigma=sigma)), "test", BATCH)
        plain = spectral_conditioning(prior, problem, power, RowNoise(0, ids, "restore"))
        gain = mean_psnr(restored(prior, Auto(), ids, problem)[0], truths) - mean_psnr(plain, truths)
        yield f"{name}, against spectral conditioning", "−0.3 dB at worst", f"{gain:+.2f} dB", gain >= -0.3
