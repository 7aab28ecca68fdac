"""The networks that `train` offers by name."""

from typing import Literal

from pipeline.networks.architectures.pyramid import PyramidArchitecture
from pipeline.networks.architectures.shrinkage import ShrinkageArchitecture
from pipeline.networks.architectures.unet import UNetArchitecture

Preset = Literal["tiny", "small", "base", "large", "huge", "patch", "photo"]

OwnArchitecture = UNetArchitecture | ShrinkageArchitecture | PyramidArchitecture

PRESETS: dict[Preset, OwnArchitecture] = {
    "tiny": UNetArchitecture(widths=(16, 32, 64), blocks=1, attention=(2,)),
    "small": UNetArchitecture(widths=(64, 128, 128), blocks=2, attention=(2,)),
    "base": UNetArchitecture(widths=(128, 256, 256, 256), blocks=2, attention=(2, 3)),
    "large": UNetArchitecture(widths=(128, 256, 256, 256), blocks=4, attention=(1, 3)),
    "huge": UNetArchitecture(widths=(128, 128, 256, 256, 512, 512), blocks=3, attention=(4, 5)),
    "patch": ShrinkageArchitecture(stride=2, widths=(48, 96, 128), blocks=1),
    "photo": PyramidArchitecture(widths=(64, 128, 192), blocks=2),
}
