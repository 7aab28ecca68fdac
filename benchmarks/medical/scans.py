"""The slices at 256 pixels, how they are split, and their measurements, which none of our operators makes."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from scipy.ndimage import convolve1d
from skimage.transform import radon

from pipeline.data.images.transforms import resized
from pipeline.data.images.values import read_values
from pipeline.inverse.noise import Gaussian
from pipeline.inverse.operators import MulticoilMri, Radon
from pipeline.inverse.problem import Problem

SIDE, VIEWS, COILS, ACCELERATION = 256, 32, 8, 4
CT_NOISE = 200 / 3000
"""200 HU × pixels: at 0.019 a millimetre for water, the noise of about 70,000 detected photons."""
MRI_NOISE = 0.01


@dataclass(frozen=True)
class Scan:
    """Slices are counted from 0, in the order of their names. Images are on [0, 1], which stands for `range`."""

    folder: str
    range: tuple[float, float]
    train: tuple[int, ...]
    tune: tuple[int, ...]
    test: tuple[int, ...]
    reduced: Callable[[np.ndarray], np.ndarray]
    measured: Callable[[np.ndarray, np.random.Generator], Problem]

    def full_size(self, data: Path, index: int) -> np.ndarray:
        values, (low, high) = read_values(sorted((data / self.folder).iterdir())[index].read_bytes()), self.range
        return ((values.array[0].astype(float) - low) / (high - low)).clip(0, 1)

    def posed(self, data: Path, index: int) -> tuple[torch.Tensor, Problem]:
        """The truth and its measurement."""
        image = self.full_size(data, index)
        return _row(self.reduced(image)[None]), self.measured(image, np.random.default_rng(index))


def _row(values: np.ndarray) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float32)[None]


def _halved(values: np.ndarray) -> np.ndarray:
    """Along the first axis. Unlike the mean of pairs, it keeps the axis of rotation on the central pixel."""
    return convolve1d(values, [0.25, 0.5, 0.25], axis=0)[::2]


def _sinogram(image: np.ndarray, generator: np.random.Generator) -> Problem:
    angles = np.linspace(0, 180, VIEWS, endpoint=False)
    offsets = np.arange(len(image)) - len(image) // 2
    inside = np.hypot(offsets[:, None], offsets) <= len(image) // 2
    y = _halved(radon(image * inside, angles)) / 2 + generator.normal(0, CT_NOISE, (SIDE, VIEWS))
    return Problem(_row(y[None]), Radon(), Gaussian(sigma=CT_NOISE), {"angles": _row(angles)}, (1, SIDE, SIDE))


def _squared(image: np.ndarray) -> np.ndarray:
    spare = image.shape[0] - image.shape[1]
    square = np.pad(image, ((0, 0), (spare // 2, spare - spare // 2)))
    return resized(square[None].astype(np.float32), SIDE, SIDE)[0].clip(0, 1)


def _k_space(image: np.ndarray, generator: np.random.Generator) -> Problem:
    """The files hold magnitudes, so the unknown is real, and all phase is the simulated coils'."""
    operator = MulticoilMri(coils=COILS, acceleration=ACCELERATION)
    tensors = operator.draw((1, SIDE, SIDE), {}, generator)
    real, imaginary = tensors["sensitivities"].numpy()
    coils = np.fft.ifftshift((real + 1j * imaginary) * _squared(image), axes=(1, 2))
    k = np.fft.fftshift(np.fft.fft2(coils, norm="ortho"), axes=(1, 2))
    y = (np.stack([k.real, k.imag]) + generator.normal(0, MRI_NOISE, (2, *k.shape))) * tensors["sampling"].numpy()
    batched = {name: values[None] for name, values in tensors.items()}
    return Problem(_row(y), operator.stored(), Gaussian(sigma=MRI_NOISE), batched, (1, SIDE, SIDE))


SCANS = {
    "ct": Scan(
        "ct-head",
        (-1000, 2000),
        train=(*range(7), *range(20, 28)),
        tune=(10, 17),
        test=(11, 13, 15),
        reduced=lambda image: _halved(_halved(image).T).T,
        measured=_sinogram,
    ),
    "mri": Scan(
        "mri-head",
        (0, 128),
        train=(*range(5), *range(12, 16)),
        tune=(6, 10),
        test=(7, 8, 9),
        reduced=_squared,
        measured=_k_space,
    ),
}
