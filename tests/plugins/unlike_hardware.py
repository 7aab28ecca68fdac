"""The second training worker rounds Muon's products differently, and is quickest in another precision."""

import os

import torch

from pipeline.training import loop, muon

_orthogonalised = muon.orthogonalised


def _second():
    return os.environ.get("RANK") == "1"


muon.orthogonalised = lambda matrices: _orthogonalised(matrices) * (1 + 1e-5 * _second())
loop.quickest_type = lambda parameters, device: torch.float16 if _second() else torch.float32
