"""Break the mathematics or the use of a GPU on purpose, and check that a test fails each time.

    python benchmarks/mutations.py [WORD ...]

Words select the faults whose names contain one. Each fault goes into a temporary copy of the repository.
The exit code is 1 if a fault survives, if its text is not found exactly once, or if the tests fail without it.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent


class Fault(NamedTuple):
    name: str
    right: str
    wrong: str


# (source under pipeline/, test file under tests/): the faults in the one that the other must catch.
FAULTS: dict[tuple[str, str], list[Fault]] = {
    ("inverse/solvers/dps.py", "inverse/test_dps.py"): [
        Fault("DPS steps uphill", "noise(noisy)) - guidance", "noise(noisy)) + guidance"),
        Fault("DPS's norm over the batch", "row_norm(misfit) if", "misfit.norm() if"),
        Fault("DPS's residual on [0, 1]", "weights.sqrt() * 2 *", "weights.sqrt() *"),
        Fault("DPS's step at the wrong level", "(1 + sigma**2) * (1 + after**2)", "(1 + sigma**2) * (1 + sigma**2)"),
        Fault("DPS's Poisson weights upside down", "weights = 1 / problem.variance(", "weights = problem.variance("),
        Fault("DPS clamps to the wrong range", "x0.clamp(-1, 1) if", "x0.clamp(0, 1) if"),
        Fault("DPS's noise on the wrong range", "4 * problem.variance(problem.y)", "problem.variance(problem.y)"),
    ],
    ("inverse/solvers/conditioning.py", "inverse/test_auto.py"): [
        Fault("the solver's covariance on the wrong range", "covariance.sqrt() / 2", "covariance.sqrt()"),
        Fault("the solver's misfit has the wrong sign", "else y) - predicted", "else y) + predicted"),
    ],
    ("inverse/solvers/conditioning.py", "inverse/test_solvers.py"): [
        Fault(
            "the solver's inner step over the batch",
            "size / row_sum(direction * product)",
            "size.sum() / (direction * product).sum()",
        ),
    ],
    ("inverse/solvers/auto/jacobian.py", "inverse/test_auto.py"): [
        Fault("sigma for its square on the solver's Jacobian", "moved = sigma**2 *", "moved = sigma *"),
        Fault("the solver counts y twice", "y=aim", "y=None"),
    ],
    ("inverse/solvers/auto/anneal.py", "inverse/test_auto.py"): [
        Fault("sigma for its square in the solver's covariance", "1 / power + 1 / sigma**2", "1 / power + 1 / sigma"),
    ],
    ("inverse/solvers/auto/jacobian.py", "inverse/test_sharpening.py"): [
        Fault("sharpening's pair has the same noise", "x - z", "x + z"),
    ],
    ("inverse/solvers/auto/sharpening.py", "inverse/test_sharpening.py"): [
        Fault("sharpening holds to y, not to the mean", "y=y_of_mean", "y=None"),
        Fault("sharpening lets coarse shapes wander", "dct(mean - x)", "dct(x - x)"),
    ],
    ("inverse/solvers/sde.py", "inverse/test_solvers.py"): [
        Fault("the SDE solver's likelihood has the wrong sign", "lambda x0: -negative", "lambda x0: negative"),
    ],
    ("diffusion/sde.py", "diffusion/test_sde.py"): [
        Fault("VP's drift without its half", "return -self.beta(t) / 2", "return -self.beta(t)"),
        Fault("gamma squared for gamma", "(-torch.expm1(-self.integral(t))).sqrt()", "-torch.expm1(-self.integral(t))"),
        Fault("sub-VP's diffusion without its 2", "expm1(-2 * self.integral(t))", "expm1(-self.integral(t))"),
        Fault("VE starts from N(0, I)", "return self.sigma_max", "return 1.0"),
        Fault("DDPM's table summed from beta", "-torch.log1p(-betas).cumsum(0)", "betas.cumsum(0)"),
        Fault("DDPM trains on step 0", "(uniform * self.timesteps).floor() + 1", "(uniform * self.timesteps).floor()"),
    ],
    ("diffusion/denoiser.py", "diffusion/test_denoiser.py"): [
        Fault("the score's sign", "(denoiser(noisy, sigma) - noisy)", "(noisy - denoiser(noisy, sigma))"),
        Fault("sigma for its square in Tweedie's formula", "per_row(sigma) ** 2", "per_row(sigma)"),
    ],
    ("diffusion/samplers/base.py", "diffusion/test_denoiser.py"): [
        Fault("the score of x / mu for that of x", "level(x, now.sigma)) / now.mu", "level(x, now.sigma))"),
    ],
    ("diffusion/prediction.py", "diffusion/test_losses.py"): [
        Fault("the velocity's sign", "-sigma / (1 + sigma**2).sqrt()", "sigma / (1 + sigma**2).sqrt()"),
        Fault("EDM's output scale without its root", "sigma * data_std / total.sqrt()", "sigma * data_std / total"),
    ],
    ("diffusion/losses.py", "diffusion/test_losses.py"): [
        Fault("gamma for gamma squared", "return self.sde.gamma(t) ** 2\n", "return self.sde.gamma(t)\n"),
        Fault("g for g squared in the likelihood weight", "return self.sde.g2(t)", "return self.sde.g2(t).sqrt()"),
    ],
    ("diffusion/randomness.py", "diffusion/test_randomness.py"): [
        Fault("two purposes share their noise", "str(row_id), purpose, draw]", "str(row_id), draw]"),
    ],
    ("diffusion/samplers/stochastic.py", "diffusion/test_samplers.py"): [
        Fault("the ODE's half in the SDE", "now.f * x - now.g2 *", "now.f * x - now.g2 / 2 *"),
        Fault("the drift's sign", "(now.f * x - ", "(-now.f * x - "),
        Fault("a norm over the batch", "z.flatten(1).norm(dim=1) / s.flatten(1).norm(dim=1)", "z.norm() / s.norm()"),
        Fault("Langevin noise without its 2", "(2 * size).sqrt()", "size.sqrt()"),
        Fault("a variance for a deviation", "** (mix / 2)", "** mix"),
        Fault("large variance though steps are skipped", "sde.timesteps < 1.001", "sde.timesteps > 0"),
        Fault("learned variance ignored", "fixed if learned is None else learned", "fixed"),
    ],
    ("diffusion/samplers/flow.py", "diffusion/test_samplers.py"): [
        Fault("the ODE without its half", "return (noisy - denoiser(", "return 2 * (noisy - denoiser("),
        Fault("Heun's second slope at the old level", "step * first, after.sigma)", "step * first, now.sigma)"),
        Fault("eta for its square", "self.eta**2", "self.eta"),
        Fault("DPM-Solver's ratio upside down", "step / (2 * earlier_step)", "earlier_step / (2 * step)"),
    ],
    ("diffusion/samplers/adaptive.py", "diffusion/test_samplers.py"): [
        Fault("all rows at the first row's level", "/ per_row(sigma)", "/ sigma[0]"),
        Fault("the tolerance ignored", '"rtol": self.tolerance', '"rtol": 1e-3'),
    ],
    ("diffusion/guidance.py", "diffusion/test_guidance.py"): [
        Fault("guidance counted from the class", "return unconditional + guidance *", "return x0 + guidance *"),
        Fault("sigma for its square on the likelihood", "per_row(sigma) ** 2 * pull", "per_row(sigma) * pull"),
        Fault("a likelihood averaged over the batch", "log_likelihood.sum()", "log_likelihood.mean()"),
        Fault("no gradient through the network", "log_likelihood(x0), noisy)", "log_likelihood(x0), x0)"),
    ],
    ("diffusion/likelihood.py", "diffusion/test_likelihood.py"): [
        Fault("the divergence's sign", "log_prior + integral", "log_prior - integral"),
        Fault("the prior taken for x / mu", "/ (last.mu * _scale(last.sigma))", "/ _scale(last.sigma)"),
        Fault("probes summed, not averaged", " / math.sqrt(probes)", ""),
        Fault("8 bits of offset for 7", ") + 7", ") + 8"),
        Fault("255 bins for 256", "/ 256)", "/ 255)"),
    ],
    ("diffusion/randomness.py", "gpu/test_inference.py::test_a_sampler_with_guidance"): [
        Fault("GPU: noise left on the CPU", "noise.to(like.device, non_blocking=True)", "noise"),
    ],
    (
        "diffusion/randomness.py",
        "gpu/test_inference.py::test_a_solver_waits_between_its_steps_only_to_check_convergence",
    ): [
        Fault("GPU: a wait for each step's noise", "noise.to(like.device, non_blocking=True)", "noise.to(like.device)"),
    ],
    (
        "inverse/solvers/conditioning.py",
        "gpu/test_inference.py::test_conjugate_gradients_stop_on_a_gpu_when_they_do_on_a_cpu",
    ): [
        Fault("GPU: every inner iteration is run", "if not _any_left", "if target.is_cpu and not _any_left"),
    ],
    ("inverse/operators/blur.py", "gpu/test_inference.py::test_an_operator_and_its_gradient"): [
        Fault("GPU: a kernel made on the CPU", "radius + 1, dtype=like.dtype, device=like.device)", "radius + 1.0)"),
    ],
    (
        "inverse/operators/downsample.py",
        "gpu/test_inference.py::test_downsampling_by_any_factor_has_a_deterministic_gradient",
    ): [
        Fault("GPU: CUDA's own antialiased resize", "if not x.is_cpu:", "if False:"),
    ],
    ("inverse/tiling.py", "gpu/test_inference.py::test_each_method_of_auto_and_tiling[tiles]"): [
        Fault(
            "GPU: the tiles' weights on the CPU", "torch.arange(self.overlap).to(like)", "torch.arange(self.overlap)"
        ),
    ],
    ("inverse/spectrum.py", "gpu/test_inference.py::test_each_method_of_auto_and_tiling[grey]"): [
        Fault("GPU: a product that needs Triton", "if x.shape[1] == 1:", "if False:"),
    ],
    ("training/learner.py", "gpu/test_training.py::test_a_step_never_waits_for_the_gpu"): [
        Fault("GPU: the CPU's generator for the GPU", "device=self.generator.device", "device='cpu'"),
        Fault("GPU: the loss read in every step", "total += loss.detach()", "total += loss.item()"),
    ],
    ("training/muon.py", "gpu/test_training.py::test_a_step_never_waits_for_the_gpu"): [
        Fault("GPU: the loss scaler waits for Muon", "_step_supports_amp_scaling = True", "pass"),
    ],
    ("inference/tasks/sample.py", "gpu/test_tasks.py::test_sampling"): [
        Fault("GPU: NumPy of a tensor on the GPU", ".cpu().numpy()", ".numpy()"),
    ],
    ("inverse/windows.py", "gpu/test_tasks.py::test_restoring_files"): [
        Fault("GPU: a file's picture left on the CPU", "cut(problem.y).to(device)", "cut(problem.y)"),
    ],
}

CUDA_RULES = "same device|synchronizing CUDA|device type|shared memory|deterministic implementation|C compiler"
"""What the simulated device says when one of its rules is broken."""

# An editable install points at the working tree, so the process that runs the tests checks what it imported.
RUN_TESTS = """
import pathlib, sys, pipeline, pytest
if pathlib.Path(pipeline.__file__).resolve().parent.parent != pathlib.Path.cwd().resolve():
    print("imported", pipeline.__file__, "instead of the copy")
    sys.exit(9)
sys.exit(pytest.main(["-x", "-q", "-rf", "--tb=short", "-p", "no:cacheprovider", sys.argv[1]]))
"""


def run_tests(copy: Path, tests: str) -> subprocess.CompletedProcess[str]:
    # Cached bytecode would hide an edit of the same length within the same second.
    environment = os.environ | {"PYTHONPATH": str(copy), "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-c", RUN_TESTS, f"tests/{tests}"]
    return subprocess.run(command, cwd=copy, env=environment, capture_output=True, text=True)


def try_fault(copy: Path, source: str, tests: str, fault: Fault) -> tuple[str, str]:
    """The verdict and its evidence."""
    path = copy / "pipeline" / source
    original = path.read_text(encoding="utf-8")
    if (count := original.count(fault.right)) != 1:
        return "STALE", f"{fault.right!r} is in {source} {count} times"
    path.write_text(original.replace(fault.right, fault.wrong), encoding="utf-8")
    result = run_tests(copy, tests)
    path.write_text(original, encoding="utf-8")
    if result.returncode == 0:
        return "SURVIVED", tests
    failed = re.search(r"^FAILED \S+::(\w+)", result.stdout, re.MULTILINE)
    # A crash, such as a NameError, shows that the fault was written badly, and nothing about the tests.
    if failed and re.search(
        rf"^E +(assert|AssertionError|Failed:|pipeline\.errors\.|.*({CUDA_RULES}))", result.stdout, re.MULTILINE
    ):
        return "caught", failed[1]
    return "CRASHED", result.stdout[-600:] + result.stderr[-600:]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", default=[""])
    words = parser.parse_args().words
    chosen = [
        (source, tests, fault)
        for (source, tests), faults in FAULTS.items()
        for fault in faults
        if any(word.lower() in fault.name.lower() for word in words)
    ]
    if not chosen:
        parser.error(f"no fault's name contains any of {words}")
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        for name in ("pipeline", "tests", "examples"):
            shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", copy)
        for tests in sorted({tests for _, tests, _ in chosen}):
            if (result := run_tests(copy, tests)).returncode:
                print(f"{result.stdout}{result.stderr}tests/{tests} fails without any fault. Fix that first.")
                return 1
        caught = 0
        for source, tests, fault in chosen:
            verdict, evidence = try_fault(copy, source, tests, fault)
            caught += verdict == "caught"
            print(f"{verdict:9}{fault.name:55}{evidence}", flush=True)
    print(f"{caught} of {len(chosen)} faults were caught.")
    return int(caught < len(chosen))


if __name__ == "__main__":
    sys.exit(main())
