"""What a diffusers scheduler says about training: the process and the prediction. How it samples is not used."""

import warnings
from typing import Any, NamedTuple

from pipeline.diffusion.prediction import Prediction
from pipeline.diffusion.sde import DDPM, EDM, VE
from pipeline.networks.architectures.ddpm_timesteps import MAX_BETA, MAX_TIMESTEPS
from pipeline.networks.architectures.diffusers_unet import arguments_for
from pipeline.networks.extras import import_extra

CHAIN_SCHEDULERS = (
    "DDIMParallelScheduler",
    "DDIMScheduler",
    "DDPMParallelScheduler",
    "DDPMScheduler",
    "DEISMultistepScheduler",
    "DPMSolverMultistepScheduler",
    "DPMSolverSinglestepScheduler",
    "EulerAncestralDiscreteScheduler",
    "EulerDiscreteScheduler",
    "HeunDiscreteScheduler",
    "KDPM2AncestralDiscreteScheduler",
    "KDPM2DiscreteScheduler",
    "LMSDiscreteScheduler",
    "PNDMScheduler",
    "RePaintScheduler",
    "SASolverScheduler",
    "UniPCMultistepScheduler",
)
EDM_SCHEDULERS = ("EDMDPMSolverMultistepScheduler", "EDMEulerScheduler")
PREDICTIONS: dict[str, Prediction] = {"epsilon": "noise", "v_prediction": "velocity", "sample": "clean"}
VARIANCES = ("fixed_small", "fixed_small_log", "fixed_large", "fixed_large_log", "learned", "learned_range")


class Training(NamedTuple):
    sde: DDPM | VE | EDM
    prediction: Prediction
    variance_type: str = "fixed_small"
    data_std: float = 0.5
    negated: bool = False


def read_scheduler(config: dict[str, Any]) -> Training:
    """Raises ValueError for a scheduler whose model is not a denoiser of one of our processes."""
    name = config.get("_class_name")
    if name in CHAIN_SCHEDULERS:
        return _chain(name, config)
    if name == "ScoreSdeVeScheduler":
        # Its levels are on [0, 1], and ours on [-1, 1].
        lowest, highest = 2 * config.get("sigma_min", 0.01), 2 * config.get("sigma_max", 1348.0)
        return Training(VE(sigma_min=lowest, sigma_max=highest), "score")
    if name in EDM_SCHEDULERS:
        sde = EDM(sigma_min=config.get("sigma_min", 0.002), sigma_max=config.get("sigma_max", 80.0))
        negated = _choice(config, "prediction_type", ("epsilon", "v_prediction")) == "v_prediction"
        return Training(sde, "edm", data_std=config.get("sigma_data", 0.5), negated=negated)
    raise ValueError(f"the scheduler {name} is not supported. Use a model trained as DDPM, as a VE SDE or as EDM")


def _choice(config: dict[str, Any], key: str, supported: tuple[Any, ...]) -> Any:
    """The first supported value is diffusers' default."""
    value = supported[0] if config.get(key) is None else config[key]
    if value not in supported:
        raise ValueError(
            f"{key} is {value!r}, which is not supported. Use a model with {' or '.join(map(str, supported))}"
        )
    return value


def _chain(name: str, config: dict[str, Any]) -> Training:
    _choice(config, "use_flow_sigmas", (False,))
    _choice(config, "timestep_type", ("discrete",))
    prediction = PREDICTIONS[_choice(config, "prediction_type", tuple(PREDICTIONS))]
    if config.get("predict_epsilon") is False:  # The key that prediction_type replaced.
        prediction = "clean"
    variance_type = _choice(config, "variance_type", VARIANCES)
    steps = config.get("num_train_timesteps", 1000)
    if steps not in range(2, MAX_TIMESTEPS + 1):
        raise ValueError(f"num_train_timesteps is {steps!r}, but must be 2 to {MAX_TIMESTEPS:,}")

    cls = getattr(import_extra("diffusers"), name)
    keys = ("num_train_timesteps", "beta_start", "beta_end", "beta_schedule", "trained_betas", "rescale_betas_zero_snr")
    with warnings.catch_warnings(action="ignore"):
        scheduler = cls(**arguments_for(cls, {key: config[key] for key in keys if key in config}))
    used = scheduler.config
    if config.get("rescale_betas_zero_snr") and not used.get("rescale_betas_zero_snr"):
        raise ValueError(f"{name} ignores rescale_betas_zero_snr. Name the scheduler that the model was trained with")
    chain: dict[str, Any] = {"variance": "large" if variance_type.startswith("fixed_large") else "small"}
    if used.beta_schedule == "linear" and used.trained_betas is None and not used.get("rescale_betas_zero_snr"):
        chain |= {"timesteps": steps, "beta_start": used.beta_start, "beta_end": used.beta_end}
    else:
        betas = scheduler.betas.tolist()
        if betas[-1] == 1:
            # No signal is left, so the level is infinite. A prediction of the noise says nothing about the image there.
            betas[-1:] = [] if prediction == "noise" else [MAX_BETA]
        chain |= {"timesteps": len(betas), "betas": betas}
    return Training(DDPM(**chain), prediction, variance_type)
