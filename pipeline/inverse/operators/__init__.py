"""Forward operators. Importing one registers its kind."""

from pipeline.inverse.operators.base import AnyOperator, Operator
from pipeline.inverse.operators.blur import Blur
from pipeline.inverse.operators.chain import Chain
from pipeline.inverse.operators.colour import Bayer, Greyscale
from pipeline.inverse.operators.downsample import Downsample
from pipeline.inverse.operators.drawn import BoxMask, MotionBlur, RandomMask
from pipeline.inverse.operators.fourier import FourierMagnitude
from pipeline.inverse.operators.identity import Identity
from pipeline.inverse.operators.jpeg import Jpeg
from pipeline.inverse.operators.mask import Mask
from pipeline.inverse.operators.multicoil_mri import MulticoilMri
from pipeline.inverse.operators.radon import Radon
from pipeline.inverse.operators.rescale import Rescale
from pipeline.inverse.operators.saturation import Saturation

__all__ = [
    "AnyOperator",
    "Bayer",
    "Blur",
    "BoxMask",
    "Chain",
    "Downsample",
    "FourierMagnitude",
    "Greyscale",
    "Identity",
    "Jpeg",
    "Mask",
    "MotionBlur",
    "MulticoilMri",
    "Operator",
    "Radon",
    "RandomMask",
    "Rescale",
    "Saturation",
]
