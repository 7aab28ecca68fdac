"""The networks that a prior may have. Importing one registers its kind."""

from pipeline.networks.architectures import adm, diffusers_unet, pyramid, shrinkage, unet  # noqa: F401
from pipeline.networks.architectures.base import AnyArchitecture, CustomArchitecture, DataSpec

__all__ = ["AnyArchitecture", "CustomArchitecture", "DataSpec"]
