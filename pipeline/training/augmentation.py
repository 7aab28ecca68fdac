"""Random changes that make more training images of the ones there are."""

import math
from typing import Annotated, Literal, Self

import numpy as np
from numpy.random import Generator
from pydantic import Field, model_validator

from pipeline.data.images.transforms import resized, sides, with_channels
from pipeline.settings import Settings

Scale = Annotated[float, Field(ge=0.1, le=10)]


class Augmentation(Settings):
    flips: Literal["none", "horizontal", "all"] = Field(
        "none", description="horizontal mirrors half of the examples. all also turns them by right angles."
    )
    scale: tuple[Scale, Scale] = Field(
        (1, 1),
        description="With patches: half of them are enlarged by a factor from this range, such as [0.5, 2]. "
        "Enlarged patches are soft, as scans are.",
    )
    grey: float = Field(0, ge=0, le=1, description="The share of colour examples that are made grey.")
    colour: bool = Field(
        False, description="Vary tone, saturation and tint, and soften the colours as a camera or a JPEG does."
    )

    @model_validator(mode="after")
    def _scale_rises(self) -> Self:
        if self.scale[0] > self.scale[1]:
            raise ValueError(f"scale is {list(self.scale)}, but must give the lower factor first")
        return self

    def patch(
        self, image: np.ndarray, size: int | tuple[int, int], corner: np.ndarray, random: Generator
    ) -> np.ndarray:
        """Cut a patch from an image (C, H, W) that holds one. `corner` says where, by two numbers from 0 to 1."""
        down, across = height, width = sides(size)
        if self.scale != (1, 1) and random.random() < 0.5:
            factor = math.exp(random.uniform(*np.log(self.scale)))
            factor = max(factor, height / image.shape[1], width / image.shape[2])
            down, across = (max(1, round(side / factor)) for side in (height, width))
        top, left = (corner * (np.array(image.shape[1:]) - (down, across) + 1)).astype(int)
        if (down, across) == (height, width):
            return image[:, top : top + height, left : left + width]
        # The filter reads past the patch, so a margin comes along.
        margin = 2 + 2 * down // height
        above, beside = min(top, margin), min(left, margin)
        part = image[:, top - above : top + down + margin, left - beside : left + across + margin]
        return resized(part, height, width, box=(beside, above, beside + across, above + down))

    def changed(self, image: np.ndarray, random: Generator) -> np.ndarray:
        """Flip and recolour an image (C, H, W) on [0, 1]. An oblong one is turned only by half turns."""
        if self.flips != "none" and random.random() < 0.5:
            image = image[:, :, ::-1]
        if self.flips == "all":
            turns = int(random.integers(4))
            image = np.rot90(image, turns if image.shape[1] == image.shape[2] else turns // 2 * 2, axes=(1, 2))
        if self.colour:
            image = _recoloured(image, random)
        return with_channels(with_channels(image, 1), len(image)) if random.random() < self.grey else image


NO_AUGMENTATION = Augmentation()


def _recoloured(image: np.ndarray, random: Generator) -> np.ndarray:
    image = image.clip(0, 1) ** math.exp(random.normal(0, 0.15))
    if len(image) == 3:
        grey = with_channels(image, 1)
        colour = _blurred(image - grey, random.choice([0, 0.6, 0.8, 1.0, 1.4]))
        image = (grey + random.uniform(0.6, 1.2) * colour) * np.exp(random.normal(0, 0.05, (3, 1, 1)))
    return image.mean() + random.uniform(0.7, 1.15) * (image - image.mean()) + random.normal(0, 0.03)


def _blurred(planes: np.ndarray, sigma: float) -> np.ndarray:
    """A Gaussian blur, as two matrix products."""
    return _weights(planes.shape[1], sigma) @ planes @ _weights(planes.shape[2], sigma).T if sigma else planes


def _weights(length: int, sigma: float) -> np.ndarray:
    places = np.arange(length, dtype=np.float32)
    weights = np.exp(-(np.minimum(np.abs(places[:, None] - places) / sigma, 8) ** 2) / 2)
    weights /= weights.sum(axis=1, keepdims=True)
    return weights
