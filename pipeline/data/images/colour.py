"""From a file's samples (H, W, C) to grey or RGB intensities."""

import numpy as np

from pipeline.data.images.left_out import LeftOut
from pipeline.errors import BadRow

OVERSHOOT = 0.5
"""How far outside [0, 1] intensities may lie."""


def in_own_depth(samples: np.ndarray, white: int) -> np.ndarray:
    """As uint8 or uint16 over their whole range, where that is exact. Otherwise as `scaled` gives them."""
    if samples.dtype.kind not in "bu" or white not in (1, 3, 15, 255, 65535):
        return scaled(samples, white)
    samples = samples.astype(np.uint16 if white > 255 else np.uint8, copy=False)
    return samples * np.uint8(255 // white) if white < 255 else samples


def scaled(samples: np.ndarray, white: int) -> np.ndarray:
    if samples.dtype.kind == "f":
        low, high = samples.min(), samples.max()
        # Noise and ringing overshoot a little. Much more means another scale, which clamping would ruin.
        if not (low >= -OVERSHOOT and high <= 1 + OVERSHOOT):
            raise BadRow(f"its floating-point values run from {low:.4g} to {high:.4g}. Scale them to [0, 1]")
        return samples.clip(0, 1).astype(np.float32, copy=False)
    if samples.dtype.kind not in "bu" or white > 65535:
        raise BadRow(f"{samples.dtype} samples have no agreed white. Save them as uint16, or as floats on [0, 1]")
    return np.divide(samples, white, dtype=np.float32)


def overshoot(samples: np.ndarray) -> list[LeftOut]:
    """What `scaled` takes from them."""
    return [LeftOut.RANGE] if samples.dtype.kind == "f" and (samples.min() < 0 or samples.max() > 1) else []


def grey_if_neutral(colours: np.ndarray, profile: bytes | None) -> np.ndarray:
    """A palette is how some formats store grey. One with a profile needs its three channels."""
    return colours[..., :1] if not profile and (colours == colours[..., :1]).all() else colours


def from_cmyk(inks: np.ndarray, profile: bytes | None) -> np.ndarray:
    """sRGB through the file's ICC profile. Without one for CMYK, each ink takes away its share of the light."""
    if not profile or profile[16:20] != b"CMYK":
        return (1 - inks[..., :3]) * (1 - inks[..., 3:])
    import imagecodecs

    levels = np.rint(inks * 65535).astype(np.uint16, order="C")
    srgb = imagecodecs.cms_profile("srgb")
    return scaled(imagecodecs.cms_transform(levels, profile, srgb, colorspace="cmyk", outcolorspace="rgb"), 65535)


def from_lab(lightness: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """sRGB from CIELAB under D50, the white of ICC profiles."""
    import imagecodecs

    lab = np.stack([lightness, a, b], axis=2, dtype=np.float32)
    profiles = imagecodecs.cms_profile("lab4"), imagecodecs.cms_profile("srgb")
    return imagecodecs.cms_transform(lab, *profiles, colorspace="lab", outcolorspace="rgb").clip(0, 1)
