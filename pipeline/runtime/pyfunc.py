"""A logged prior as `mlflow.pyfunc` loads it. MLmodel files name this module, so it must keep its name."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema, TensorSpec
from mlflow.types.schema import AnyType, Array

from pipeline.diffusion.denoiser import to_model_range, to_unit_range
from pipeline.diffusion.guidance import clipped, labelled
from pipeline.diffusion.randomness import RowNoise
from pipeline.diffusion.samplers import DPMSolver
from pipeline.errors import Refused
from pipeline.networks.loading import load_prior
from pipeline.networks.prior import Prior

SIGNATURE = ModelSignature(
    # Each input is optional and loosely typed, since there are two kinds of call, and sigma may be one number or many.
    inputs=Schema(
        [
            ColSpec(Array(AnyType()), "noisy", required=False),
            *(ColSpec(AnyType(), name, required=False) for name in ("sigma", "id", "label")),
        ]
    ),
    outputs=Schema([TensorSpec(np.dtype(np.float32), (-1, -1, -1, -1))]),
)


def _columns(model_input: Any) -> Mapping[str, Any]:
    """Under a signature, MLflow turns a dictionary into a data frame of one row, whose cells hold the whole batch."""
    columns = dict(model_input.items()) if hasattr(model_input, "items") else {}
    if hasattr(model_input, "iloc") and len(model_input) == 1:
        cells = {name: column.iloc[0] for name, column in columns.items()}
        if np.ndim(cells.get("noisy", 0)) == 4 or np.ndim(cells.get("id", 0)) == 1:
            return cells
    return columns


class _Predictor:
    def __init__(self, prior: Prior) -> None:
        self._prior = prior

    def get_raw_model(self) -> Prior:
        return self._prior

    @torch.no_grad()
    def predict(self, model_input: Mapping[str, Any], params: Mapping[str, Any] | None = None) -> np.ndarray:
        """Images (N, C, H, W) in the prior's units: `noisy` ones denoised at `sigma`, or a sample for each `id`."""
        model_input = _columns(model_input)
        keys = set(model_input)
        if keys >= {"noisy", "sigma"}:
            return self._denoise(
                np.array(list(model_input["noisy"]), np.float32), np.array(model_input["sigma"], np.float32)
            )
        if "id" in keys:
            return self._sample(list(model_input["id"]), list(model_input["label"]) if "label" in keys else None)
        raise Refused("A prior predicts from a dictionary or data frame with noisy and sigma, or with id (and label).")

    def _denoise(self, noisy: np.ndarray, sigma: np.ndarray) -> np.ndarray:
        channels, units = self._prior.card.channels, self._prior.card.units
        if noisy.ndim != 4 or noisy.shape[1] != channels or sigma.size not in (1, len(noisy)) or not (sigma > 0).all():
            raise Refused(
                f"noisy has the shape {list(noisy.shape)} and sigma is {sigma!s:.60}. "
                f"Give [images, {channels}, height, width], and one positive level or one for each image."
            )
        levels = 2 / units.width * torch.from_numpy(sigma).flatten().expand(len(noisy))
        denoised = self._prior(to_model_range(units.to_unit(torch.from_numpy(noisy))), levels)
        return units.from_unit(to_unit_range(denoised)).numpy()

    def _sample(self, ids: list[Any], labels: list[Any] | None) -> np.ndarray:
        prior, card = self._prior, self._prior.card
        classes = None if labels is None else torch.tensor([prior.class_index(str(each)) for each in labels])
        denoiser = clipped(prior if classes is None else labelled(prior, classes))
        like = torch.empty(len(ids), card.channels, *card.size)
        drawn = DPMSolver().sample(denoiser, card.sde, like, RowNoise(0, ids, "sample"))
        return card.units.from_unit(to_unit_range(drawn)).numpy()


def _load_pyfunc(path: str) -> _Predictor:
    return _Predictor(load_prior(path).place(torch.device("cpu")))
