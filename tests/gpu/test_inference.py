"""Every operator, solver, sampler and network gives the CPU's result on a GPU."""

import numpy as np
import pytest
import torch

from pipeline import load_prior
from pipeline.diffusion.guidance import clipped, labelled
from pipeline.diffusion.likelihood import bits_per_dimension
from pipeline.diffusion.randomness import RowNoise
from pipeline.diffusion.samplers import AnySampler
from pipeline.inference.engine.worker import WorkerContext
from pipeline.inference.tasks.restore_image import ImageRestorer
from pipeline.inverse import windows
from pipeline.inverse.estimators import noise_floor as estimation
from pipeline.inverse.noise import Gaussian, Grain, Poisson, PoissonGaussian
from pipeline.inverse.operators import Blur, Downsample, Identity, Mask, Operator
from pipeline.inverse.solve import solve
from pipeline.inverse.solvers import DPS, Auto, conditioning
from pipeline.inverse.tiling import Tiled
from pipeline.networks.acceleration.optimise import optimise_for_inference
from pipeline.networks.architectures.adm import ADMArchitecture
from pipeline.networks.prior import Prior, PriorConfig
from pipeline.settings import members
from tests.gpu.checks import assert_near, never_waiting
from tests.inverse.test_operators import batch, each_operator, value_and_gradient
from tests.inverse.test_solvers import SATURATION, each_solver, measured, moved, random_prior
from tests.support import photograph, small_prior, with_noise

LEVEL = 1 / 255
GRAIN = Grain(sigma=0.05, spectrum=[[4, 3, 2, 1, 1, 0.5, 0.2, 0.1]] * 3)
CPU = torch.device("cpu")


def photo():
    return load_prior("builtin:photo")


def adm():
    options = {"scale_shift": True, "resampling": "block", "learned_variance": True, "head_width": 16}
    network = ADMArchitecture(time_features=32, widths=(32, 32), blocks=1, attention=(1,), **options)
    card = PriorConfig(network=network, sde={"kind": "ddpm"}, prediction="noise", channels=3, size=(8, 8))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return Prior(card, card.build())


@each_operator
def test_an_operator_and_its_gradient(cuda, name):
    operator, x, tensors = batch(name, 33, 47, dtype=torch.float32)
    on_gpu = value_and_gradient(operator, x.to(cuda), {column: each.to(cuda) for column, each in tensors.items()})
    for got, expected in zip(on_gpu, value_and_gradient(operator, x, tensors), strict=True):
        assert_near(got, expected)


@pytest.mark.parametrize(("factor", "size"), [(2, (1, 5)), (3, (1700, 7)), (48, (100, 96)), (64, (130, 64))])
def test_downsampling_by_any_factor_has_a_deterministic_gradient(cuda, factor, size):
    x, operator = torch.rand(2, 3, *size, generator=torch.Generator().manual_seed(0)), Downsample(factor=factor)
    torch.use_deterministic_algorithms(True)
    try:
        on_gpu = value_and_gradient(operator, x.to(cuda), {})
    finally:
        torch.use_deterministic_algorithms(False)
    for got, expected in zip(on_gpu, value_and_gradient(operator, x, {}), strict=True):
        assert_near(got, expected)


def assert_solved_alike(cuda, make_prior, problem, solver, **options):
    options |= {"seed": 0, "ids": range(len(problem.y))}
    on_cpu = solve(make_prior().place(CPU), problem, solver, **options)
    on_gpu = solve(optimise_for_inference(make_prior(), cuda, torch.float32), moved(problem, cuda), solver, **options)
    assert on_gpu.details == on_cpu.details
    assert_near(on_gpu.x, on_cpu.x, LEVEL)
    if on_cpu.spread is not None:
        torch.testing.assert_close(on_gpu.spread.cpu(), on_cpu.spread, rtol=0, atol=LEVEL)


@each_solver
@pytest.mark.parametrize("operator", [Blur(), SATURATION, Operator.parse("jpeg")], ids=lambda each: each.kind)
def test_a_solver(cuda, solver, operator):
    assert_solved_alike(cuda, random_prior, measured(operator), solver)


def first_photo():
    return load_prior("builtin:photo@1")


SHORT, SHARPENED = Auto(steps=2), Auto(steps=4, sharpen=True)
WAYS = {
    "denoising": (photo, measured(Identity()), SHORT, {}),
    "grain": (photo, measured(Identity(), noise=GRAIN), SHORT, {}),
    "grey": (photo, measured(Blur(sigma=1), (1, 8, 12)), SHORT, {}),
    "first edition, grain": (first_photo, measured(Identity(), noise=GRAIN), SHORT, {}),
    "first edition, exact mask": (first_photo, measured(Mask(), noise=Gaussian(sigma=0)), SHORT, {}),
    "deblurring": (photo, measured(Blur()), Auto(steps=7), {}),
    "enlarging": (photo, measured(Downsample()), SHORT, {}),
    "tiles with holes": (photo, measured(Mask(), (3, 130, 9), rows=2), Auto(passes=1), {"tile": 64}),
    "one pixel": (photo, measured(Blur(sigma=1), (3, 1, 1)), SHORT, {}),
    "exact mask": (photo, measured(Mask(), noise=Gaussian(sigma=0)), SHORT, {}),
    "grey with a prior of whole images": (random_prior, measured(Downsample(), (1, 8, 12)), SHORT, {}),
    "colour with a grey prior": (lambda: random_prior(1), measured(Mask()), SHORT, {}),
    "sharpened mask": (random_prior, measured(Mask()), SHARPENED, {}),
    "faint noise": (random_prior, measured(Downsample(), noise=Gaussian(sigma=0.01)), SHARPENED, {}),
    "shot noise": (random_prior, measured(Blur(), noise=PoissonGaussian(peak=50, sigma=0.01)), SHORT, {}),
    "draws": (random_prior, measured(Mask()), Auto(steps=1), {"samples": 2}),
    "phases": (random_prior, measured(Operator.parse("fourier_magnitude")), Auto(steps=1, runs=2), {"samples": 2}),
    "tiles": (random_prior, measured(Blur(sigma=1), (3, 70, 9), rows=1), DPS(steps=2), {"tile": 64}),
}


@pytest.mark.parametrize("name", WAYS)
def test_each_method_of_auto_and_tiling(cuda, name):
    make_prior, problem, solver, options = WAYS[name]
    assert_solved_alike(cuda, make_prior, problem, solver, **options)


@each_solver
def test_a_solver_waits_between_its_steps_only_to_check_convergence(cuda, solver, monkeypatch):
    monkeypatch.setattr(conditioning, "_any_left", lambda size, enough: True)
    prior, problem = optimise_for_inference(random_prior(), cuda), moved(measured(Mask(), noise=Poisson(peak=50)), cuda)
    steps = []

    def on_progress(share):
        steps.append(share)
        torch.cuda.set_sync_debug_mode("error")

    with never_waiting():
        torch.cuda.set_sync_debug_mode("default")
        solve(prior, problem, solver, seed=0, ids="abc", on_progress=on_progress)
    assert steps[0] < 1


def test_conjugate_gradients_stop_on_a_gpu_when_they_do_on_a_cpu(cuda):
    def products(device):
        diagonal, calls = torch.tensor([[1.0, 2, 3, 1, 2, 3]], device=device), []
        conditioning.conjugate_gradients(lambda u: calls.append(1) or diagonal * u, torch.ones_like(diagonal), 1e-3)
        return len(calls)

    assert products(cuda) == products(CPU) == 3


def test_tiles_go_to_a_gpu_in_batches(cuda):
    x, batches = torch.rand(1, 3, 160, 240, generator=torch.Generator().manual_seed(0)), []
    tiled = Tiled.of(lambda x, sigma, label: batches.append(len(x)) or 2 * x, photo().card, 64)
    assert_near(tiled(x.to(cuda), torch.ones(1, device=cuda)), 2 * x)
    assert (max(batches), sum(batches)) == (8, len(list(tiled.tiles(x))))
    assert len(batches) < sum(batches) / 4


def test_a_file_in_16_bits_is_measured_and_solved_in_windows_on_the_device(cuda, monkeypatch):
    monkeypatch.setattr(windows, "SIDE", 48)
    monkeypatch.setattr(windows, "_CONTEXT", 8)
    pixels, devices = (257 * with_noise(photograph(40, 96), 10).astype("u2")).transpose(2, 0, 1), set()
    blocks = estimation._blocks
    monkeypatch.setattr(estimation, "_blocks", lambda y, seen: devices.add(y.device) or blocks(y, seen))
    restorer = ImageRestorer(Auto(steps=1), Blur(sigma=0.5), None, {}, 1, 1, None, 0)

    def restored(device):
        prior = optimise_for_inference(first_photo(), device, torch.float32)
        return restorer("a", pixels, None, WorkerContext(prior, device, lambda share: None))

    on_gpu = restored(cuda)
    assert (devices, on_gpu.pixels.dtype, on_gpu.details["solver"]["windows"]) == ({cuda}, "u2", 2)
    assert abs(on_gpu.pixels.astype(int) - restored(CPU).pixels).max() < 257


@pytest.mark.parametrize("kind", members(AnySampler))
def test_a_sampler_with_guidance(cuda, kind):
    sampler = kind(steps=4, **{"tolerance": 0.01} if "tolerance" in kind.model_fields else {})

    def sample(device):
        prior = small_prior(classes=("a", "b")).place(device)
        denoiser = clipped(labelled(prior, torch.arange(2, device=device), 2.0))
        like = torch.empty(2, 3, 4, 4, device=device)
        return sampler.sample(denoiser, prior.card.sde, like, RowNoise(0, "ab", "sample"))

    assert_near(sample(cuda), sample(CPU), 2 * LEVEL)


def test_the_likelihood(cuda):
    def bits(device):
        images = torch.linspace(0, 1, 96, device=device).reshape(2, 3, 4, 4)
        return bits_per_dimension(
            lambda x, sigma, label=None: x / (1 + sigma.reshape(-1, 1, 1, 1) ** 2),
            sde,
            images,
            RowNoise(0, "ab", "bits"),
        )

    sde = small_prior().card.sde
    torch.testing.assert_close(bits(cuda).cpu(), bits(CPU), rtol=1e-3, atol=0)


@pytest.mark.parametrize("make_prior", [small_prior, photo, adm])
@pytest.mark.parametrize(
    ("precision", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.02), (torch.float16, 0.005)], ids=str
)
@pytest.mark.parametrize("size", [(8, 12), (5, 7)], ids=str)
def test_a_tuned_network_and_its_gradient(cuda, make_prior, precision, tolerance, size):
    def run(prior, device):
        x = RowNoise(0, "ab", "x")(torch.empty(2, 3, *size, device=device)).requires_grad_()
        value = prior(x, torch.tensor([0.1, 2.0], device=device))
        return value.detach().cpu(), torch.autograd.grad(value, x, x.detach().flip(0))[0].cpu()

    for got, expected in zip(
        run(optimise_for_inference(make_prior(), cuda, precision), cuda), run(make_prior(), CPU), strict=True
    ):
        assert got.dtype == torch.float32
        assert (got - expected).norm() < tolerance * expected.norm()


def test_grain_is_read_and_removed_by_its_level_on_the_device(cuda):
    clean = torch.tensor(photograph(96, 144)).permute(2, 0, 1)[None] / 255
    pixels = (255 * GRAIN.corrupt(clean, np.random.default_rng(0))[0]).round().clamp(0, 255).byte().numpy()
    observed = np.arange(96 * 144).reshape(96, 144) % 101 > 0
    restorer = ImageRestorer(Auto(passes=1), None, None, {}, 1, 1, None, 0)

    def restored(device):
        prior = optimise_for_inference(photo(), device, torch.float32)
        return restorer("a", pixels, observed, WorkerContext(prior, device, lambda share: None))

    on_gpu = restored(cuda)
    assert "by_brightness" in on_gpu.details["noise"]
    assert abs(on_gpu.pixels.astype(int) - restored(CPU).pixels).max() <= 1
