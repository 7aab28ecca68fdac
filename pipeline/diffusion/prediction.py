"""What a network's raw output F means. Each choice is a denoiser D = skip(sigma) x + out(sigma) F."""

from typing import Literal

import torch
from torch import Tensor

Prediction = Literal["score", "noise", "velocity", "clean", "edm"]


def c_skip_c_out(prediction: Prediction, sigma: Tensor, data_std: float) -> tuple[Tensor, Tensor]:
    match prediction:
        case "score":
            # The score of x_t is F / gamma. Unscaled, F would have to span five orders of magnitude.
            return torch.ones_like(sigma), sigma
        case "noise":
            return torch.ones_like(sigma), -sigma
        case "velocity":
            return 1 / (1 + sigma**2), -sigma / (1 + sigma**2).sqrt()
        case "clean":
            return torch.zeros_like(sigma), torch.ones_like(sigma)
        case "edm":
            total = sigma**2 + data_std**2
            return data_std**2 / total, sigma * data_std / total.sqrt()
