"""What holds for every prior, whoever trained it."""

import subprocess
import sys

import pytest
import safetensors.torch
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from pipeline.errors import Refused
from pipeline.networks.loading import load_prior
from pipeline.networks.prior import CARD, WEIGHTS, Prior
from tests.networks.models import (
    NCSNPP,
    adm_weights,
    edit_json,
    normal,
    own_prior,
    save_adm,
    save_diffusers,
    truncate,
)

SIGMA = torch.tensor([0.05, 2.0])


@pytest.fixture(scope="module", params=["own", "adm", "diffusers", "ncsnpp"])
def original(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "own":
        return own_prior()
    if request.param == "adm":
        return load_prior(save_adm(folder / "adm.pt", adm_weights("four_heads"), head_width=16))
    diffusers = pytest.importorskip("diffusers")
    if request.param == "ncsnpp":
        save_diffusers(folder, diffusers.ScoreSdeVeScheduler(), **NCSNPP)
    else:
        # Groups of one channel are the hardest case for an image of one pixel.
        save_diffusers(
            folder,
            diffusers.DDPMScheduler(beta_schedule="squaredcos_cap_v2"),
            norm_num_groups=8,
            block_out_channels=(8, 8),
        )
    return load_prior(folder)


@pytest.fixture
def copy(original):
    return Prior.from_files(original.files(), "copy")


def test_saved_prior_loads_with_the_same_card_digest_and_output(original, copy, tmp_path):
    copy.place(torch.device("cpu")).save(tmp_path)
    loaded, x = load_prior(tmp_path), normal(2, 3, 8, 8)
    assert loaded.card == original.card
    assert loaded.digest() == original.digest()
    assert torch.equal(loaded(x, SIGMA), original(x, SIGMA))


@pytest.mark.parametrize("size", [(33, 47), (1, 1)])
def test_row_of_any_size_is_denoised_the_same_alone_and_in_a_placed_batch(original, copy, size):
    x = normal(2, 3, *size)
    batch = copy.place(torch.device("cpu"))(x, SIGMA)
    assert batch.shape == x.shape
    torch.testing.assert_close(original(x[1:], SIGMA[1:]), batch[1:], atol=1e-4, rtol=1e-4)


def test_gradient_reaches_the_image_and_no_weight(original):
    x, direction, probe = normal(2, 3, 8, 8).requires_grad_(), normal(2, 3, 8, 8, seed=1), normal(2, 3, 8, 8, seed=2)
    (original(x, SIGMA) * probe).sum().backward()
    with torch.no_grad():
        difference = (original(x + 2e-3 * direction, SIGMA) - original(x - 2e-3 * direction, SIGMA)) / 4e-3
    assert (x.grad * direction).sum().item() == pytest.approx((difference * probe).sum().item(), abs=0.05)
    assert all(weight.grad is None for weight in original.parameters())


def test_attention_runs_in_the_fused_kernel(original, copy):
    x = normal(2, 3, 8, 8)
    with sdpa_kernel(SDPBackend.MATH):
        expected = original(x, SIGMA)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        torch.testing.assert_close(copy.place(torch.device("cpu"))(x, SIGMA), expected, atol=1e-4, rtol=1e-4)


def test_forward_pass_reads_nothing_from_the_device(copy):
    # A meta tensor has no values, so any read raises.
    estimate = copy.place(torch.device("meta"))(torch.empty(2, 3, 5, 8, device="meta"), SIGMA.to("meta"))
    assert (estimate.device.type, estimate.shape) == ("meta", (2, 3, 5, 8))


def test_bf16_changes_the_estimate_by_rounding_only(original, copy):
    x = normal(2, 3, 8, 8)
    expected = original(x, SIGMA)
    estimate = copy.place(torch.device("cpu"), torch.bfloat16)(x, SIGMA)
    assert estimate.dtype == torch.float32
    assert (estimate - expected).norm() < 0.05 * expected.norm()


def test_digest_follows_weights_and_meaning_but_not_provenance():
    prior = own_prior()
    before = prior.digest()
    assert Prior(prior.card.model_copy(update={"provenance": {"run": "a"}}), prior.network).digest() == before
    assert Prior(prior.card.model_copy(update={"prediction": "noise"}), prior.network).digest() != before
    prior.network.stem.bias[0] += 1e-6
    assert prior.digest() != before


def test_loading_leaves_the_global_generator_alone(original):
    before = torch.get_rng_state()
    Prior.from_files(original.files(), "copy")
    assert torch.equal(torch.get_rng_state(), before)


def with_stem(value):
    def damage(folder):
        weights = safetensors.torch.load((folder / WEIGHTS).read_bytes())
        del weights["stem.bias"]
        safetensors.torch.save_file(weights | ({} if value is None else {"stem.bias": value}), folder / WEIGHTS)

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: truncate(folder / WEIGHTS), "weights.safetensors is truncated"),
        (lambda folder: truncate(folder / CARD), "prior.json is truncated"),
        (lambda folder: (folder / WEIGHTS).unlink(), "has no weights.safetensors"),
        (lambda folder: (folder / CARD).unlink(), "has no prior.json"),
        (lambda folder: edit_json(folder / CARD, format_version=2), "format version 2"),
        (lambda folder: edit_json(folder / CARD, channels=1), "do not fit"),
        (lambda folder: edit_json(folder / CARD, size=[0, 8]), r"size\[0\] is 0"),
        (lambda folder: edit_json(folder / CARD, network={"kind": "os.system"}), '"os.system" is unknown'),
        (with_stem(None), "stem.bias they hold nothing"),
        (with_stem(torch.full((16,), torch.nan)), "stem.bias is not finite"),
        (with_stem(torch.ones(16, dtype=torch.int8)), "stem.bias is torch.int8"),
    ],
)
def test_damaged_folder_is_refused(tmp_path, damage, message):
    own_prior().save(tmp_path)
    damage(tmp_path)
    with pytest.raises(Refused, match=message):
        load_prior(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"), [("absent", "does not exist"), (CARD, "is not a state dict"), (WEIGHTS, "give the folder")]
)
def test_path_that_is_no_model_is_refused(tmp_path, name, message):
    own_prior().save(tmp_path)
    with pytest.raises(Refused, match=message):
        load_prior(tmp_path / name)


CORE_ALONE = """
import importlib, pkgutil, sys
sys.modules.update(dict.fromkeys(["ray", "mlflow", "pyarrow", "diffusers", "huggingface_hub"]))
for package in ("diffusion", "networks", "inverse"):
    root = importlib.import_module("pipeline." + package)
    for module in pkgutil.walk_packages(root.__path__, root.__name__ + "."):
        importlib.import_module(module.name)
from pipeline.errors import Refused
from pipeline.networks.loading import load_prior
for source in sys.argv[1:]:
    try:
        print(load_prior(source).digest())
    except Refused as error:
        print(error)
"""


def test_core_works_without_the_heavy_libraries_and_names_the_extra_when_it_is_needed(tmp_path):
    prior = own_prior()
    prior.save(tmp_path / "own")
    (tmp_path / "config.json").write_text('{"_class_name": "UNet2DModel", "sample_size": 8}')
    (tmp_path / "scheduler_config.json").write_text('{"_class_name": "DDPMScheduler"}')
    command = [sys.executable, "-c", CORE_ALONE, tmp_path / "own", tmp_path, "hf://google/ddpm-cifar10-32"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stderr == ""
    digest, *refusals = done.stdout.splitlines()
    assert digest == prior.digest()
    assert [line.endswith("pip install 'scorepipe[hub]'") for line in refusals] == [True, True]


def test_loading_a_built_in_prior_does_not_import_the_compiler():
    """That would add half to the time of a small job."""
    loading = "from pipeline import load_prior; load_prior('builtin:photo'); load_prior('builtin:photo@1')"
    subprocess.run([sys.executable, "-c", f"{loading}; import sys; assert 'sympy' not in sys.modules"], check=True)
