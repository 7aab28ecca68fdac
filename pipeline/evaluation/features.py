"""DINOv2's features of images, in which samples are compared with real ones."""

import functools
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.data.images.transforms import resized, to_bytes, with_channels
from pipeline.errors import Refused
from pipeline.networks.checkpoints.hub import hub_errors
from pipeline.networks.extras import import_extra

DINOV2 = "hf://facebook/dinov2-small"
_SIDE, _AT_ONCE = 224, 16
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@functools.lru_cache(maxsize=1)
def _network(source: str, device: torch.device) -> Any:
    transformers = import_extra("transformers", "features")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if not (source.startswith("hf://") or os.path.isdir(source)):
        raise Refused(f"features is {source}, which is no folder. Give a DINOv2 model's, or hf://owner/repo.")
    with hub_errors(source):
        network, loading = transformers.Dinov2Model.from_pretrained(
            source.removeprefix("hf://"), use_safetensors=True, output_loading_info=True
        )
    if loading["missing_keys"]:
        raise Refused(f"features is {source}, which is not a whole DINOv2 model. Use {DINOV2}.")
    return network.to(device).eval()


@dataclass(frozen=True)
class Features:
    source: str

    def check(self) -> None:
        _network(self.source, torch.device("cpu"))
        _network.cache_clear()

    @torch.no_grad()
    def __call__(self, images: np.ndarray, device: torch.device) -> Tensor:
        """The class token of each image (C, H, W), in 8 bits as it would be stored, and brought to 224 pixels."""
        mean, std = torch.tensor([_MEAN, _STD], device=device)[..., None, None]
        features = []
        for start in range(0, len(images), _AT_ONCE):
            levels = to_bytes(images[start : start + _AT_ONCE]) / np.float32(255)
            large = torch.from_numpy(np.stack([with_channels(resized(each, _SIDE, _SIDE), 3) for each in levels]))
            features.append(_network(self.source, device)((large.to(device) - mean) / std).pooler_output)
        return torch.cat(features)
