"""Against diffusers' own schedulers, on small random networks."""

import warnings

import pytest
import torch

from pipeline.diffusion.samplers import Ancestral
from pipeline.errors import Refused
from pipeline.networks.checkpoints.diffusers_scheduler import CHAIN_SCHEDULERS, EDM_SCHEDULERS
from pipeline.networks.loading import load_prior
from tests.networks.models import NCSNPP, edit_json, normal, save_diffusers, truncate

diffusers = pytest.importorskip("diffusers")

X = normal(1, 3, 8, 8)
SAFETENSORS = "diffusion_pytorch_model.safetensors"


def estimate_at(prior, scheduler, index):
    """Our x0 for x_t = X, at the level that diffusers gives this index."""
    signal = (1 - scheduler.betas.double()).cumprod(0)[index, None]
    return prior(X / signal.sqrt().float(), (1 / signal - 1).sqrt().float())


def assert_near(ours, theirs, tolerance=2e-4):
    assert (ours - theirs).abs().max() < tolerance * theirs.abs().max()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"prediction_type": "v_prediction", "beta_schedule": "scaled_linear"},
        {"prediction_type": "sample", "beta_schedule": "squaredcos_cap_v2"},
        {"beta_schedule": "sigmoid"},
        {"beta_schedule": "laplace", "prediction_type": "v_prediction"},
        {"num_train_timesteps": 50, "beta_start": 0.002, "beta_end": 0.3},
        {"num_train_timesteps": 5, "trained_betas": [0.1, 0.05, 0.4, 0.3, 0.9]},
        {"rescale_betas_zero_snr": True, "prediction_type": "v_prediction"},
        {"rescale_betas_zero_snr": True},
    ],
    ids=str,
)
def test_estimate_equals_diffusers_along_the_whole_chain(tmp_path, settings):
    scheduler = diffusers.DDPMScheduler(clip_sample=False, **settings)
    unet, prior = save_diffusers(tmp_path, scheduler), load_prior(tmp_path)
    for index in (0, len(scheduler) // 3, len(scheduler) - 2):
        expected = scheduler.step(unet(X, index).sample, index, X).pred_original_sample
        assert_near(estimate_at(prior, scheduler, index), expected)


def test_last_step_of_a_chain_that_ends_with_no_signal_equals_diffusers(tmp_path):
    scheduler = diffusers.DDIMScheduler(rescale_betas_zero_snr=True, prediction_type="v_prediction", clip_sample=False)
    scheduler.set_timesteps(10)
    unet, prior = save_diffusers(tmp_path, scheduler), load_prior(tmp_path)
    (top,) = prior.card.sde.along(prior.card.sde.grid(1))
    expected = scheduler.step(unet(X, 999).sample, 999, X).pred_original_sample
    assert_near(prior(X / top.mu, torch.tensor([top.sigma])), expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", CHAIN_SCHEDULERS)
def test_each_chain_scheduler_gives_its_own_default_levels(tmp_path, name):
    with warnings.catch_warnings(action="ignore"):
        scheduler = getattr(diffusers, name)()
    save_diffusers(tmp_path)
    (tmp_path / "scheduler_config.json").write_text(f'{{"_class_name": "{name}"}}')
    sde = load_prior(tmp_path).card.sde
    torch.testing.assert_close(sde.mu(sde.grid(1000)).flip(0).float() ** 2, scheduler.alphas_cumprod, atol=0, rtol=1e-4)


def test_level_between_two_steps_gets_a_fractional_time(tmp_path):
    scheduler = diffusers.DDPMScheduler()
    unet, prior = save_diffusers(tmp_path, scheduler), load_prior(tmp_path)
    signal = scheduler.alphas_cumprod[300:302].prod().sqrt()
    noise = prior.network(X / signal.sqrt(), (1 / signal - 1).sqrt()[None])
    assert_near(noise, unet(X, torch.tensor([300.5])).sample)
    assert (noise - unet(X, 300).sample).abs().max() > 1e-3


def test_learned_time_table_gets_the_nearest_step(tmp_path):
    scheduler = diffusers.DDPMScheduler(clip_sample=False)
    unet = save_diffusers(tmp_path, scheduler, time_embedding_type="learned", num_train_timesteps=1000)
    prior = load_prior(tmp_path)
    for index in (0, 1, 500, 999):
        expected = scheduler.step(unet(X, index).sample, index, X).pred_original_sample
        assert_near(estimate_at(prior, scheduler, index), expected)
    assert prior(X.expand(2, -1, -1, -1), torch.tensor([1e-4, 1e4])).isfinite().all()


@pytest.mark.parametrize("variance", ["fixed_small", "fixed_small_log", "fixed_large", "learned_range"])
def test_ancestral_step_equals_diffusers(tmp_path, variance):
    scheduler = diffusers.DDPMScheduler(20, 0.01, 0.5, variance_type=variance, clip_sample=False)
    unet = save_diffusers(tmp_path, scheduler, out_channels=6 if variance == "learned_range" else 3)
    prior, times = load_prior(tmp_path), torch.tensor([3, 2], dtype=torch.float64) / 20
    (ours,) = Ancestral().trajectory(prior, prior.card.sde, X, times, lambda like: normal(*like.shape, seed=1))
    assert_near(ours, scheduler.step(unet(X, 2).sample, 2, X, torch.Generator().manual_seed(1)).prev_sample)


def test_raw_learned_variance_is_left_out(tmp_path):
    scheduler = diffusers.DDPMScheduler(variance_type="learned", clip_sample=False)
    unet, prior = save_diffusers(tmp_path, scheduler, out_channels=6), load_prior(tmp_path)
    assert_near(estimate_at(prior, scheduler, 0), scheduler.step(unet(X, 0).sample, 0, X).pred_original_sample)
    assert prior.with_variance(X, torch.ones(1))[1] is None


def test_ncsnpp_step_equals_diffusers_on_its_own_range(tmp_path):
    scheduler = diffusers.ScoreSdeVeScheduler(num_train_timesteps=11, sigma_min=0.02, sigma_max=30)
    unet, prior = save_diffusers(tmp_path, scheduler, **NCSNPP), load_prior(tmp_path)
    sigma, after = scheduler.discrete_sigmas[5, None], scheduler.discrete_sigmas[4]
    expected = scheduler.step_pred(unet(X, sigma).sample, 0.5, X).prev_sample_mean
    level = prior.card.sde.sigma(torch.tensor([0.5]))
    x0 = (prior(2 * X - 1, level) + 1) / 2
    assert_near(x0 + (after / sigma) ** 2 * (X - x0), expected)


@pytest.mark.parametrize("name", EDM_SCHEDULERS)
@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
def test_edm_estimate_equals_diffusers(tmp_path, name, prediction):
    scheduler = getattr(diffusers, name)(sigma_data=0.7, sigma_max=40, prediction_type=prediction)
    unet, prior, sigma = save_diffusers(tmp_path, scheduler), load_prior(tmp_path), torch.tensor([1.7])
    output = unet(scheduler.precondition_inputs(X, sigma), scheduler.precondition_noise(sigma)).sample
    assert_near(prior(X, sigma), scheduler.precondition_outputs(X, output, sigma))
    assert prior.card.sde.span == (0.002, 40)


def test_pipeline_layout_gives_the_same_prior_as_the_flat_one(tmp_path):
    unet = save_diffusers(tmp_path / "flat", sample_size=(8, 12))
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(tmp_path / "pipeline")
    prior = load_prior(tmp_path / "pipeline")
    assert prior.digest() == load_prior(tmp_path / "flat").digest()
    assert prior.card.size == (8, 12)


def test_old_pickle_with_old_names_gives_the_same_prior_and_prints_nothing(tmp_path, capfd, caplog, recwarn):
    weights = save_diffusers(tmp_path, diffusers.ScoreSdeVeScheduler(), **NCSNPP).state_dict()
    expected = load_prior(tmp_path).digest()
    for new, old in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
        weights = {name.replace(new, old): value for name, value in weights.items()}
    torch.save(weights | {"time_proj.W": weights["time_proj.weight"]}, tmp_path / "diffusion_pytorch_model.bin")
    (tmp_path / SAFETENSORS).unlink()
    edit_json(tmp_path / "config.json", a_key_since_removed=1)
    assert load_prior(tmp_path).digest() == expected
    assert (*capfd.readouterr(), caplog.text, len(recwarn)) == ("", "", "", 0)


def test_old_key_for_predicting_the_image_is_honoured(tmp_path):
    unet = save_diffusers(tmp_path)
    (tmp_path / "scheduler_config.json").write_text('{"_class_name": "DDPMScheduler", "predict_epsilon": false}')
    assert_near(estimate_at(load_prior(tmp_path), diffusers.DDPMScheduler(), 40), unet(X, 40).sample)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config", {"_class_name": "UNet2DConditionModel"}, "UNet2DConditionModel"),
        ("config", {"num_class_embeds": 10}, "num_class_embeds is 10, so the model is conditional"),
        ("config", {"in_channels": 6}, "in_channels is 6 and out_channels is 3"),
        ("config", {"out_channels": 6}, "learned_range"),
        ("config", {"sample_size": None}, "no sample_size"),
        ("config", {"layers_per_block": 10**9}, "layers_per_block"),
        ("config", {"down_block_types": ["Other", "Other"]}, "Other does not exist"),
        ("config", {"time_embedding_type": "fourier"}, '"fourier" does not suit'),
        ("model_index", {"vqvae": ["diffusers", "VQModel"]}, "vqvae, so it is latent"),
        (
            "scheduler_config",
            {"_class_name": "FlowMatchEulerDiscreteScheduler"},
            "FlowMatchEulerDiscreteScheduler is not",
        ),
        (
            "scheduler_config",
            {"_class_name": "CMStochasticIterativeScheduler"},
            "CMStochasticIterativeScheduler is not",
        ),
        ("scheduler_config", {"_class_name": "PNDMScheduler", "rescale_betas_zero_snr": True}, "PNDMScheduler ignores"),
        ("scheduler_config", {"prediction_type": "flow_prediction"}, "flow_prediction"),
        ("scheduler_config", {"use_flow_sigmas": True}, "use_flow_sigmas"),
        ("scheduler_config", {"timestep_type": "continuous"}, "timestep_type"),
        ("scheduler_config", {"beta_schedule": "quartic"}, "quartic"),
        ("scheduler_config", {"trained_betas": [0.1, 1.5]}, r"betas\[1\] is 1.5"),
        ("scheduler_config", {"num_train_timesteps": 10**12}, "num_train_timesteps"),
    ],
    ids=str,
)
def test_unsupported_model_is_refused_by_name_before_its_weights_are_needed(tmp_path, file, changes, message):
    save_diffusers(tmp_path)
    (tmp_path / SAFETENSORS).unlink()
    (tmp_path / "model_index.json").write_text("{}")
    edit_json(tmp_path / f"{file}.json", **changes)
    with pytest.raises(Refused, match=message):
        load_prior(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: truncate(folder / SAFETENSORS), "safetensors is truncated"),
        (lambda folder: truncate(folder / "config.json"), "config.json is truncated"),
        (lambda folder: (folder / SAFETENSORS).unlink(), f"neither {SAFETENSORS}"),
        (lambda folder: (folder / "scheduler_config.json").unlink(), "scheduler_config.json"),
        (lambda folder: edit_json(folder / "config.json", layers_per_block=2), "do not fit"),
        (lambda folder: edit_json(folder / "config.json", downsample_padding=3), "does not run in diffusers"),
    ],
)
def test_damaged_folder_is_refused(tmp_path, damage, message):
    save_diffusers(tmp_path)
    damage(tmp_path)
    with pytest.raises(Refused, match=message):
        load_prior(tmp_path)
